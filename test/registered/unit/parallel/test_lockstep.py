"""Ranks under steps that a scheduler would seldom line up, against one rank."""

import itertools
import math

import pytest
from safetensors import safe_open
from torch.multiprocessing import ProcessRaisedException

from finback.parallel.geometry import late_layer_dp_counts
from support import ranks
from support.ranks import Prompt, assert_equal_collectives, assert_matches_one_rank, run_ranks
from support.register import register_cpu_ci, run_tests
from support.runner import TINY, tiny_config

register_cpu_ci(est_time=50)

SLOW = pytest.mark.slow
BODY, TAIL, WINDOW = 256, 32, 16
GRAPHS = {"cuda_graph_bs_prefill": [8, BODY], "cuda_graph_bs_tail": [TAIL], "cuda_graph_bs_decode": [2]}
SIZES = {"chunked_prefill_size": 2 * 700, "max_running_requests": 2 * 8}

A3, A8, A661, A40 = Prompt(0, 3), Prompt(0, 8), Prompt(0, 661), Prompt(0, 40, scored=True)
B3, B256, B8, B1, B90 = Prompt(1, 3, seed=1), Prompt(1, 256), Prompt(1, 8, seed=1), Prompt(1, 1), Prompt(1, 90)
GRAPHED, EAGER = {"prefill_graph", "tail_graph"}, {"prefill_eager", "tail_eager"}
# By name: each prompt's tokens in the step, and how the step must run on every rank.
STEPS = {
    "second idle": ({A3: 3}, GRAPHED),
    "first idle": ({B3: 3}, GRAPHED),
    "8 beside 256": ({A8: 8, B256: 256}, GRAPHED),
    "0 beside 8": ({B8: 8}, GRAPHED),
    "no tail anywhere": ({B90: 30}, {"prefill_graph", "tail_skipped"}),
    "one empty tail": ({A3: 1, A8: 1, B90: 30}, GRAPHED),
    "above the buckets": ({A661: 661, B3: 1, B1: 1}, {"prefill_eager", "tail_graph"}),
    "a tail above its buckets": ({A40: 40, B90: 30}, {"prefill_graph", "tail_eager"}),
    "uneven decode": ({A661: 1, B1: 1, B256: 1}, {"decode_graph"}),
    "eager decode beside idle": ({B8: 1, B90: 1, B256: 1}, {"decode_eager"}),
    "graphed decode beside idle": ({A40: 1}, {"decode_graph"}),
}
LAYOUTS = {
    "tp2-dp2-ep2": {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2},
    "tp4-dp2": {"tp_size": 4, "attn_dp_size": 2},
    "tp4-dp2-megamoe": {"tp_size": 4, "attn_dp_size": 2, "moe_a2a_backend": "megamoe"},
}


@pytest.fixture(scope="module", params=["tp2-dp2-ep2", pytest.param("tp4-dp2", marks=SLOW), "tp4-dp2-megamoe"])
def run(request):
    config = tiny_config(**LAYOUTS[request.param], **GRAPHS, **SIZES)
    return config, run_ranks(config, [counts for counts, _ in STEPS.values()], ranks.followers_draw_other_tokens)


def test_every_rank_commits_the_tokens_of_one_rank(run):
    assert_matches_one_rank(*run)


def test_ranks_choose_the_same_graphs_and_make_the_same_collectives(run):
    _, reports = run
    assert all(report.stages == [stages for _, stages in STEPS.values()] for report in reports)
    assert_equal_collectives(reports)


def test_an_idle_rank_changes_no_state(run):
    for report in run[1]:
        busy = [any(prompt.group == report.place.attn_dp_rank for prompt in counts) for counts, _ in STEPS.values()]
        assert report.state_changed == busy and not all(busy)


@pytest.mark.parametrize(
    ("step", "body", "tail"),
    [
        ("one empty tail", (BODY, BODY), (TAIL, TAIL)),
        ("above the buckets", (661, 2), (TAIL, TAIL)),
        ("a tail above its buckets", (BODY, BODY), (40, WINDOW)),
    ],
)
def test_late_layers_exchange_the_tail_block_alone(run, step, body, tail):
    config, reports = run
    assert max(tail) < max(body)
    ways = config.attn_tp_size if config.moe_a2a_backend == "megamoe" else 1
    body, tail = (tuple(math.ceil(count / ways) for count in counts for _ in range(ways)) for counts in (body, tail))
    log = reports[-1].collectives[list(STEPS).index(step)]
    # The experts' rows travel as bytes, and are wider than Engram's ids.
    gathers = [
        counts for _, name, counts, shape, _ in log if name == "all_gather" and len(shape) == 1 and shape[0] > 16
    ]
    assert gathers == [body] * 5 + [tail] * 4


def test_late_layer_counts():
    assert late_layer_dp_counts(32, (16, 0, 3)) == (32, 32, 32)
    assert late_layer_dp_counts(0, (40, 0, 3)) == (40, 1, 3)
    assert late_layer_dp_counts(32, (0, 0)) == ()


def test_each_rank_reads_only_its_share(run):
    config, reports = run
    whole = {}
    for path in (TINY / "model").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            whole |= {name: file.get_tensor(name).nbytes for name in names}
    by_attention = ("attn.wq_b", "attn_sink", "wo_a", "wo_b", "shared_experts", "embed.weight", "head.weight")
    for name in reports[0].bytes_read | reports[-1].bytes_read:
        read = [report.bytes_read[name] for report in reports]
        if ".experts." in name or "engram.embed" in name:
            assert sum(read) == whole[name], name
        else:
            # An FP8 weight's block scales, a thousandth of its size, are read whole.
            ways = config.attn_tp_size if any(part in name for part in by_attention) and ".scale" not in name else 1
            assert read == [whole[name] // ways] * config.tp_size, name
    assert len({report.bytes_read.total() for report in reports}) == 1


DIFFERENT_TAILS = [{Prompt(0, 100): 100, B90: 30}, {B90: 60}]
SHORT_BODY = 104


def check_late_layers(plant=None):
    config = tiny_config(**LAYOUTS["tp2-dp2-ep2"], cuda_graph_bs_prefill=[SHORT_BODY], cuda_graph_bs_tail=[TAIL])
    reports = run_ranks(config, DIFFERENT_TAILS, plant)
    assert all(report.stages == [GRAPHED, GRAPHED] for report in reports)
    assert_matches_one_rank(config, reports)


def test_different_tails_in_a_block_smaller_than_the_body():
    check_late_layers()


def test_a_gather_that_keeps_the_full_counts_under_capture_fails():
    message = rf"{TAIL} rows meet an exchange sized for \({SHORT_BODY}, {SHORT_BODY}\)"
    with pytest.raises(ProcessRaisedException, match=message):
        check_late_layers(ranks.tail_keeps_the_full_counts)


def test_a_live_row_bound_that_is_frozen_at_capture_fails():
    with pytest.raises(AssertionError, match=r"Prompt\(group=0, length=100"):
        check_late_layers(ranks.tail_freezes_its_live_rows)


@pytest.mark.parametrize("backend", ["none", "megamoe"])
def test_idle_ranks_without_graphs_or_replay(backend):
    layout = {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "moe_a2a_backend": backend}
    config = tiny_config(**layout, enable_decoder_swa_bounded_replay=False)
    reports = run_ranks(config, [{A3: 3}, {B3: 3}, {A3: 1}, {A40: 40, B3: 1}])
    assert [report.state_changed for report in reports] == [[True, False, True, True], [False, True, False, True]]
    assert_matches_one_rank(config, reports)
    assert_equal_collectives(reports)


def test_dummy_weights_with_padded_rows_and_a_replicated_shared_expert():
    primes = [n for n in range(102, 300) if all(n % divisor for divisor in range(2, 18))]
    rows = [sum(primes[:12]), sum(primes[12:24])]
    sizes = {"vocab_size": 1021, "moe_intermediate_size": 96, "engram_vocab_size": 102, "engram_num_embeddings": rows}
    assert rows[0] % 4
    config = tiny_config(tp_size=4, ep_size=4, load_format="dummy", json_model_override_args=sizes)
    assert_matches_one_rank(config, run_ranks(config, [{A40: 40}, {A40: 1}]))


def test_replicas_hold_host_engram_once():
    config = tiny_config(tp_size=2, dp_size=2, engram_config={"placement": "cpu"})
    reports = run_ranks(config, [{A8: 8}, {A8: 1}])
    assert_matches_one_rank(config, reports)
    assert all(len(a.shared_tables & b.shared_tables) == 4 for a, b in itertools.pairwise(reports))
    assert [report.bytes_read["layers.1.engram.embed.weight"] for report in reports] == [1524 * 64 // 4] * 4


def test_ranks_agree_on_the_least_capacity():
    config = tiny_config(tp_size=2, cuda_graph_bs_prefill=[8], cuda_graph_bs_tail=[8], cuda_graph_bs_decode=[2])
    reports = run_ranks(config, [{A8: 8}, {A8: 1}], ranks.second_rank_is_short_of_memory)
    assert [report.capacity.num_pages for report in reports] == [20, 20]
    assert_matches_one_rank(config, reports)


if __name__ == "__main__":
    run_tests(__file__)
