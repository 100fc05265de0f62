"""The tiny V4.1 model through `Engine`, against its goldens."""

from types import SimpleNamespace

import pytest

from finback import Engine
from support.oracle import (
    CASES,
    assert_clean,
    assert_exact,
    assert_rule_a,
    assert_rule_b,
    cached_tokens,
    generate,
    golden,
    num_golden_steps,
    output_logprobs,
    scheduler_state,
)
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=35)
register_cuda_ci(est_time=60)

WINDOW = PAGE = 16
RECORDED = {"cuda_graph_bs_decode": [2, 6], "cuda_graph_bs_prefill": [24, 64], "cuda_graph_bs_tail": [8, 32]}
SETUPS = {
    "exact-eager-37": (False, {"chunked_prefill_size": 37}),
    "exact-recorded-96": (False, {"chunked_prefill_size": 96, **RECORDED, "engram_config": {"placement": "cpu"}}),
    "replay-eager-whole": (True, {"chunked_prefill_size": -1, "disable_overlap_schedule": True}),
    "replay-recorded-64": (True, {"chunked_prefill_size": 64, **RECORDED}),
}


def float32_engine(replay, **flags):
    flags = {"device": "cpu", "dtype": "float32", "page_size": PAGE, **flags}
    return Engine(model_path=TINY_V41, enable_decoder_swa_bounded_replay=replay, **flags)


@pytest.fixture(scope="module", params=SETUPS)
def running(request):
    replay, flags = SETUPS[request.param]
    # The pool just holds the longest case.
    with float32_engine(replay, max_total_tokens=26 * PAGE, max_running_requests=6, **flags) as engine:
        yield SimpleNamespace(engine=engine, replay=replay, recorded="cuda_graph_bs_decode" in flags)


@pytest.fixture
def setup(running):
    assert running.engine.flush_cache()
    yield running
    assert_clean(running.engine)


def test_a_batch_that_is_retracted(setup):
    # The first five prompts fill the pool, and each needs another page to finish.
    names = ["len203", "len97", "len46", "len17", "len15", "len1", "len7", "len11", "chat"]
    replies = assert_rule_a(setup.engine, names, setup.replay, scored={2, 4, 5})
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    counts = scheduler_state(setup.engine)["step_counts"]
    stages = ("decode", "prefill", "tail") if setup.replay else ("decode", "prefill")
    assert all(bool(counts[f"{stage}_graph"]) == setup.recorded for stage in stages), counts


def test_the_longest_prompt_cold_and_cached(setup):
    skipped = scheduler_state(setup.engine)["step_counts"]["tail_skipped"]
    replies = [assert_rule_a(setup.engine, ["len388"], setup.replay, max_new_tokens=4)[0] for _ in range(2)]
    assert list(map(cached_tokens, replies)) == [0, 368 if setup.replay else 384]
    skipped = scheduler_state(setup.engine)["step_counts"]["tail_skipped"] - skipped
    assert skipped == (5 if setup.replay and setup.recorded else 0)


def test_a_hit_brings_its_own_window_after_every_row_was_reused(setup):
    generate(setup.engine, [CASES["len97"]["input_ids"][:53]], 1)
    generate(setup.engine, [[seed] * 20 for seed in range(10, 16)], 3)
    (reply,) = assert_rule_a(setup.engine, ["len97"], setup.replay, max_new_tokens=4)
    assert cached_tokens(reply) == 48
    # Windows that the late layers made under a floor must not serve a request for exact scores.
    (reply,) = assert_rule_a(setup.engine, ["len97"], setup.replay, scored={0}, max_new_tokens=2)
    assert cached_tokens(reply) == 0


def test_the_cut_between_prefill_and_decode_changes_nothing(setup):
    """Prompts end before, on and after the boundaries of a page and of a compressor group."""
    prompt, expected = CASES["len46"]["input_ids"], golden("len46", replay=False)
    prompts = [prompt + expected["greedy_ids"][:cut] for cut in (1, 2, 3)]
    replies = generate(setup.engine, prompts, 4, scored=range(3) if setup.replay else ())
    for cut, reply in enumerate(replies, 1):
        assert_exact(output_logprobs(reply), expected["greedy_logprobs"][cut : cut + 4], f"cut at {46 + cut}")
    assert sum(map(cached_tokens, replies)) == (0 if setup.replay else 32 + 48)


@pytest.mark.parametrize(("replay", "chunk"), [(True, 1), (False, 3)])
def test_chunks_far_below_the_window(replay, chunk):
    with float32_engine(replay, chunked_prefill_size=chunk, max_total_tokens=512) as engine:
        assert_rule_a(engine, ["chat", "len7", "len17"], replay, scored={1}, max_new_tokens=6)
        assert_clean(engine)


def assert_production_path(engine):
    assert_rule_b(engine)
    engine.flush_cache()
    for _ in range(2):
        replies = generate(engine, CASES)
        for name, reply in zip(CASES, replies, strict=True):
            num_golden_steps(name, reply, replay=True)
    page_size = engine.get_server_info()["page_size"]
    floors = [max(0, len(case["input_ids"]) - WINDOW) for case in CASES.values()]
    assert list(map(cached_tokens, replies)) == [floor // page_size * page_size for floor in floors]
    assert_clean(engine)


def test_rule_b_on_the_cpu():
    with Engine(model_path=TINY_V41, device="cpu") as engine:
        assert_rule_b(engine)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [{}, {"engram_config": {"placement": "cpu"}, "page_size": PAGE, "chunked_prefill_size": 100}],
    ids=["defaults", "host-engram"],
)
def test_rule_b_on_the_gpu(flags):
    with Engine(model_path=TINY_V41, device="cuda", max_total_tokens=16_384, **flags) as engine:
        assert_production_path(engine)
        state = scheduler_state(engine)
        counts = state["step_counts"]
        assert all(counts[f"{stage}_graph"] and not counts[f"{stage}_eager"] for stage in ("decode", "prefill", "tail"))
        assert state["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
