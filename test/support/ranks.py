"""Runs hand-planned steps on several CPU ranks, each a process, and reports what every rank did."""

import dataclasses
import os
import pickle
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from finback.config.layout import RankInfo
from finback.messages.requests import LogprobParams, Sampling
from finback.parallel import collectives, exchange
from finback.parallel.groups import Group, Ranks, Share
from finback.scheduler.draft_policy import DraftChoice
from finback.scheduler.manual import GREEDY, ManualBatch
from finback.scheduler.replica import make_plans
from finback.worker import checkpoint, sharing, worker
from finback.worker.graphs.capture import BreakableHost
from finback.worker.layout import Stage
from finback.worker.stages import Stages
from finback_kernels.op import tensors_in
from finback_kernels.sampling.tokens import sample
from support.forks import fork_ranks
from support.runner import Driver, Sequence


@dataclass(frozen=True)
class Prompt:
    group: int
    length: int
    scored: bool = False
    seed: int = 0
    sampling: Sampling = GREEDY

    def ids(self, config):
        return (
            np.random.default_rng([self.length, self.seed]).integers(config.model.vocab_size, size=self.length).tolist()
        )

    @property
    def logprob_params(self):
        return LogprobParams(prompt_from=1 if self.scored else None)


@dataclass
class Report:
    """One rank's. The lists have an entry for each step."""

    place: RankInfo
    capacity: object = None
    bytes_read: Counter = field(default_factory=Counter)  # by tensor name
    file_bytes: int = 0  # that the system gave it
    counted_bytes: int = 0  # what the loader says that the node read
    shared_tables: set = field(default_factory=set)  # the inodes that it maps
    sequences: dict = field(default_factory=dict)  # by prompt, for its own group
    collectives: list = field(default_factory=list)  # each a list of (members, name, sizes)
    stages: list = field(default_factory=list)  # each a set of `step_counts` keys
    state_changed: list = field(default_factory=list)


def run_ranks(config, steps, plant=None, num_cut_drafts=0):
    """Each step maps prompts to their token counts. `plant(place)` runs in every rank before it starts.

    `num_cut_drafts` applies to every step but the first.
    """
    with tempfile.TemporaryDirectory() as folder:
        fork_ranks(_run_rank, config.num_ranks, config, folder, steps, plant, num_cut_drafts)
        return [pickle.loads(Path(folder, f"report{rank}").read_bytes()) for rank in range(config.num_ranks)]


def assert_matches_one_rank(config, reports):
    one_rank = {"nnodes": 1, "tp_size": 1, "attn_dp_size": 1, "ep_size": 1, "dp_size": 1, "speculation": None}
    driver = Driver(msgspec.structs.replace(config, **one_rank, cuda_graph_bs_decode=(), cuda_graph_bs_prefill=()))
    driver.bucketed, baselines = False, {}
    for report in reports:
        for prompt, actual in report.sequences.items():
            if prompt not in baselines:
                (baselines[prompt],) = driver.generate(
                    [prompt.ids(config)], len(actual.token_ids), prompt.logprob_params, sampling=prompt.sampling
                )
            expected, what = baselines[prompt], f"{prompt} on rank {report.place.rank}"
            assert actual.token_ids == expected.token_ids, what
            assert len(actual.prompt_logprobs) == (prompt.length - 1) * prompt.scored, what
            logprobs = [
                [entry.logprob for entry in each.prompt_logprobs + each.output_logprobs] for each in (actual, expected)
            ]
            np.testing.assert_allclose(*logprobs, rtol=0, atol=1e-4, equal_nan=False, err_msg=what)
    assert baselines


def assert_equal_collectives(reports):
    """In every step, the members of each group made the same calls on it."""
    for step, logs in enumerate(zip(*(report.collectives for report in reports), strict=True)):
        by_group = defaultdict(lambda: defaultdict(list))
        for rank, log in enumerate(logs):
            for members, *call in log:
                by_group[members][rank].append(call)
        assert by_group, f"step {step} made no collective"
        for members, calls in by_group.items():
            assert all(calls[rank] == calls[members[0]] for rank in members), f"step {step}, ranks {members}"


def _run_rank(rank, config, folder, steps, plant, num_cut_drafts):
    torch.set_num_threads(1)
    report = Report(RankInfo.of(config, rank))
    _count_reads(report)
    if plant is not None:
        plant(report.place)
    driver = _RankDriver(config, worker.start_rank(config, folder, rank), report.place)
    log = _log_collectives()
    state = list(tensors_in((driver.runner.stages.cache, driver.runner.stages.tables.requests)))
    before = [torch.empty_like(tensor) for tensor in state]
    for step in steps:
        for copy, tensor in zip(before, state, strict=True):
            copy.copy_(tensor)
        driver.step(step, num_cut_drafts if report.stages else 0)
        report.collectives.append(log.copy())
        report.stages.append(set(driver.runner.step_counts))
        report.state_changed.append(not all(map(torch.equal, before, state)))
        log.clear()
        driver.runner.step_counts.clear()
    maps = Path("/proc/self/maps").read_text().splitlines()
    report.shared_tables = {line.split()[4] for line in maps if "finback-table" in line}
    report.capacity, report.sequences = driver.worker.capacity, driver.own_sequences()
    Path(folder, f"report{rank}").write_bytes(pickle.dumps(report))
    collectives.wait_for_all(driver.worker.ranks.server)


class _RankDriver(Driver):
    """Plans for all the groups of its replica, as the scheduler would, and runs its own group's plan."""

    def __init__(self, config, started, place):
        super().__init__(config, worker=started)
        self.group = place.attn_dp_rank
        self.batches = [ManualBatch(config, started.capacity) for _ in range(config.attn_dp_size)]
        self.sequences = {}

    def step(self, counts, num_cut_drafts):
        segments = [[] for _ in self.batches]
        for prompt, count in counts.items():
            if prompt not in self.sequences:
                request = self.batches[prompt.group].add(
                    prompt.ids(self.config), prompt.logprob_params, prompt.sampling
                )
                self.sequences[prompt] = Sequence(request)
            segments[prompt.group].append((self.sequences[prompt], count))
        batches = [
            batch.schedule([(sequence.request, count) for sequence, count in own], num_cut_drafts)
            for batch, own in zip(self.batches, segments, strict=True)
        ]
        plan = make_plans(self.config, batches, DraftChoice(self.config.verify_width - 1))[self.group]
        self.launch_plan([sequence for sequence, _ in segments[self.group]], plan)
        self.collect()

    def own_sequences(self):
        return {prompt: sequence for prompt, sequence in self.sequences.items() if prompt.group == self.group}


def _count_reads(report):
    fill, finish, preadv, counts = checkpoint.Checkpoint._fill, checkpoint.Checkpoint.finish, os.preadv, []

    def counted(self, target, name, part):
        fill(self, target, name, part)
        report.bytes_read[name] += target.nbytes

    def read(*arguments):
        counts.append(count := preadv(*arguments))
        return count

    def finished(self):
        finish(self)
        report.file_bytes, report.counted_bytes = sum(counts), self.node_bytes_read

    checkpoint.Checkpoint._fill, checkpoint.Checkpoint.finish, os.preadv = counted, finished, read


def _log_collectives():
    """Replays are logged too, since the recorder calls the same ops."""
    log = []

    def logged(name, function):
        def call(x, *rest):
            *counts, group = rest
            members = tuple(dist.get_process_group_ranks(group.process_group))
            log.append((members, name, counts[0] if counts else len(x), x.shape[1:], x.dtype))
            return function(x, *rest)

        return call

    for name, value in vars(collectives).items():
        if isinstance(value, collectives._Collective):
            value.twin = logged(name.lstrip("_"), value.twin)
    return log


# Faults to plant. They are here because a rank's process must be able to import them.


def followers_draw_other_tokens(place):
    if not place.is_lead:
        draw = sample.twin
        sample.twin = lambda logits, *rest: draw(-logits, *rest)


def lone_rank(config, rank):
    """One rank's place in a replica, without process groups. It has a node to itself."""
    place, replica = RankInfo.of(config, rank), Group(rank, config.tp_size)
    groups = Group(place.attn_tp_rank, config.attn_tp_size), Group(place.attn_dp_rank, config.attn_dp_size)
    shares = Share(place.ep_rank, config.ep_size), Share(place.moe_tp_rank, config.moe_tp_size)
    return Ranks(replica, *groups, Group(), Group(), *shares)


def followers_draft_and_draw_otherwise(place):
    followers_draw_other_tokens(place)
    if not place.is_lead:
        load_with_slots = worker.load_with_slots

        def load(*args):
            model, slots = load_with_slots(*args)
            draft = type(model.drafter).draft

            def doubting(*args):
                drafts = draft(*args)
                return drafts._replace(confidences=-drafts.confidences)

            type(model.drafter).draft = doubting
            return model, slots

        worker.load_with_slots = load


def no_stage_is_small_enough_to_gather(place):
    exchange.MAX_GATHERED_ROWS = 0


def shared_buffer_is_small(place):
    sharing.MAX_BUFFER_BYTES = 100_000


def second_rank_is_short_of_memory(place):
    if place.rank == 1:
        size_pools = worker.size_pools
        worker.size_pools = lambda *args: msgspec.structs.replace(size_pools(*args), num_pages=20)


def _change_captured_tails(change):
    begin, bodies = Stages._begin, []

    def planted(self, shape, host, floors):
        step = begin(self, shape, host, floors)
        if shape.stage is Stage.PREFILL:
            bodies.append(step)
        is_captured_tail = shape.stage is Stage.TAIL and isinstance(host, BreakableHost)
        return dataclasses.replace(step, **change(step, bodies[0])) if is_captured_tail else step

    Stages._begin = planted


def tail_keeps_the_full_counts(place):
    _change_captured_tails(lambda tail, body: {"dp": body.dp})


def tail_freezes_its_live_rows(place):
    _change_captured_tails(lambda tail, body: {"num_live": torch.zeros_like(tail.num_live)})
