"""The oracle's rules that need more than a server offers: forced decode steps, and quantisers in float32."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from finback.messages.requests import LogprobParams
from finback.models.family import load
from finback.worker.checkpoint import open_weights
from support.register import register_cpu_ci, run_tests
from support.runner import DEVICES, TINY, Driver, tiny_config

register_cpu_ci(est_time=10)

CASES = json.loads((TINY / "golden.json").read_text())["cases"]


def forced_decode_error(device, **flags):
    """Asserts rule B, and returns its figure."""
    graphs = {"cuda_graph_bs_decode": [4], "cuda_graph_bs_prefill": [256]} if device == "cuda" else {}
    driver = Driver(tiny_config(device, dtype="bfloat16", enable_decoder_swa_bounded_replay=False, **graphs | flags))
    golden = load_file(TINY / "golden.safetensors")
    cases = [case for case in CASES if f"{case['name']}.exact.step_logprobs" in golden]
    vocabulary = LogprobParams(token_ids=tuple(range(driver.config.model.vocab_size)))
    sequences = [driver.start(case["input_ids"], vocabulary) for case in cases]
    driver.prefill(sequences)
    for sequence, case in zip(sequences, cases, strict=True):
        sequence.ids += case["exact"]["greedy_ids"]
    driver.decode(sequences, 15)

    actual = np.array([[entry.token_ids_logprobs for entry in sequence.output_logprobs] for sequence in sequences])
    expected = np.stack([golden[f"{case['name']}.exact.step_logprobs"] for case in cases])
    medians = np.median(np.abs(actual - expected), axis=-1)
    assert medians.size == 64
    assert np.median(medians) <= 0.05, f"by case and step:\n{medians.round(3)}"
    assert driver.runner.step_counts["decode_graph" if graphs else "decode_eager"] == 15
    return float(np.median(medians))


@pytest.mark.parametrize("device", DEVICES)
def test_rule_b_with_golden_tokens_forced_through_decode(device):
    forced_decode_error(device)


def test_forcing_a_token_replaces_the_sampled_one():
    driver = Driver(tiny_config())
    ids = driver.random_ids(12)
    forced = driver.start(ids[:9], LogprobParams())
    forced.ids += ids[9:]
    driver.prefill([forced])
    driver.decode([forced], 3)
    (whole,) = driver.generate([ids], 1, LogprobParams())
    assert forced.token_ids[:3] != ids[9:]
    assert forced.logprobs[-1] == pytest.approx(whole.logprobs[0], abs=1e-4)


def test_rule_c_float32_with_the_quantisers_on():
    config = tiny_config(chunked_prefill_size=512)
    with open_weights(config) as weights:
        driver = Driver(config, load(config, weights, torch.device("cpu"), quantize=True)[0])
    errors = []
    for case in CASES:
        (sequence,) = driver.generate([case["input_ids"]], 1, LogprobParams(prompt_from=1))
        actual = np.array([entry.logprob for entry in sequence.prompt_logprobs])
        errors.append(np.abs(actual - case["quantized"]["prompt_logprobs"]))
    assert sum(map(len, errors)) == 804
    assert np.median(np.concatenate(errors)) <= 0.005
    assert np.median(np.concatenate([case_errors[:8] for case_errors in errors])) <= 0.001


if __name__ == "__main__":
    run_tests(__file__)
