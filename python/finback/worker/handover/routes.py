"""Which ranks of a prefill group a decode rank reads, and where in their packed pages its own bytes lie.

Ranks differ in the layers that they hold, and in a GQA model's KV heads. All else is whole on every rank.
"""

import math
from typing import NamedTuple

import numpy as np

from finback.config.window import Pool
from finback.messages.identity import Column, page_bytes

Head = tuple[tuple[int, ...], int]  # a tensor's form, and one of its heads


class Route(NamedTuple):
    ranks: list[int]  # places in the prefill group
    words: np.ndarray | None  # a page's, among those ranks' pages side by side. None if it is the one rank's page
    word_bytes: int = 1


def find_route(pool: Pool, own: list[Column], group: list[list[Column]], first_choice: int) -> Route:
    """Of the ranks that hold the same bytes, it takes the first from `first_choice` on, so that reads are spread."""
    own, *group = ([column for column in columns if column.pool == pool] for columns in (own, *group))
    order = [(first_choice + step) % len(group) for step in range(len(group))]
    if not own or own in group:
        return Route([rank for rank in order if own and group[rank] == own][:1], None)
    word_bytes = math.gcd(8, *(column.head_bytes for columns in group for column in columns))
    wanted = _places(own, 0, word_bytes)
    words = np.empty(page_bytes(own, pool) // word_bytes, np.int64)
    ranks = []
    start = 0
    for rank in order:
        offered = _places(group[rank], start, word_bytes)
        if heads := wanted.keys() & offered.keys():
            for head in heads:
                words[wanted.pop(head)] = offered[head]
            ranks.append(rank)
            start += page_bytes(group[rank], pool) // word_bytes
    assert not wanted, "servers of one identity hold the same tensors"
    return Route(ranks, words, word_bytes)


def _places(columns: list[Column], start: int, word_bytes: int) -> dict[Head, np.ndarray]:
    """The words of each head, in a page that begins at word `start`."""
    places: dict[Head, np.ndarray] = {}
    for column in columns:
        stop = start + column.num_bytes // word_bytes
        words = np.arange(start, stop).reshape(column.rows, column.num_heads, -1)
        places |= {(column.form, column.first_head + head): words[:, head] for head in range(column.num_heads)}
        start = stop
    return places
