"""The time budget, on modelled cards whose times the scheduler is not told."""

import numpy as np
import pytest

from finback.bench.presets import V41_VISION
from finback.config import resolve_config
from finback.config.vision import VisionConfig
from finback.errors import StartupError
from finback.messages.requests import Image
from finback.scheduler.step_budget import Backlog, StepBudget
from finback.scheduler.step_times import StepTimes
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41
from support.simulation import make_config
from support.timed_traffic import Card, TimedTraffic, prompt_tokens

register_cpu_ci(est_time=5)

LONG = 65_536


@pytest.mark.parametrize(("card", "slowdown"), [(Card(), 1.3), (Card(scale=0.4), 1.3), (Card(context=300), 1.5)])
@pytest.mark.parametrize("num_groups", [1, 2])
def test_streams_beside_a_long_prompt_wait_no_longer_than_the_budget(card, slowdown, num_groups):
    traffic = TimedTraffic(card, num_groups=num_groups)
    alone, _ = traffic.beside(LONG, 0)
    assert {prompt_tokens(plan) for plan, _ in traffic.steps} == {8192}
    beside, gaps = traffic.beside(LONG, 8)
    assert 35 < np.percentile(gaps, 95) < 58 and beside < slowdown * alone


@pytest.mark.parametrize("card", [Card(scale=10), Card(launch=150)], ids=["slow", "bound by launches"])
def test_a_budget_that_no_step_can_meet_does_not_starve_prompts(card):
    traffic = TimedTraffic(card)
    alone, _ = traffic.beside(LONG, 0)
    beside, _ = traffic.beside(LONG, 8)
    assert beside < 1.7 * alone


def test_prompts_are_spread_over_decode_steps_only_where_that_saves_time():
    (spread, gaps), (full, full_gaps) = (TimedTraffic(step_time_budget=budget).steady(64) for budget in (55, 0))
    assert spread > 1.1 * full and np.percentile(gaps, 99) < 58 < np.percentile(full_gaps, 99)

    many_experts = Card(stage=(1, 2.5, 6, 16, 18, 19, 50))  # a chunk reads far more of them than decoding does
    (budgeted, _), (full, _) = (TimedTraffic(many_experts, budget).steady(64) for budget in (55, 0))
    assert budgeted > 0.97 * full


def test_a_replica_that_always_has_prompts_learns_how_far_a_step_may_stretch():
    traffic = TimedTraffic(noise=0)
    traffic.steady(256)
    waits = [stream.times[0] - stream.sent for stream in traffic.streams[-256:] if stream.times]
    assert np.median(waits) < 1000
    assert 0 < sum(plan.decoding for plan, _ in traffic.steps) < 0.03 * len(traffic.steps)


@pytest.mark.parametrize(("tower", "num_groups"), [(40, 1), (40, 2), (150, 1)])
def test_streams_beside_images_wait_no_longer_than_the_budget(tower, num_groups):
    vision = VisionConfig(image_token_id=3, **V41_VISION["vision_config"])

    def beside_images(budget):
        traffic = TimedTraffic(Card(tower=tower), budget, num_groups, vision=vision)
        traffic.beside(4096, 8)
        for name in (b"first", b"second"):  # the first teaches it what the tower takes
            spans = [(1030 * n, 1030 * n + 1024, name + bytes([n])) for n in range(12)]
            images = tuple(Image(*span, *vision.largest_canvas, b"") for span in spans)
            start, prompt = traffic.now, traffic.submit(12 * 1030, 1, images=images)
            traffic.run_until(lambda prompt=prompt: prompt.times)
        return traffic.now - start, traffic.gaps(start)

    (budgeted, gaps), (whole, stalls) = beside_images(55), beside_images(0)
    assert gaps.max() < 62 and stalls.max() > 400
    assert budgeted < 1.6 * whole


@pytest.mark.filterwarnings("error")
def test_images_go_ahead_while_their_prompt_s_pages_load():
    config = make_config(chunk=8192, step_time_budget=55.0)
    size = StepBudget(config, StepTimes(config)).choose([8], [Backlog(num_tokens=0, tower_work=1.0)])
    assert size.tower_work > 0


def test_a_stalled_step_is_soon_forgotten():
    traffic = TimedTraffic()
    traffic.beside(LONG, 8)
    traffic.submit(LONG, 1)
    for stall in (0, 0, 0, 5000, 0, 0, 0, 0):
        traffic.step(stall)
    assert all(prompt_tokens(plan) > 1500 for plan, _ in traffic.steps[-6:])


def test_a_batch_on_an_idle_server_makes_the_same_steps_whatever_the_times():
    def steps(traffic):
        before = len(traffic.steps)
        for _ in range(12):
            traffic.submit(3000, 8)
        traffic.run_until(lambda: not traffic.scheduler.has_requests)
        return [plan.group_tokens for plan, _ in traffic.steps[before:]]

    used = TimedTraffic(Card(scale=3))
    used.beside(LONG, 2)
    used.scheduler.abort([0, 1])
    used.run_until(lambda: not used.scheduler.has_steps_in_flight)
    assert steps(used) == steps(TimedTraffic(step_time_budget=0))


def test_the_flag():
    def budget(**flags):
        return resolve_config(model_path=TINY_V41, device="cpu", **flags).step_time_budget

    assert (budget(), budget(step_time_budget="30")) == (0, 30)
    for wrong in (-1, "nan", "fast"):
        with pytest.raises(StartupError, match="--step-time-budget"):
            budget(step_time_budget=wrong)


if __name__ == "__main__":
    run_tests(__file__)
