"""Everything at once: a drafter at TP2/DP2/EP2 with MegaMoE and graphs; on V4.1, decoder replay and host Engram too."""

import numpy as np
import pytest

from support.drafted import GREEDY, V4, V32, V41, assert_verified_logprobs
from support.oracle import assert_clean, assert_rule_b
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.v4 import V4 as V4_ORACLE
from support.v32 import assert_lossy_rule

register_cpu_ci(est_time=25)
register_cuda_ci(est_time=180)
register_cuda_ci(est_time=180, stage="base-c", runner_config="2-gpu")

RANKS = {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "moe_a2a_backend": "megamoe", "context_length": 1024}
# These are per group but for the first two. The tail's bucket is smaller than the body's.
SMALL = {"max_running_requests": 8, "chunked_prefill_size": 256, "cuda_graph_bs_decode": [2]}
PREFILL_GRAPHS = {"cuda_graph_bs_prefill": [64], "cuda_graph_bs_tail": [24]}
HOST_ENGRAM = {"engram_config": {"placement": "cpu"}}
SLOW = pytest.mark.slow


def group_states(engine):
    return engine.get_server_info()["internal_states"]


def assert_ran(engine, *kinds):
    """The groups have taken the same kinds of step, which include these."""
    counts, others = (state["step_counts"] for state in group_states(engine))
    assert counts == others and all(counts[kind] for kind in kinds), (counts, others)
    assert_clean(engine)


def test_v41_matches_the_replay_goldens_with_shortened_verification():
    with V41.start(**RANKS, **SMALL, **PREFILL_GRAPHS, **HOST_ENGRAM, speculative_full_verify_rows=8) as engine:
        # One group verifies while the other prefills, outside the buckets and then inside them.
        V41.assert_tokens(engine, [203, 46, 1, 17, 7], replay=True, routed_dp_rank=[0, 1, 1, 1, 1])
        state = group_states(engine)[1]
        assert 0 < state["spec_num_verified_drafts"] < 5 * state["spec_verify_ct"]
        V41.assert_tokens(engine, [46, 11], replay=True, routed_dp_rank=[1, 0])
        V41.assert_runs(engine, [15], routed_dp_rank=1)  # within the window, and too few rows to shorten
        assert_ran(engine, "draft_graph", "decode_graph", "prefill_graph", "prefill_eager", "tail_graph", "tail_eager")


@pytest.mark.parametrize(
    ("model", "lengths", "graphs"),
    [
        pytest.param(V41, [203, 46, 17, 11], PREFILL_GRAPHS, id="v41", marks=SLOW),
        pytest.param(V4, [129, 33, 1, 11], PREFILL_GRAPHS, id="v4"),
        pytest.param(V32, [129, 65, 1, 11], PREFILL_GRAPHS, id="v32"),
        pytest.param(V41, [203, 46, 17, 11], {}, id="v41-eager-prefill", marks=SLOW),
        pytest.param(V4, [129, 33, 1, 11], {}, id="v4-eager-prefill", marks=SLOW),
        pytest.param(V32, [129, 65, 1, 11], {}, id="v32-eager-prefill", marks=SLOW),
    ],
)
def test_accept_lengths_are_those_of_the_goldens(model, lengths, graphs):
    exact = {"enable_decoder_swa_bounded_replay": False, **HOST_ENGRAM} if model is V41 else {}
    with model.start(**RANKS, **SMALL, **graphs, **exact) as engine:
        model.assert_runs(engine, lengths, routed_dp_rank=[0, 1, 1, 1])
        model.assert_runs(engine, [7], routed_dp_rank=1)  # each group idles once, and its cache must come through it
        (hit,) = model.assert_runs(engine, lengths[:1], routed_dp_rank=0)
        assert hit["meta_info"]["cached_tokens"] == lengths[0] // model.page_size * model.page_size
        assert_ran(engine, "draft_graph", "decode_graph", "prefill_graph" if graphs else "prefill_eager")


def mean_accept_length(engine, model):
    """Over many short outputs, since one close choice can send a long one down an easier or a harder path."""
    ids = model.cases[max(model.cases)]["input_ids"]
    prompts = [ids[start : start + 10] for start in range(0, 320, 5)]
    batches = (prompts[start : start + 32] for start in range(0, len(prompts), 32))
    replies = [reply for batch in batches for reply in engine.generate(None, {**GREEDY, "max_new_tokens": 12}, batch)]
    counts = [[reply["meta_info"][key] for key in ("spec_num_correct_drafts", "spec_verify_ct")] for reply in replies]
    num_accepted, num_steps = np.sum(counts, axis=0)
    return 1 + num_accepted / num_steps


def assert_production_path(model, device, **placement):
    sizes = {"device": device, "dtype": "bfloat16", "max_total_tokens": 8192, "watchdog_timeout": 120}
    with model.start(**sizes, context_length=1024, max_running_requests=16, disable_cuda_graph=True) as engine:
        expected = mean_accept_length(engine, model)

    sizes |= {"max_running_requests": 64, "chunked_prefill_size": 512, "cuda_graph_bs_decode": [8, 32]}
    graphs = {"cuda_graph_bs_prefill": [256], "cuda_graph_bs_tail": [64]}
    with model.start(**RANKS, **sizes, **graphs, **HOST_ENGRAM, **placement) as engine:
        actual = mean_accept_length(engine, model)
        print(report := f"mean accept length {actual:.3f}, and {expected:.3f} on one eager rank")
        assert expected > 1.25 and actual == pytest.approx(expected, rel=0.15), report
        if model is V41:
            assert_rule_b(engine)
            for _ in range(8):  # enough rows to be shortened, once the step times make the scheduler try that
                assert_verified_logprobs(engine, model, [1, 7, 11, 15, 17, 29] * 10, 0.05)
                if any(s["spec_num_verified_drafts"] < s["spec_num_proposed_drafts"] for s in group_states(engine)):
                    break
            else:
                pytest.fail("no step dropped a draft")
        else:
            (V4_ORACLE.assert_lossy_prefill if model is V4 else assert_lossy_rule)(engine)
            limit = model.golden["pass_rule"]["quantized_activations"]["main"]["median"]
            assert_verified_logprobs(engine, model, list(model.cases), limit)
        assert_ran(engine, "draft_graph", "decode_graph", "prefill_graph", *(["tail_graph"] if model is V41 else []))
        assert [state["compilations_since_ready"] for state in group_states(engine)] == [0, 0]


MODELS = pytest.mark.parametrize("model", [V41, V4, V32], ids=["v41", "v4", "v32"])


@SLOW
@MODELS
def test_bfloat16_on_the_cpu(model):
    assert_production_path(model, "cpu")


@pytest.mark.gpu
@MODELS
def test_on_a_shared_gpu(model):
    assert_production_path(model, "cuda", gpu_id_step=0)


@pytest.mark.gpu(2)
@MODELS
def test_on_a_gpu_for_each_rank(model):
    assert_production_path(model, "cuda")


if __name__ == "__main__":
    run_tests(__file__)
