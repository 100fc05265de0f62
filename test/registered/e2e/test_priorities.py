"""Priorities as a client sees them. The field table's test shows that every route passes them on."""

import asyncio

import pytest

from finback import Engine
from finback.config import resolve_config
from finback.entrypoints.command_line import read_command_line
from finback.errors import RequestError, ServingError
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.tokenizer.priorities import with_priorities
from support.oracle import CASES, assert_clean, assert_exact, golden, output_logprobs, scheduler_state
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=10)

ON = {"enable_priority_scheduling": True}
GREEDY = {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True}


def priorities_sent(priority, **flags):
    """Of two prompts with two samples each."""
    config = resolve_config(model_path=TINY_V41, device="cpu", **flags)
    request = read_request({"input_ids": [[5], [6]], "sampling_params": {"n": 2}, "priority": priority})
    reqs = InputProcessor(config, None, 1000).process(request)
    return [req.message.priority for req in with_priorities(config, request, reqs)]


def test_each_sequence_gets_its_prompts_priority():
    assert priorities_sent(3, **ON) == [3] * 4
    assert priorities_sent(None, **ON) == [None] * 4
    assert priorities_sent([0, None], default_priority_value=-2, **ON) == [0, 0, -2, -2]


@pytest.mark.parametrize("priority", ["high", 1.5, 2**63, [1], {}])
def test_a_bad_priority_is_refused_only_where_it_counts(priority):
    with pytest.raises(RequestError, match=r"^priority"):
        priorities_sent(priority, **ON)
    assert priorities_sent(priority) == [None] * 4


def test_a_priority_that_would_be_ignored_can_be_refused():
    assert priorities_sent(None, abort_on_priority_when_disabled=True) == [None] * 4
    with pytest.raises(ServingError, match="no --enable-priority-scheduling"):
        priorities_sent(0, abort_on_priority_when_disabled=True)


@pytest.mark.parametrize("policy", ["fcfs", "lpm", "shortest-prefill-first", "uniboost", "lof", "dfs-weight"])
def test_sglangs_policies_are_accepted(policy):
    line = (
        f"{TINY_V41} --device cpu --schedule-policy {policy} --enable-priority-scheduling --default-priority-value -1"
    )
    assert resolve_config(**read_command_line(line.split())).default_priority_value == -1


@pytest.mark.parametrize(
    ("replay", "flags"),
    [
        (True, {}),
        pytest.param(False, {"disable_radix_cache": True}, marks=pytest.mark.slow),
        pytest.param(True, {"pp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["replay", "exact and uncached", "two stages"],
)
def test_the_goldens_hold_through_preemption(replay, flags):
    """There is one place, and each request's first token brings a more urgent request."""
    finished = {}

    async def run(engine, names, priority):
        fields = {"input_ids": CASES[names[0]]["input_ids"], "return_logprob": True, "priority": priority}
        urgent = None
        async for event in await engine.async_generate(sampling_params=GREEDY, stream=True, **fields):
            if names[1:] and not urgent:
                urgent = asyncio.create_task(run(engine, names[1:], priority + 20))
            reply = event
        finished[names[0]] = reply
        if urgent:
            await urgent

    names = ["len97", "len46", "len7"]
    flags = flags | {"enable_decoder_swa_bounded_replay": replay, "max_running_requests": 1, "page_size": 16}
    with Engine(model_path=TINY_V41, device="cpu", dtype="float32", **ON, **flags) as engine:
        asyncio.run(run(engine, names, 0))
        assert scheduler_state(engine)["num_preemptions"] == 2
        assert_clean(engine)
    assert list(finished) == names[::-1]
    for name, reply in finished.items():
        assert reply["output_ids"] == golden(name, replay)["greedy_ids"], name
        assert_exact(output_logprobs(reply), golden(name, replay)["greedy_logprobs"], name)


if __name__ == "__main__":
    run_tests(__file__)
