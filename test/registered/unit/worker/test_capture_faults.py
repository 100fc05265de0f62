"""Plants faults that a graph would replay silently. Each must end start-up, and be named."""

import dataclasses
import weakref
from dataclasses import dataclass

import pytest
import torch

from finback.errors import StartupError
from finback.worker.worker import Worker, load_model
from support.register import register_cpu_ci, run_tests
from support.runner import DEVICES, tiny_config

register_cpu_ci(est_time=10)


@dataclass(frozen=True)
class Planted:
    """The tiny model, whose body sees the step that `fault` returns."""

    model: object
    fault: object

    def body(self, step, cache):
        return self.model.body(self.fault(step), cache)

    def tail(self, step, cache, carried):
        return self.model.tail(step, cache, carried)

    def declare_cache(self, pools):
        return self.model.declare_cache(pools)

    def logits(self, hidden):
        return self.model.logits(hidden)

    def counters(self):
        return {}


@pytest.fixture(scope="module", params=DEVICES)
def start(request):
    """Starts a worker with a fault, which is armed only for the steps of one bucket."""
    model = load_model(tiny_config(request.param))

    def start(fault, stage="prefill"):
        size = {"prefill": 28, "decode": 3}[stage]

        def armed(step):
            return fault(step) if (len(step.req_indices), step.decoding) == (size, stage == "decode") else step

        return Worker(tiny_config(request.param, **{f"cuda_graph_bs_{stage}": [size]}), Planted(model, armed))

    start.device = request.param
    return start


def refusal(start, *args):
    with pytest.raises(StartupError) as raised:
        start(*args)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(("stage", "size"), [("prefill", 28), ("decode", 3)])
def test_a_slot_mapping_bound_at_capture(start, stage, size):
    stale = torch.arange(size, dtype=torch.int32, device=start.device)
    message = refusal(start, lambda step: dataclasses.replace(step, window_slots=stale), stage)
    assert f"the {size}-token {stage} graph" in message
    assert "op project_queries reads a tensor bound at capture" in message
    assert "heads.py" in message


def test_a_stale_tensor_given_to_a_break(start):
    stale = torch.zeros(4, device=start.device)

    def refresh(max_context, target):
        pass

    def fault(step):
        step.host.eagerly(refresh, (stale,))
        return step

    assert "refresh reads a tensor bound at capture" in refusal(start, fault)


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda step: step.host.max_context, "step.host.max_context"),
        (lambda step: step.num_live.item(), "Tensor.item"),
        (lambda step: step.segment_starts.tolist(), "Tensor.tolist"),
        (lambda step: step.positions[: step.num_live], "Tensor.__index__|_local_scalar_dense"),
        (lambda step: bool(step.num_live > 0), "Tensor.__bool__"),
        (lambda step: step.positions[step.slots >= 0], "aten.index.Tensor"),
        (lambda step: step.req_indices.nonzero(), "aten.nonzero"),
    ],
)
def test_a_host_read_of_a_length_inside_a_segment(start, read, name):
    def fault(step):
        read(step)
        return step

    with pytest.raises(StartupError, match=f"({name}).* inside a segment .*test_capture_faults.py"):
        start(fault)


def test_a_length_dependent_shortcut_frozen_at_capture(start):
    seen = []

    def floor_only_if_long(step):
        step.host.eagerly(seen.append)
        return step if seen[-1] <= 64 else dataclasses.replace(step, floors=step.floors.maximum(step.positions - 4))

    message = refusal(start, floor_only_if_long)
    assert "a length-dependent choice was frozen at capture" in message
    assert "aten.sub" in message and "floor_only_if_long" in message


def test_a_length_frozen_as_an_argument(start):
    seen = []

    def fault(step):
        step.host.eagerly(seen.append)
        return dataclasses.replace(step, positions=step.positions.clamp(max=seen[-1]))

    assert "the graph has aten.clamp.default with 1 " in refusal(start, fault)


def test_a_break_whose_result_never_reaches_the_graph(start):
    """The calls are the same both ways here, so only the comparison of results can tell."""
    latest = {}

    def fill(max_context):
        latest.pop("floors", torch.empty(0)).zero_()

    def fault(step):
        latest["floors"] = floors = step.positions.clone()
        step.host.eagerly(fill)
        return dataclasses.replace(step, floors=floors)

    assert "its replay gives a logprob of" in refusal(start, fault)


def test_the_same_wrapper_starts_without_a_fault(start):
    def harmless(step):
        floors = torch.empty_like(step.floors)
        step.host.eagerly(lambda max_context, source, out: out.copy_(source), step.floors, floors)
        step.host.eagerly(lambda max_context: None)
        floors[-1].zero_()
        return dataclasses.replace(step, floors=floors)

    assert start(harmless).state()["graph_segments"]["prefill"] == 5


def test_the_check_frees_a_breaks_arguments_as_a_step_does(start):
    """Kept for every layer, they outgrow the memory that was planned if the smallest bucket is large."""
    were_kept = []

    def add_a_break(step):
        argument = step.positions + 1
        step.host.eagerly(lambda max_context, tensor: None, argument)
        reference = weakref.ref(argument)
        del argument
        were_kept.append(reference() is not None)
        return step

    start(add_a_break)
    assert len(were_kept) >= 2 and not any(were_kept)


if __name__ == "__main__":
    run_tests(__file__)
