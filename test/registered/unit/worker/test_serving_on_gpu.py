"""What must not happen once a GPU worker is ready: a wait for the device, a compilation, or unbudgeted memory."""

import pytest
import torch

from finback.messages.requests import LogprobParams, Sampling
from finback_kernels.step.segments import expand_segments
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import BUCKETS, Driver, tiny_config

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=60)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["graphs", "eager"])
def driver(request):
    return Driver(tiny_config("cuda", **(BUCKETS if request.param == "graphs" else {})))


def test_launching_never_waits_for_the_device(driver):
    driver.reset()
    sampling = Sampling(top_p=0.9, frequency_penalty=0.5)
    plain = driver.start(driver.random_ids(30))
    busy = driver.start(
        driver.random_ids(45), LogprobParams(prompt_from=1, num_top=3, token_ids=(5,)), sampling=sampling
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        driver.launch((plain, 30))
        driver.launch((plain, 1), (busy, 45))
        for _ in range(20):
            driver.launch((plain, 1), (busy, 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    driver.collect()
    assert (len(plain.token_ids), len(busy.output_logprobs)) == (22, 21)
    assert min(plain.token_ids + busy.token_ids) >= 0


def test_nothing_compiles_after_ready(driver):
    driver.reset()
    for lengths in ([1], [2, 5], [16], [17, 3, 9], [48], [31, 33, 7, 29], [130], [255], [256], [700], [1500, 90]):
        for logprob_params in (None, LogprobParams(prompt_from=1, num_top=2)):
            driver.generate([driver.random_ids(length) for length in lengths], 3, logprob_params)
    assert driver.worker.state()["compilations_since_ready"] == 0, driver.worker.compilations.triton_names

    tables, unusual_history = driver.runner.stages.tables, 5 + len(driver.runner.graphs)
    expand_segments(tables.requests, tables.body_floors, *tables.first, 4, unusual_history, 16)
    assert driver.worker.state()["compilations_since_ready"] == 1


def test_a_long_prompt_stays_within_the_memory_that_start_up_reached():
    chunk, limit = 256, 64 * 256 + 16
    overrides = {"max_position_embeddings": limit}
    driver = Driver(tiny_config("cuda", max_total_tokens=limit, json_model_override_args=overrides))
    reached = torch.cuda.max_memory_allocated()
    sequence, peaks, reserved = driver.start(driver.random_ids(64 * chunk), LogprobParams()), [], []
    for _ in range(64):
        torch.cuda.reset_peak_memory_stats()
        driver.launch((sequence, chunk))
        driver.collect()
        peaks.append(torch.cuda.max_memory_allocated())
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[7], "the allocator's cache grows with the context"
    assert max(peaks) <= reached, f"start-up reached {reached}; chunks 1, 8, 64: {peaks[0], peaks[7], peaks[63]}"
    assert sequence.token_ids[0] >= 0


if __name__ == "__main__":
    run_tests(__file__)
