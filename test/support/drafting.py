"""Runs a model and its drafter on hand-made steps, with no worker."""

import itertools

import msgspec
import torch

from finback.config.layout import RankInfo
from finback.config.speculation import SpeculativeConfig
from finback.models.kv_cache import KVCache
from finback.models.step import EagerHost, Step
from finback.parallel.collectives import wait_for_all
from finback.parallel.geometry import DpGeometry
from finback.parallel.rendezvous import join_ranks
from finback.worker.worker import load_model
from support.oracle import GOLDEN_FOLDER, assert_exact
from support.runner import tiny_config

DATA = GOLDEN_FOLDER.parent


def speculating(name, drafter, num_drafts, device="cpu", **flags):
    """The config of the tiny checkpoint `name` with a drafter."""
    config = tiny_config(device, model_path=str(DATA / name / "model"), page_size=128, **flags)
    return msgspec.structs.replace(config, speculation=SpeculativeConfig(drafter=drafter, num_drafts=num_drafts))


class Sequences:
    """Runs whole sequences through the target and `absorb`. Each has scattered pages of its own, up to `limit` tokens.

    A draft overwrites the rows from its anchor on, so drafts must go from the sequences' ends backwards. All
    attention groups must have as many tokens and sequences.
    """

    def __init__(self, config, sequences, limit=768, model=None):
        self.config, self.sequences, self.limit = config, sequences, limit
        self.model, self.device = model or load_model(config), torch.device(config.device)
        num_pages = (len(sequences) + 1) * -(-limit // config.page_size)
        self.table = self.int32s(torch.randperm(num_pages).tolist()).view(len(sequences) + 1, -1)
        self.cache = KVCache.allocate(
            self.model.declare_cache, config.page_size, num_pages, num_pages, self.device
        ).tensors
        self.whole = self.step([range(len(ids) - 1) for ids in sequences])
        carried = self.model.body(self.whole, self.cache)
        self.features = self.model.tail_with_features(self.whole, self.cache, carried)[1]
        self.next_ids = self.int32s([token for ids in sequences for token in ids[1:]])
        self.model.drafter.absorb(self.whole, self.cache, self.features, self.next_ids)

    def step(self, spans, num_padding=0):
        """A segment of positions for each sequence, then rows of padding."""
        size, ids = self.config.page_size, [[], *self.sequences]
        places = [(row, position) for row, span in enumerate(spans, 1) for position in span]
        writes = self.int32s([position < self.limit for _, position in places] + [0] * num_padding).bool()
        starts = [0, *itertools.accumulate(map(len, spans))]
        places = [(row, min(position, self.limit - 1)) for row, position in places] + [(0, 0)] * num_padding
        rows, positions = map(self.int32s, zip(*places, strict=True))
        slots = torch.where(writes, self.table[rows, positions // size] * size + positions % size, -1)
        backs = range(1, self.config.model.history + 1)

        def token_at(row, position):
            return -1 if position < 0 else ids[row][position] if position < len(ids[row]) else 0

        return Step(
            token_ids=self.int32s([token_at(*place) for place in places]),
            history=self.int32s([[token_at(row, position - back) for back in backs] for row, position in places]),
            positions=positions,
            req_indices=rows,
            floors=torch.zeros_like(rows),
            slots=slots,
            window_slots=slots,
            num_live=self.int32s(starts[-1:]),
            segment_starts=self.int32s(starts + starts[-1:] * bool(num_padding)),
            page_table=self.table,
            window_table=self.table,
            page_size=size,
            decoding=max(map(len, spans)) <= 8,
            host=EagerHost(self.limit),
            dp=DpGeometry((len(rows),) * self.config.attn_dp_size),
        )

    def draft(self, lengths):
        """Greedy ids, confidences and logits after each sequence's first tokens, drafted beside a padding request."""
        drafting = Greedy(self, lengths)
        drafts = self.model.drafter.draft(drafting, self.cache)
        results = (*drafts, torch.stack(drafting.logits, 1))
        return [None if result is None else result[:-1].cpu() for result in results]

    def int32s(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class Greedy:
    """A `Drafting` that keeps the logits that it is shown."""

    def __init__(self, sequences, lengths):
        self.sequences, self.lengths, self.logits = sequences, lengths, []
        self.depth = sequences.config.verify_width - 1
        last_rows = sequences.whole.segment_starts[:-1] + sequences.int32s(lengths) - 1
        last_rows = torch.cat([last_rows, last_rows[:1]])  # and one for the padding
        self.anchor_ids, self.features = sequences.next_ids[last_rows], sequences.features[last_rows]

    def step(self, offset, width):
        return self.sequences.step([range(length + offset, length + offset + width) for length in self.lengths], width)

    def choose(self, index, logits):
        assert index == len(self.logits) and logits.dtype == torch.float32
        self.logits.append(logits)
        return logits.argmax(-1).int()


def compare_with_one_rank(rank, pairs, folder):
    """One rank's process. Each pair is a config with the layout and one without. Each group drafts its own prompts."""
    torch.set_num_threads(1)
    place = RankInfo.of(pairs[0][0], rank)
    ranks = join_ranks(pairs[0][0], folder, place, torch.device("cpu"))
    prompts = torch.randint(500, (2, 41), generator=torch.Generator().manual_seed(place.attn_dp_rank)).tolist()
    for split, whole in pairs:
        actual = Sequences(split, prompts, model=load_model(split, ranks)).draft([40, 9])
        for own, expected in zip(actual, Sequences(whole, prompts).draft([40, 9]), strict=True):
            if expected is not None:
                assert_exact(own, expected, f"{whole.model_path} on rank {rank}")
    wait_for_all(ranks.server)
