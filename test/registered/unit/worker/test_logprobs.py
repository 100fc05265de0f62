"""An output's logprobs are those of the distribution that it was drawn from. A prompt's are raw."""

from collections import Counter

import pytest
import torch

from finback.messages.requests import LogprobParams, Sampling
from finback.tokenizer.grammars import read_constraint
from support.chats import CODEC
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import DEVICES, Driver, tiny_config
from support.scripted import ScriptedDriver, with_drafter

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=40)

PROMPT, EOS, END, LENGTH, G = [0, 5, 6], 1, 77, 7, 3
VOCAB = range(1024)
WHOLE = LogprobParams(prompt_from=1, num_top=2, token_ids=tuple(VOCAB))
LIKED = ((50, 30.0), (90, 29.0), (EOS, 30.0))  # so that tokens repeat
PENALTIES = {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.0, "logit_bias": LIKED}
SAMPLINGS = [
    Sampling(temperature=0.0),
    Sampling(temperature=0.5, top_k=1),
    Sampling(temperature=1.7, top_p=0.3, min_p=0.1),
    Sampling(temperature=0.0, min_new_tokens=3, stop_token_ids=(EOS,), **PENALTIES),
    Sampling(temperature=0.8, thought_end_id=END, max_thinking_tokens=2, **PENALTIES),
    Sampling(temperature=0.6, grammar=read_constraint({"regex": "[0-9]{99}"}).encode(), stop_token_ids=(EOS,)),
]


def expected_logprobs(raw, sampling, before):
    """`raw` logprobs are the logits less a constant, which no rule but the repetition penalty can see."""
    logits = torch.tensor(raw, dtype=torch.float64)
    for token, count in Counter(before).items():
        logits[token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    for token, bias in sampling.logit_bias:
        logits[token] += bias
    if len(before) < sampling.min_new_tokens:
        logits[EOS] = -torch.inf
    if sampling.grammar:
        logits[[token for token in VOCAB if not set(CODEC.token_text(token) or "x") <= set("0123456789")]] = -torch.inf
    if sampling.thought_end_id and len(before) == sampling.max_thinking_tokens:
        logits[[token for token in VOCAB if token != END]] = -torch.inf
    return (logits / (sampling.temperature or 1)).log_softmax(0)


def run(driver, scripts=None):
    """A drafter is right for 2 tokens of each run, so every run has rejected rows too."""
    if scripts is None:
        sequences = [driver.start(PROMPT, WHOLE, sampling=sampling) for sampling in SAMPLINGS]
    else:
        pairs = zip(SAMPLINGS, scripts, strict=True)
        sequences = [driver.start_scripted(PROMPT, ids, 2, WHOLE, sampling=sampling) for sampling, ids in pairs]
    driver.prefill(sequences)
    driver.decode_until(sequences, LENGTH)
    driver.finish(*sequences)
    return sequences


@pytest.mark.parametrize("has_drafter", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_logprobs_follow_the_mask_the_penalties_and_the_temperature(device, has_drafter):
    """The flag gives the raw values from steps of the same shapes, so the comparison is as tight on a GPU."""
    flags = {"max_running_requests": len(SAMPLINGS), "cuda_graph_bs_decode": [len(SAMPLINGS)], "context_length": 64}
    configs = [tiny_config(device, return_original_logprob=is_raw, **flags) for is_raw in (True, False)]
    if has_drafter:
        drivers = [ScriptedDriver(with_drafter(config, G)) for config in configs]
        scripts = [sequence.token_ids for sequence in run(drivers[0], [[0]] * len(SAMPLINGS))]
        raws, sequences = (run(driver, scripts) for driver in drivers)
        assert any(run.num_accepted == 2 for run in sequences[3].runs + sequences[4].runs)
    else:
        raws, sequences = (run(Driver(config)) for config in configs)

    for sampling, raw, sequence in zip(SAMPLINGS, raws, sequences, strict=True):
        assert sequence.token_ids == raw.token_ids and sequence.prompt_logprobs == raw.prompt_logprobs
        assert raw.output_logprobs[0].token_ids_logprobs == pytest.approx(
            raws[0].output_logprobs[0].token_ids_logprobs, abs=1e-4
        )
        for at, (token, entry) in enumerate(zip(sequence.token_ids, sequence.output_logprobs, strict=True)):
            expected = expected_logprobs(raw.output_logprobs[at].token_ids_logprobs, sampling, sequence.token_ids[:at])
            actual = torch.tensor(entry.token_ids_logprobs, dtype=torch.float64)
            torch.testing.assert_close(actual.clamp(min=-1e4), expected.clamp(min=-1e4), rtol=0, atol=1e-4)
            assert actual.isfinite().all() and entry.logprob == actual[token]
            assert entry.top_logprobs == actual.topk(2).values.tolist() == actual[entry.top_ids].tolist()
    assert sequences[4].token_ids.index(END) == 2 and sequences[4].token_ids.count(END) == 1


def test_the_known_values_of_the_tiny_model():
    driver = Driver(tiny_config(dtype="bfloat16"))
    for temperature, expected in ((1.0, -1.782), (0.5, -0.300)):
        (sequence,) = driver.generate(
            [PROMPT], 1, LogprobParams(token_ids=(645,)), sampling=Sampling(temperature=temperature)
        )
        assert sequence.output_logprobs[0].token_ids_logprobs == pytest.approx(
            [expected], abs=0.02
        )  # CPUs round differently


if __name__ == "__main__":
    run_tests(__file__)
