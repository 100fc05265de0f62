"""The tiny V4.1 model's golden outputs, and the rules that replies are held to.

Rule A tests structure: in float32 every logprob is within `EXACT` of the golden one. Rule B tests the production path,
whose rounding flips top-k choices, by the median and the 90th percentile of its errors.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from support.server import TINY_V41

GOLDEN_FOLDER = Path(TINY_V41).parent
CASES = {case["name"]: case for case in json.loads((GOLDEN_FOLDER / "golden.json").read_text())["cases"]}
NUM_GOLDEN_TOKENS = 16
EXACT = 1e-4


def golden(name, replay):
    """A prompt within the window is exact under decoder replay too."""
    case = CASES[name]
    return case.get("replay_sglang", case["exact"]) if replay else case["exact"]


def golden_tensors():
    return load_file(GOLDEN_FOLDER / "golden.safetensors")


def generate(engine, prompts, max_new_tokens=NUM_GOLDEN_TOKENS, scored=(), **fields):
    """Runs prompts, or cases by name, as one greedy batch. Those at the indices `scored` also score their prompts."""
    return engine.generate(
        input_ids=[CASES[prompt]["input_ids"] if isinstance(prompt, str) else prompt for prompt in prompts],
        sampling_params={"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=[0 if index in scored else -1 for index in range(len(prompts))],
        **fields,
    )


def output_logprobs(reply):
    return [logprob for logprob, _, _ in reply["meta_info"]["output_token_logprobs"]]


def prompt_logprobs(reply):
    return [logprob for logprob, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]


def cached_tokens(reply):
    return reply["meta_info"]["cached_tokens"]


def assert_exact(actual, expected, what):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=EXACT, equal_nan=False, err_msg=what)


def assert_rule_a(engine, names, replay, scored=(), max_new_tokens=NUM_GOLDEN_TOKENS):
    """Runs the cases as one batch and returns the replies."""
    replies = generate(engine, names, max_new_tokens, scored)
    for index, (name, reply) in enumerate(zip(names, replies, strict=True)):
        expected = golden(name, replay and index not in scored)
        assert reply["output_ids"] == expected["greedy_ids"][:max_new_tokens], name
        assert_exact(output_logprobs(reply), expected["greedy_logprobs"][:max_new_tokens], f"{name}: output")
        if index in scored:
            assert_exact(prompt_logprobs(reply), expected["prompt_logprobs"], f"{name}: prompt")
    return replies


def assert_follows(reference, prompt, reply, replay=False, **resumed):
    """Rule A for any prompt, against the dense reference. Returns the reference's run."""
    ids, floor = [*prompt, *reply["output_ids"]], max(0, len(prompt) - reference.config.sliding_window)
    run = reference.run(ids[:-1], floor if replay else 0, **resumed)
    chosen = run.logprobs[range(len(ids) - 1), ids[1:]]
    what = f"a prompt of {len(prompt)} with {cached_tokens(reply)} cached"
    assert_exact(output_logprobs(reply), chosen[len(prompt) - 1 :], f"{what}: output")
    assert_exact(output_logprobs(reply), run.logprobs[len(prompt) - 1 :].amax(1), f"{what}: greedy choice")
    if scores := prompt_logprobs(reply):
        assert_exact(scores, chosen[: len(prompt) - 1], f"{what}: prompt")
    return run


def num_golden_steps(name, reply, replay):
    """How many steps saw only golden tokens. Leaving the golden path is allowed where the choice is close."""
    expected = golden(name, replay)
    for step, (token, wanted) in enumerate(zip(reply["output_ids"], expected["greedy_ids"], strict=True)):
        if token != wanted:
            margin = expected["greedy_margins"][step]
            assert margin < 0.5, f"{name} left the golden path at step {step}, whose margin is {margin}"
            return step + 1
    return NUM_GOLDEN_TOKENS


def assert_rule_b(engine):
    """Holds prompt logprobs, and the decode steps that stay on the golden path, to rule B's bounds."""
    tensors = golden_tensors()
    vocabulary = list(range(len(tensors["engram.token_map"])))
    prompt_errors, step_errors = {}, []
    replies = generate(engine, CASES, scored=range(len(CASES)), token_ids_logprob=vocabulary)
    for name, reply in zip(CASES, replies, strict=True):
        prompt_errors[name] = np.abs(np.subtract(prompt_logprobs(reply), CASES[name]["exact"]["prompt_logprobs"]))
        num_steps = num_golden_steps(name, reply, replay=False)
        if (expected := tensors.get(f"{name}.exact.step_logprobs")) is not None:
            steps = [[logprob for logprob, _, _ in row] for row in reply["meta_info"]["output_token_ids_logprobs"]]
            step_errors += np.median(np.abs(steps - expected), axis=1)[:num_steps].tolist()
    median, p90 = np.percentile(np.concatenate(list(prompt_errors.values())), [50, 90])
    by_case = {name: round(float(np.median(errors)), 3) for name, errors in prompt_errors.items() if len(errors)}
    report = f"median {median:.4f}, p90 {p90:.4f}, decode {np.median(step_errors):.4f} of {len(step_errors)}; {by_case}"
    print(report)
    assert median <= 0.04 and p90 <= 0.13 and np.median(step_errors) <= 0.05, report


def scheduler_state(engine):
    return engine.get_server_info()["internal_states"][0]


def rank_states(engine):
    return [rank for group in engine.get_server_info()["internal_states"] for rank in group["ranks"]]


def assert_clean(engine):
    state = scheduler_state(engine)
    assert state["num_running_reqs"] == state["num_waiting_reqs"] == 0
    assert all(pool["free"] + pool["evictable"] == pool["size"] for pool in state["pools"].values()), state["pools"]
