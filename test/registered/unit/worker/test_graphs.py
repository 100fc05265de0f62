"""Graph replays against eager steps: through the recorder on the CPU, and as CUDA graphs on a GPU."""

import dataclasses
import math

import pytest
import torch

from finback.messages.requests import LogprobParams, Sampling
from finback.worker.graphs.recorder import Recorder
from finback.worker.worker import load_model
from finback_kernels.op import tensors_in
from support.register import register_cpu_ci, run_tests
from support.runner import BUCKETS, DEVICES, Driver, tiny_config, without_graphs

register_cpu_ci(est_time=30)

TOP = LogprobParams(num_top=4)


def prompt(driver, length):
    return [token or 1 for token in driver.random_ids(length)]


@pytest.fixture(scope="module", params=DEVICES)
def started(request):
    """Padding rows hold token 0, whose embedding is NaN here: whatever a padding row reaches shows it."""
    config = tiny_config(request.param, **BUCKETS)
    model = load_model(config)
    shell = model.shell
    embedding, head = (dataclasses.replace(part, weight=part.weight.clone()) for part in (shell.embedding, shell.head))
    model = dataclasses.replace(model, shell=dataclasses.replace(shell, embedding=embedding, head=head))
    embedding.weight[0], head.weight[0] = torch.nan, 0.0  # and it is never the greedy choice
    driver = Driver(config, model)
    stages = driver.runner.stages
    return driver, any(pool.any() for pool in tensors_in((stages.cache, stages.tables.buffer)))


@pytest.fixture
def driver(started):
    started[0].reset()
    return started[0]


def assert_graphs_match_eager(driver, scenario):
    """`scenario` returns its sequences. Bits must agree at the padded shape, and on the CPU values at the true one."""
    graphed = scenario()
    counts = driver.runner.step_counts.copy()
    assert not any(kind.endswith("eager") for kind in counts), counts
    assert all(math.isfinite(logprob) for sequence in graphed for logprob in sequence.logprobs)

    driver.reset(from_top=False)
    with without_graphs(driver, padded=True):
        for replayed, eager in zip(graphed, scenario(), strict=True):
            assert replayed.output_logprobs and replayed.output_logprobs == eager.output_logprobs
            assert (replayed.token_ids, replayed.prompt_logprobs) == (eager.token_ids, eager.prompt_logprobs)
    if driver.config.dtype == "float32":
        driver.reset()
        with without_graphs(driver, padded=False):
            for replayed, eager in zip(graphed, scenario(), strict=True):
                assert replayed.token_ids == eager.token_ids
                assert replayed.logprobs == pytest.approx(eager.logprobs, abs=1e-4)
    return graphed, counts


def test_start_up_leaves_the_pools_and_tables_clean(started):
    assert not started[1]


def test_buckets_in_any_order_with_other_allocations_between(driver):
    large, small, middle = (prompt(driver, length) for length in (100, 5, 20))

    def scenario():
        sequences = []
        for ids in (large, small, middle, large):
            sequences += driver.generate([ids], 2, TOP)
            litter = [torch.full((2**power,), torch.nan, device=driver.worker.device) for power in range(4, 22)]
            del litter
        return sequences

    sequences, _ = assert_graphs_match_eager(driver, scenario)
    assert sequences[0].output_logprobs == sequences[3].output_logprobs


def test_sizes_just_above_each_bucket(driver):
    batches = [[prompt(driver, length) for length in lengths] for lengths in ([1], [9], [33], [2, 1, 2])]
    assert_graphs_match_eager(driver, lambda: [s for batch in batches for s in driver.generate(batch, 2, TOP)])


def test_contexts_on_both_sides_of_top_k_in_mixed_steps(driver):
    long_ids, short_ids = prompt(driver, 138), prompt(driver, 5)

    def scenario():
        long, short = driver.start(long_ids, TOP), driver.start(short_ids, TOP)
        driver.launch((short, 5))
        driver.launch((long, 128))
        driver.launch((short, 1), (long, 10))
        driver.decode([short, long], 13)
        return long, short

    assert_graphs_match_eager(driver, scenario)


def test_tails_have_their_own_buckets_and_are_skipped_when_empty(driver):
    replayed_ids, exact_ids = prompt(driver, 200), prompt(driver, 30)

    def scenario():
        replayed, exact = driver.start(replayed_ids, TOP), driver.start(exact_ids, LogprobParams(prompt_from=1))
        driver.launch((replayed, 100))  # no tail
        driver.launch((replayed, 87))  # 3 rows of 128
        driver.launch((replayed, 13), (exact, 30))  # 43 rows
        driver.collect()
        return replayed, exact

    (_, exact), counts = assert_graphs_match_eager(driver, scenario)
    assert counts == {"prefill_graph": 3, "tail_graph": 2, "tail_skipped": 1}
    assert len(exact.prompt_logprobs) == 29


def test_either_stage_runs_eagerly_above_its_largest_bucket(driver):
    scored, long = prompt(driver, 70), prompt(driver, 130)

    def scenario():
        return driver.generate([scored], 1, LogprobParams(prompt_from=1, num_top=4)) + driver.generate([long], 1, TOP)

    mixed = scenario()
    assert driver.runner.step_counts == dict.fromkeys(("prefill_graph", "tail_eager", "prefill_eager", "tail_graph"), 1)
    with without_graphs(driver, padded=True):
        assert [sequence.output_logprobs for sequence in scenario()] == [sequence.output_logprobs for sequence in mixed]


def test_sampling_inside_the_decode_graph_follows_each_request(driver):
    ids = prompt(driver, 6)
    options = [Sampling(seed=n, temperature=3.0, frequency_penalty=2.0 * n, logit_bias=((0, -1e9),)) for n in (0, 1)]

    def scenario():
        sequences = [driver.start(ids, TOP, sampling=sampling) for sampling in options]
        driver.prefill(sequences)
        driver.decode(sequences, 4)
        return sequences

    (first, second), _ = assert_graphs_match_eager(driver, scenario)
    assert first.token_ids != second.token_ids


def test_padding_writes_nowhere(driver):
    ids = [prompt(driver, length) for length in (21, 3, 9)]

    def written_rows():
        driver.reset()
        driver.generate(ids, 3)
        return [pool.flatten(1).ne(0).any(1).cpu() for pool in tensors_in(driver.runner.stages.cache)]

    graphed = written_rows()
    with without_graphs(driver, padded=False):
        torch.testing.assert_close(graphed, written_rows())
    assert any(rows.any() for rows in graphed)
    assert not any(rows[: driver.config.page_size // 2].any() for rows in graphed)


def test_state_reports_graphs_and_breaks_only_at_the_indexers(driver):
    driver.generate([prompt(driver, 5)], 3)
    state = driver.worker.state()
    assert state["graph_segments"] == {"decode": 1, "prefill": 3, "tail": 3, "draft": 0}
    assert state["num_graphs"] == 8 and state["capture_seconds"] > 0
    assert state["step_counts"]["decode_graph"] == 2 and state["step_counts"]["decode_eager"] == 0
    usage = state["memory_usage"]
    assert usage["token_capacity"] == 2048 and min(usage["weight_bytes"], usage["kvcache_bytes"]) > 0


def test_buckets_share_one_pool():
    def graph_bytes(buckets):
        config = tiny_config(cuda_graph_bs_prefill=buckets, enable_decoder_swa_bounded_replay=False)
        return Driver(config).worker.captured.memory_bytes

    assert 0 < graph_bytes([40, 48, 56, 64]) < 1.5 * graph_bytes([64])


def test_the_recorder_reuses_memory_only_once_it_is_dropped():
    recorder, x = Recorder(), torch.ones(100)
    first = recorder.call(torch.ops.aten.neg.default, (x,), {})
    address, view = first.data_ptr(), first[1:]
    del first
    second = recorder.call(torch.ops.aten.neg.default, (x,), {})
    assert second.data_ptr() != address
    del view
    assert recorder.call(torch.ops.aten.neg.default, (x,), {}).data_ptr() == address


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_without_an_indexer_is_one_segment(tmp_path, device):
    gqa = pytest.importorskip("support.gqa")
    gqa.random_model("GraniteMoe").save_pretrained(tmp_path)
    buckets = {"cuda_graph_bs_prefill": [32], "cuda_graph_bs_decode": [4]}
    driver = Driver(tiny_config(device, model_path=str(tmp_path), **buckets))
    ids = [prompt(driver, length) for length in (40, 3)]
    assert_graphs_match_eager(driver, lambda: driver.generate(ids, 3, TOP, chunk=30))
    assert driver.worker.state()["graph_segments"] == {"decode": 1, "prefill": 1, "tail": 0, "draft": 0}


@pytest.mark.parametrize(
    "flags",
    [
        {"max_total_tokens": 16},
        {"context_length": 2},
        {"chunked_prefill_size": 7, "max_total_tokens": 64},
        {"chunked_prefill_size": 40, "swa_full_tokens_ratio": 1e-6, "enable_decoder_swa_bounded_replay": False},
    ],
    ids=str,
)
def test_capture_and_its_check_fit_the_smallest_pools(flags):
    driver = Driver(tiny_config(cuda_graph_bs_prefill=[32], cuda_graph_bs_tail=[16], cuda_graph_bs_decode=[4], **flags))
    assert_graphs_match_eager(driver, lambda: driver.generate([[5]], 2, TOP))


if __name__ == "__main__":
    run_tests(__file__)
