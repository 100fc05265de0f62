"""The real scheduler against a stand-in device, whose steps take modelled times and whose drafts succeed by chance."""

from collections import deque

import numpy as np
import pytest

from finback.config.speculation import SpeculativeConfig
from finback.messages.plans import Capacity, SegmentKind, StepResult, VerifyResult
from finback.messages.requests import Generate, Sampling, pack_ids
from finback.scheduler.core import Scheduler
from finback.scheduler.step_times import TimeTable
from support.register import register_cpu_ci, run_tests
from support.simulation import ints, make_config, packed
from support.timed_traffic import TimedTraffic

register_cpu_ci(est_time=6)

DSPARK = SpeculativeConfig(drafter="dspark", num_drafts=5, full_verify_rows=1)
MTP = SpeculativeConfig(drafter="mtp", num_drafts=3, full_verify_rows=1)
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# Shaped like a sparse model's: a token costs its experts' weights until all are read, and later its arithmetic.
TOKENS, MILLISECONDS = (1, 2, 4, 8, 16, 64, 256, 1536), (5.3, 6.7, 8.9, 11.9, 14.5, 17.4, 27, 95)


class Device:
    """A request's drafts each succeed with `chance`. With a `spread`, its confidences tell of its own chances."""

    def __init__(self, speculation, group_requests, chance, spread=0.0):
        num_groups = len(group_requests)
        sizes = {"tp_size": num_groups, "attn_dp_size": num_groups, "cuda_graph_bs_decode": BUCKETS}
        self.config = make_config(window=0, page_size=1024, chunk=2048, speculation=speculation, **sizes)
        self.scheduler = Scheduler(self.config, Capacity(257, 4096, 0))
        self.group_requests, self.chance, self.spread = group_requests, chance, spread
        self.random, self.in_flight, self.plans, self.num_keys = np.random.default_rng(0), deque(), [], 0
        self.token_milliseconds = 0.0  # what a long context adds for each token
        for group, count in enumerate(group_requests):
            for _ in range(count):
                self.submit(2, group)

    def submit(self, length, group=0):
        self.num_keys += 1
        self.scheduler.submit(
            Generate(self.num_keys, pack_ids([5] * length), Sampling(max_new_tokens=30_000), dp_rank=group)
        )

    def decode_milliseconds(self, num_tokens):
        return float(np.interp(num_tokens, TOKENS, MILLISECONDS)) + self.token_milliseconds * num_tokens

    def draft_milliseconds(self, num_requests, depth):
        return depth * (0.25 + 0.007 * num_requests)

    def rate_at(self, depth):
        """Tokens a millisecond, were every request always to verify this many drafts."""
        most, speculation = max(self.group_requests), self.config.speculation
        num_drafted = speculation.num_drafts if depth and speculation.has_confidences else depth
        milliseconds = self.decode_milliseconds(most * (depth + 1)) + self.draft_milliseconds(most, num_drafted)
        return sum(self.group_requests) * sum(self.chance**index for index in range(depth + 1)) / milliseconds

    def run(self, num_steps):
        """Returns tokens a millisecond."""
        (replica,), num_tokens, total = self.scheduler.replicas, 0, 0.0
        for _ in range(num_steps):
            self.in_flight.extend(iter(replica.plan, []))
            plans = self.in_flight.popleft()
            assert len({(plan.draft_depth, plan.group_drafts, plan.decode_bucket) for plan in plans}) == 1
            self.plans.append(first := plans[0])
            draft = self.draft_milliseconds(max(first.group_drafts, default=0), first.draft_depth)
            whole = draft + self.decode_milliseconds(max(first.group_tokens)) * self.random.normal(1, 0.005)
            for group, plan in enumerate(plans):
                runs = verify(plan, self.config.speculation, self.random, self.chance, self.spread)
                num_tokens += sum(count + 1 for count in ints(runs.num_accepted)) if runs else 0
                replica.absorb(group, StepResult(plan.kinds, {}, [], runs, 0, whole / 1000, draft / 1000))
            self.scheduler.take_outputs()
            total += whole
        return num_tokens / total


class DraftedTraffic(TimedTraffic):
    def __init__(self, chance):
        super().__init__(speculation=DSPARK)
        self.chance = chance

    def verify(self, plan):
        return verify(plan, DSPARK, self.random, self.chance)


def verify(plan, speculation, random, chance, spread=0.0):
    count, depth = ints(plan.kinds).count(SegmentKind.DECODE), plan.draft_depth
    if not count:
        return None
    confidences = random.normal(0, 2, (count, depth))
    chances = sigmoid(np.log(chance / (1 - chance)) + spread * confidences)
    slope, intercept, trend = plan.calibration
    survivals = sigmoid(slope * confidences + intercept + trend * np.arange(depth)).cumprod(1)
    kept = np.argsort(-survivals.T, axis=None, kind="stable")[: count * depth - plan.num_cut_drafts]
    verified = np.bincount(kept % count, minlength=count)
    accepted = np.minimum((random.random(chances.shape) < chances).cumprod(1).sum(1), verified)
    told = packed(confidences, np.float32) if speculation.has_confidences else b""
    token_ids = bytes(4 * count * (speculation.num_drafts + 1))
    return VerifyResult(packed(verified), packed(accepted), token_ids, {}, b"", told)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


@pytest.mark.parametrize("speculation", [DSPARK, MTP], ids=["dspark", "mtp"])
@pytest.mark.parametrize("chance", [0.01, 0.334, 0.78])
@pytest.mark.parametrize("group_requests", [[1], [5], [64], [256], [40, 0, 9]], ids=str)
def test_drafting_never_loses_and_gains_what_the_best_fixed_length_would(speculation, chance, group_requests):
    """The confidences mean nothing here, which it has to find out."""
    device = Device(speculation, group_requests, chance)
    device.run(40)
    rate = device.run(600 if sum(group_requests) < 10 else 120)
    assert rate > 0.97 * device.rate_at(0)
    assert rate > 0.92 * max(map(device.rate_at, range(speculation.num_drafts + 1)))


def test_true_confidences_gain_over_any_fixed_length():
    device = Device(DSPARK, [128], 0.5, spread=1.3)
    device.run(40)
    assert device.run(50) > 1.05 * max(map(device.rate_at, range(6)))
    assert device.plans[-1].calibration == pytest.approx((1.3, 0, 0), abs=0.15)


@pytest.mark.parametrize("num_requests", [1, 64])
def test_drafting_stops_and_resumes_with_the_traffic(num_requests):
    device = Device(DSPARK, [num_requests], 0.9)
    for chance, num_steps, drafts in ((0.9, 40, True), (0.02, 150, False), (0.9, 900, True)):
        device.chance = chance
        device.run(num_steps)
        assert sum(bool(plan.draft_depth) == drafts for plan in device.plans[-20:]) >= 18


def test_drafting_stops_when_a_token_comes_to_cost_more():
    device = Device(DSPARK, [64], 0.6)
    assert device.run(60) > 1.1 * device.rate_at(0)
    device.token_milliseconds = 2.0
    device.run(60)
    assert device.run(200) > 0.97 * device.rate_at(0)


def requests_per_millisecond(traffic, num_clients, input_len, output_len):
    for phase in traffic.random.integers(1, output_len + 1, num_clients).tolist():
        traffic.submit(128, phase, lambda: traffic.client(input_len, output_len))
    traffic.run_until(lambda: len(traffic.streams) > 2 * num_clients)
    start, first = traffic.now, len(traffic.streams)
    traffic.run_until(lambda: len(traffic.streams) >= first + 2 * num_clients)
    return (len(traffic.streams) - first) / (traffic.now - start)


@pytest.mark.parametrize(("shape", "gain"), [((64, 2048, 256), 1.15), ((256, 256, 256), 0.97)], ids=str)
def test_drafting_never_loses_where_most_steps_have_prompts(shape, gain):
    plain, low, high = (
        requests_per_millisecond(traffic, *shape)
        for traffic in (TimedTraffic(), DraftedTraffic(0.334), DraftedTraffic(0.78))
    )
    assert low > 0.97 * plain and high > gain * plain


def test_a_backlog_of_prompts_gets_the_tokens_that_drafts_would():
    device = Device(DSPARK, [8], 0.9)
    device.run(40)
    device.submit(60_000)
    device.run(25)
    assert device.plans[41].draft_depth and not device.plans[-1].decoding and not device.plans[-1].draft_depth
    while not device.plans[-1].decoding:
        device.run(1)
    device.run(3)
    assert device.plans[-1].draft_depth


def test_a_step_within_the_flag_verifies_every_draft():
    device = Device(SpeculativeConfig(drafter="dspark", num_drafts=5, full_verify_rows=24), [4], 0.01)
    device.run(30)
    assert {plan.group_tokens for plan in device.plans[1:]} == {(24,)}


def test_a_table_passes_over_a_slow_first_launch_and_keeps_graphs_apart():
    table = TimeTable((144, 192))
    table.record(140, 9.0, step=1)
    assert table.estimate(140) == (0, False)
    table.record(144, 1.0, step=2)
    assert (table.estimate(130), table.estimate(145)) == ((1.0, True), (1.0, False))
    table.record(144, 2.0, step=1000)
    assert table.estimate(144) == (2.0, True)


if __name__ == "__main__":
    run_tests(__file__)
