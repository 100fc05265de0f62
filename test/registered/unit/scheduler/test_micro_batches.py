"""The scheduler of a pipeline: random traffic against workers that check it, and how busy it keeps timed stages."""

from itertools import product

import numpy as np
import pytest
import torch

from finback.config.speculation import SpeculativeConfig
from finback.messages.plans import MAX_CONFIDENCE, Calibration
from finback.scheduler.draft_policy import DraftChoice
from finback.scheduler.micro_batches import _count_kept
from finback_kernels.step.speculation import cut_drafts
from registered.unit.scheduler.test_state_machine import TieredTraffic, Traffic, explore
from support.register import register_cpu_ci, run_tests
from support.simulation import Simulation, ints, prompt
from support.timed_stages import TimedPipeline

register_cpu_ci(est_time=8)

BUSY = 0.85
DSPARK = SpeculativeConfig(drafter="dspark", num_drafts=5, full_verify_rows=1)


class Staged(Traffic):
    def simulate(self, pages, window_pages, fields):
        return super().simulate(pages, window_pages, fields | {"pp_size": 2 + window_pages % 3})


class TieredStaged(TieredTraffic):
    def simulate(self, pages, window_pages, fields):
        return super().simulate(pages, window_pages, fields | {"pp_size": 3})


def test_a_little_traffic():
    explore([Staged], 8, [(None, "hits")])


@pytest.mark.slow
def test_traffic():
    explore([Staged], 50, list(product((None, "dspark", "mtp"), ("hits", "retractions"))))


@pytest.mark.slow
def test_traffic_with_a_host_tier():
    explore([TieredStaged], 15, [(None, "main_loads"), (None, "window_loads")])


@pytest.mark.parametrize(
    ("fields", "sizes"),
    [({}, [2, 2, 3]), ({"pp_async_batch_depth": 1}, [1, 2, 2, 2]), ({"pp_max_micro_batch_size": 1}, [1, 1, 1])],
)
def test_requests_take_turns_in_even_micro_batches(fields, sizes):
    simulation = Simulation(pp_size=3, **fields)
    clients = [simulation.submit(prompt(seed, 3), 40) for seed in range(7)]
    while len(clients[0].token_ids) < 20:
        simulation.step()
    simulation.send()
    batches = [ints(plan.req_indices) for plan in simulation.in_flight]
    assert sorted(map(len, batches)) == sizes and len(set().union(*batches)) == sum(sizes)
    assert np.ptp([len(client.token_ids) for client in clients]) <= 2
    simulation.drain()


def test_the_host_cuts_drafts_as_the_device_does():
    confidences, calibration = (
        np.random.default_rng(0).normal(0, 4, (6, 5)).astype(np.float32),
        Calibration(0.7, 1, -0.2),
    )
    confidences[2, 1] = np.nan
    for num_kept in (0, 7, 29):
        starts = torch.zeros(7, dtype=torch.int32)
        caps = torch.full((6,), 6)
        cut_drafts(torch.from_numpy(confidences), caps, (starts,) * 3, 6, num_kept, MAX_CONFIDENCE, calibration)
        assert (
            _count_kept(confidences, DraftChoice(5, 6 + num_kept, calibration)).tolist() == (starts.diff() - 1).tolist()
        )


def assert_busy(pipeline, start, what):
    busy = pipeline.busy(start)
    print(f"\n{what}, {len(busy)} stages: {busy.min():.0%} to {busy.max():.0%} busy")
    assert busy.min() >= BUSY, busy


@pytest.mark.parametrize("pp_size", [2, 5])
class TestEveryStageIsBusy:
    @pytest.mark.parametrize(("num_streams", "speculation"), [(16, None), (256, None), (64, DSPARK)])
    def test_while_decoding(self, pp_size, num_streams, speculation):
        pipeline = TimedPipeline(pp_size, speculation=speculation)
        streams = [pipeline.submit(16, 10_000) for _ in range(num_streams)]
        pipeline.run_until(lambda: len(pipeline.steps) > 60)
        start, before = pipeline.now, len(streams[0].times)
        pipeline.run_until(lambda: len(pipeline.steps) > 160)
        assert_busy(pipeline, start, f"{num_streams} streams" + " with DSpark" * bool(speculation))
        assert len(streams[0].times) - before > (2 if speculation else 0.9) * 100 / pp_size

    @pytest.mark.parametrize("num_streams", [0, 16])
    def test_through_a_long_prompt(self, pp_size, num_streams):
        """The time includes filling and draining the pipeline."""
        pipeline = TimedPipeline(pp_size)
        milliseconds, _ = pipeline.beside(131_072, num_streams)
        assert_busy(pipeline, pipeline.now - milliseconds, f"131,072 tokens beside {num_streams} streams")

    def test_in_closed_loop_traffic(self, pp_size):
        pipeline = TimedPipeline(pp_size)
        pipeline.steady(128)
        assert_busy(pipeline, pipeline.now / 2, "128 clients")


def test_prompts_that_ride_along_are_no_reason_to_stop_drafting():
    pipeline = TimedPipeline(5, speculation=DSPARK)
    streams = [pipeline.submit(16, 10_000) for _ in range(20)]
    pipeline.run_until(lambda: all(len(stream.times) > 30 for stream in streams))
    pipeline.client(4096, 1)
    first = len(pipeline.steps)
    pipeline.run_until(lambda: len(pipeline.steps) > first + 100)
    beside_prompts = [plan for plan, _ in pipeline.steps[first:] if not plan.decoding]
    assert len(beside_prompts) > 50 and np.mean([plan.draft_depth > 0 for plan in beside_prompts]) > 0.8


def test_a_lone_stream_does_not_wait_behind_full_chunks():
    """The steps between its own have no decoding request, and the budget holds for them too."""
    _, gaps = TimedPipeline(4).beside(262_144, 1)
    _, unbudgeted = TimedPipeline(4, step_time_budget=0.0).beside(262_144, 1)
    assert np.median(gaps) < 100 and np.median(unbudgeted) > 2 * np.median(gaps)


if __name__ == "__main__":
    run_tests(__file__)
