"""All that a page's bytes depend on besides its tokens. Servers may take each other's pages only if they agree in it.

It is the same in every layout of ranks, unless inference is deterministic. `messages.hashes` covers the tokens, the
images and the salt.
"""

from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from finback import __version__
from finback.config import Config
from finback.config.files import read_json
from finback.config.window import Pool

SHOWN_DIGITS = 32


class Column(Struct, frozen=True, array_like=True):
    """One declared tensor's part of a rank's packed page: `rows` times `num_heads` times `head_bytes`.

    A tensor that every rank of a group holds whole counts as one row of one head.
    """

    pool: Pool
    layer: int
    number: int  # among that layer's tensors in that pool
    rows: int
    head_bytes: int
    first_head: int
    num_heads: int

    @property
    def form(self) -> tuple[int, ...]:
        """What is the same on every rank that holds any of the tensor."""
        return self.pool, self.layer, self.number, self.rows, self.head_bytes

    @property
    def num_bytes(self) -> int:
        return self.rows * self.num_heads * self.head_bytes


def page_bytes(columns: Iterable[Column], pool: Pool) -> int:
    return sum(column.num_bytes for column in columns if column.pool == pool)


class CacheIdentity(Struct, frozen=True):
    """Each field is named as an error message names it."""

    weights: str  # from `worker.weights_digest`; it changes with every update
    model_config: str
    cache_format: str
    replay_mode: str
    engram_tokenizer: str = "none"  # the model's own tokenizer.json, which gives Engram its classes of tokens
    version: str = __version__

    @classmethod
    def of(cls, config: Config, weights: str, columns: Iterable[Column]) -> "CacheIdentity":
        """`columns` are those of all the ranks of one attention group."""
        drafter = config.speculation.drafter if config.speculation else "no"
        tensors = short_digest(sorted({column.form for column in columns}))
        numbers = f"{config.dtype} on {config.device}"
        if config.enable_deterministic_inference:  # the layout then decides the bits too
            numbers += f", deterministic at TP {config.tp_size}, attention DP {config.attn_dp_size}, "
            numbers += f"EP {config.ep_size}, {config.moe_a2a_backend} exchange, {config.nnodes} nodes"
            numbers += ", no custom all-reduce" if config.disable_custom_all_reduce and config.attn_tp_size > 1 else ""
        replays = {
            "decoder": config.enable_decoder_swa_bounded_replay,
            "encoder": config.enable_encoder_swa_bounded_replay,
        }
        model = config.model
        has_engram = bool(model.settings.get("engram_layer_ids"))
        return cls(
            weights=weights,
            model_config=short_digest(model.settings),
            cache_format=f"{numbers}, pages of {config.page_size}, {drafter} drafter, {tensors}",
            replay_mode=" and ".join(name for name, is_on in replays.items() if is_on) or "none",
            engram_tokenizer=short_digest(read_json(Path(model.folder, "tokenizer.json"))) if has_engram else "none",
        )

    def digest(self) -> bytes:
        return sha256(msgspec.msgpack.encode(self)).digest()

    def differences(self, other: "CacheIdentity") -> str:
        """Empty if there are none."""
        pairs = zip(self.__struct_fields__, *map(msgspec.structs.astuple, (self, other)), strict=True)
        return ", ".join(
            f"{name.replace('_', ' ')} ({own} against {theirs})" for name, own, theirs in pairs if own != theirs
        )


def short_digest(value: Any) -> str:
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:SHOWN_DIGITS]
