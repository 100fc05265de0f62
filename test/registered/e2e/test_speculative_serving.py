"""One rank with a drafter through `Engine`: the output is that of one without, and the drafts are the goldens'."""

import math
from collections import Counter
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from finback.tokenizer.codec import Codec
from support.drafted import GREEDY, V4, V4_DSPARK, V32, V41, assert_lossless, assert_same, random_ids
from support.oracle import (
    assert_clean,
    assert_exact,
    cached_tokens,
    generate,
    output_logprobs,
    prompt_logprobs,
    scheduler_state,
)
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=35)

LIMIT, CHUNK, WINDOW = 512, 64, 16
SIZES = {
    "json_model_override_args": {"max_position_embeddings": LIMIT},
    "max_total_tokens": 640,
    "max_running_requests": 8,
    "chunked_prefill_size": CHUNK,
}
EXACT = {**SIZES, "enable_decoder_swa_bounded_replay": False}
RECORDED = {"cuda_graph_bs_decode": [1, 4], "cuda_graph_bs_prefill": [12, 24]}
FULLY_ACCEPTED = V41.cases[46]["input_ids"]  # its first verify step gives six tokens
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def drafting():
    with V41.start(**EXACT, **RECORDED) as engine:
        yield engine


@pytest.fixture(scope="module")
def plain():
    with V41.start(drafting=False, **EXACT) as engine:
        yield engine


@pytest.fixture
def engine(drafting):
    assert drafting.flush_cache()
    yield drafting
    assert_clean(drafting)


def kinds_of_step(engine):
    return {kind for kind, count in scheduler_state(engine)["step_counts"].items() if count}


def test_golden_accept_lengths_survive_graphs_and_a_prefix_hit(engine):
    cold = V41.assert_runs(engine, [97, 46, 17, 7])
    generate(engine, [random_ids(seed, 20) for seed in range(8)], 2)  # takes every row
    (hit,) = V41.assert_runs(engine, [97])
    assert cached_tokens(cold[0]) == 0 and cached_tokens(hit) == 96
    assert {"draft_graph", "decode_graph"} <= kinds_of_step(engine)


def test_the_figures_of_a_request_and_of_the_server(engine, plain):
    """The goldens accept 5 drafts, then 5 again."""
    assert "avg_spec_accept_length" not in scheduler_state(engine)
    first, reply = engine.generate(None, [{**GREEDY, "max_new_tokens": n} for n in (1, 13)], [FULLY_ACCEPTED] * 2)
    assert not [key for key in first["meta_info"] if key.startswith("spec_")]
    assert {key: value for key, value in reply["meta_info"].items() if key.startswith("spec_")} == {
        "spec_verify_ct": 2,
        "spec_accept_length": 6.5,
        "spec_num_proposed_drafts": 10,
        "spec_num_correct_drafts": 10,
        "spec_accept_rate": 1.0,
        "spec_correct_drafts_histogram": [0, 0, 0, 0, 0, 2],
        "spec_draft_token_num": 10,
        "spec_accept_token_num": 10,
    }
    info = engine.get_server_info()
    assert info["internal_states"][0]["avg_spec_accept_length"] == 6
    assert (info["speculative_algorithm"], info["speculative_num_draft_tokens"]) == ("DSPARK", 6)
    assert plain.get_server_info()["speculative_algorithm"] is None


def test_penalties_and_the_minimum_length_count_tokens(engine, plain):
    looping = V41.cases[203]["input_ids"]
    params = [
        {**GREEDY, "max_new_tokens": 24},
        {**GREEDY, "max_new_tokens": 24, "frequency_penalty": 2},
        {**GREEDY, "max_new_tokens": 24, "repetition_penalty": 1.5},
        {"temperature": 0, "min_new_tokens": 10, "logit_bias": {"1": 100}},
    ]
    free, frequency, repetition, minimum = assert_lossless(engine, plain, [looping] * 4, params)
    assert free["output_ids"] not in (frequency["output_ids"], repetition["output_ids"])
    assert minimum["output_ids"] == [*free["output_ids"][:10], 1]
    assert all(reply["meta_info"]["spec_num_correct_drafts"] >= 5 for reply in (frequency, repetition, minimum))


def test_a_stop_or_the_length_ends_a_run(engine, plain):
    ids, codec = V41.greedy(46)[0], Codec(Path(TINY_V41))
    text = b"".join(map(codec.token_bytes, ids[2:4])).decode()
    stops = [{"stop_token_ids": [ids[3]]}, {"stop": text}]
    params = [{**GREEDY, **stop, "max_new_tokens": 1 + count} for count in (5, 2) for stop in stops]
    replies = assert_lossless(engine, plain, [FULLY_ACCEPTED] * 4, params)
    for reply, (kind, count) in zip(replies, [("stop", 3)] * 2 + [("length", 2)] * 2, strict=True):
        meta = reply["meta_info"]
        assert reply["output_ids"] == ids[: 1 + count] and len(meta["output_token_logprobs"]) == 1 + count
        assert (meta["finish_reason"]["type"], meta["completion_tokens"]) == (kind, 1 + count)
        assert (meta["spec_verify_ct"], meta["spec_num_correct_drafts"]) == (1, count)


def test_outputs_reach_the_last_position_of_the_model(engine, plain):
    prompts = [random_ids(0, LIMIT)[:length] for length in range(LIMIT - 7, LIMIT)]
    for reply in assert_lossless(engine, plain, prompts, {**GREEDY, "max_new_tokens": None}):
        meta = reply["meta_info"]
        assert meta["finish_reason"]["type"] == "length" and meta["prompt_tokens"] + meta["completion_tokens"] == LIMIT


def test_a_seed_gives_the_same_sample_and_logprobs(engine, plain):
    filters = [{}, {"top_k": 4}, {"top_p": 0.8, "temperature": 0.7}, {"min_p": 0.1, "presence_penalty": 1}] * 2
    params = [{"max_new_tokens": 16, "sampling_seed": seed, **each} for seed, each in enumerate(filters)]
    replies = assert_lossless(engine, plain, [random_ids(0, 5)] * 8, params)
    assert len({tuple(reply["output_ids"]) for reply in replies}) > 4
    assert sum(reply["meta_info"]["spec_num_correct_drafts"] for reply in replies) >= 16


@SLOW
def test_unseeded_samples_keep_their_distribution():
    counts, logprobs = [], []
    for seed in (0, 1):
        with V41.start(
            drafting=bool(seed), random_seed=seed, max_running_requests=256, max_total_tokens=8192
        ) as engine:
            params = {"top_k": 4, "max_new_tokens": 3, "ignore_eos": True}
            replies = engine.generate(None, params, [random_ids(0, 2)] * 5000, return_logprob=True)
        counts.append(Counter(tuple(reply["output_ids"]) for reply in replies))
        logprobs.append({tuple(reply["output_ids"]): output_logprobs(reply) for reply in replies})
    totals = counts[0] + counts[1]
    statistic = sum((counts[0][ids] - counts[1][ids]) ** 2 / total for ids, total in totals.items())
    assert counts[0] != counts[1] and statistic < len(totals) + 4 * math.sqrt(2 * len(totals))
    for ids in logprobs[0].keys() & logprobs[1].keys():
        assert_exact(logprobs[1][ids], logprobs[0][ids], str(ids))


def test_retraction_loses_no_token(engine, plain):
    prompts, params = [random_ids(seed, 60) for seed in range(8)], {**GREEDY, "max_new_tokens": 30}
    events = engine.generate(None, params, prompts, return_logprob=True, stream=True)
    replies = [reply for _, reply in sorted({event["index"]: event for event in events}.items())]
    assert_same(replies, plain.generate(None, params, prompts, return_logprob=True))
    assert 0 < sum(reply["meta_info"]["num_retractions"] for reply in replies) <= 8


def run_alone(engine, prompts):
    return [generate(engine, [ids], 2)[0] for ids in prompts]


def run_beside_a_decode(engine, plain, prompts):
    """Each prompt shares its step with one request's verify rows."""
    own, params = random_ids(0, 3), {**GREEDY, "max_new_tokens": None}
    with closing(engine.generate(None, params, own, return_logprob=True, stream=True)) as events:
        next(events)
        replies = run_alone(engine, prompts)
        assert scheduler_state(engine)["num_running_reqs"] == 1, "the decode ended too soon"
        *_, decoded = islice(events, 3 * len(prompts))
    (scored,) = generate(plain, [own + decoded["output_ids"]], 0, scored={0})
    assert_exact(output_logprobs(decoded), prompt_logprobs(scored)[len(own) - 1 :], "the decode beside the prompts")
    return replies


def one_by_one(engine, plain, prompts, *, beside_a_decode):
    replies = []
    for few in (prompts[start : start + 8] for start in range(0, len(prompts), 8)):
        replies += run_beside_a_decode(engine, plain, few) if beside_a_decode else run_alone(engine, few)
    assert_same(replies, generate(plain, prompts, 2))
    return replies


def assert_short_prefills(engine, plain, page_size, *, replay=False):
    """A chunk of 6 tokens is as long as a verify segment, and one of 1 as long as a decode row."""
    prefix = random_ids(1, max(2 * WINDOW, page_size))
    for beside in (False, True):
        generate(engine, [[*prefix, 1]], 1)
        fresh = [random_ids((beside, length), length) for length in range(1, 17)]
        replies = one_by_one(engine, plain, [*fresh, *(prefix + ids for ids in fresh)], beside_a_decode=beside)
        remainders = [reply["meta_info"]["prompt_tokens"] - cached_tokens(reply) for reply in replies[16:]]
        assert remainders == ([*range(17, 32), 16] if replay else list(range(1, 17)))


def test_short_prefills_on_v41(engine, plain):
    assert_short_prefills(engine, plain, V41.page_size)


@SLOW
def test_short_prefills_on_v4():
    with V4_DSPARK.start() as engine, V4_DSPARK.start(drafting=False) as plain:
        assert_short_prefills(engine, plain, V4_DSPARK.page_size)
        V4_DSPARK.assert_runs(engine, [129, 33, 7, 2])
        assert cached_tokens(V4_DSPARK.assert_runs(engine, [129])[0]) == 128
        assert kinds_of_step(engine) == {"prefill_eager", "draft_eager", "decode_eager"}


@SLOW
class TestDecoderReplay:
    @pytest.fixture(scope="class")
    @staticmethod
    def engines():
        with V41.start(**SIZES) as engine, V41.start(drafting=False, **SIZES) as replaying:
            yield engine, replaying

    def test_prompts_around_the_window_beside_a_decode(self, engines, plain):
        engine, replaying = engines
        lengths = (3, WINDOW - 1, WINDOW, 50, WINDOW + 1, CHUNK + 1)  # the first decodes while the last prefill
        prompts = [random_ids(length, length) for length in lengths]
        replies = generate(engine, prompts, 8, scored={3})
        assert_same(replies, generate(replaying, prompts, 8, scored={3}))
        exact = generate(plain, prompts[:4], 8, scored={3})
        assert_same(replies[:4], exact)
        assert len(prompt_logprobs(replies[3])) == 49
        assert_exact(prompt_logprobs(replies[3]), prompt_logprobs(exact[3]), "the scored prompt")

    def test_eager_accept_lengths_are_the_goldens_where_replay_is_exact(self, engines):
        V41.assert_runs(engines[0], [7, 11, 15, 46], logprob_start_len=[-1, -1, -1, 0])
        assert "draft_eager" in kinds_of_step(engines[0])

    def test_short_prefills(self, engines):
        assert_short_prefills(*engines, V41.page_size, replay=True)


@SLOW
@pytest.mark.parametrize(
    ("model", "flags", "how"),
    [
        pytest.param(V32, {**RECORDED, "disable_draft_cuda_graph": True}, ("eager", "graph"), id="v32-eager-drafter"),
        pytest.param(V4, {"speculative_algorithm": "NEXTN"}, ("eager", "eager"), id="v4-eager"),
        pytest.param(V32, RECORDED, ("graph", "graph"), id="v32-recorded"),
        pytest.param(V4, RECORDED, ("graph", "graph"), id="v4-recorded"),
    ],
)
def test_mtp_accept_lengths_and_prefix_hits(model, flags, how):
    """A hit's last row was made with the token after it, so a prompt that differs there must not take that page."""
    with model.start(max_running_requests=4, **flags) as engine:
        model.assert_runs(engine, [11, 7, 1])
        generate(engine, [[*model.cases[129]["input_ids"][:128], 3]], 2)
        hits = [cached_tokens(model.assert_runs(engine, [129])[0]) for _ in range(2)]
        assert hits == [128 - model.page_size, 128]
        stages = {kind for kind in kinds_of_step(engine) if not kind.startswith("prefill")}
        assert stages == {f"draft_{how[0]}", f"decode_{how[1]}"}
        assert_clean(engine)


@SLOW
def test_short_prefills_on_v4_with_mtp():
    five = {"speculative_num_steps": 5, "speculative_num_draft_tokens": 6}
    with V4.start(**five, **RECORDED) as engine, V4.start(drafting=False) as plain:
        prefix = random_ids(1, V4.page_size + 1)
        generate(engine, [prefix], 1)
        prompts = [random_ids(n, n) for n in range(1, 17)] + [prefix + random_ids(n, n) for n in range(16)]
        for beside in (False, True):
            replies = one_by_one(engine, plain, prompts, beside_a_decode=beside)
            assert list(map(cached_tokens, replies[16:])) == [V4.page_size] * 16


if __name__ == "__main__":
    run_tests(__file__)
