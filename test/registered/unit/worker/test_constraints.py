"""Steps that sample under a grammar."""

import json
import re

import pytest

from finback.messages.plans import FORBIDDEN_ID
from finback.messages.requests import LogprobParams, Sampling
from finback.tokenizer.conversation import Chat, Turn, parser_config_of
from finback.tokenizer.grammars import read_constraint
from finback.tokenizer.reply_grammar import constrain_reply
from support.chats import CODEC, EOS, ids_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import BUCKETS, Driver, tiny_config
from support.scripted import ScriptedDriver, with_drafter

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=40)

G = 3
PROMPT = [5, 6, 7]
(STOP,), (THINK_END,), (BRACE,), (LETTER,) = map(ids_of, (EOS, "</think>", "{", "x"))
SCHEMA = {"type": "object", "additionalProperties": False}
DIGITS = "[0-9]{3}-[a-c]{40}"


def constrained(given, *, thinking=False, **settings):
    chat = Chat(turns=[Turn("user", "")], thinking=thinking)
    constraint = constrain_reply(read_constraint(given), chat, parser_config_of(chat), tiny_config(), CODEC)
    return Sampling(grammar=constraint.encode(), stop_token_ids=(STOP,), **settings)


def until_stop(sequence):
    return sequence.token_ids[: sequence.token_ids.index(STOP)]


@pytest.fixture(scope="module")
def plain():
    return Driver(tiny_config(cuda_graph_bs_decode=[4], max_running_requests=8))


def test_the_end_of_thinking_is_met_at_every_draft_position(plain):
    closing = ((THINK_END, 5.5), (BRACE, 3.0), (*ids_of("}"), 8.0))
    samplings = [constrained({"json_schema": SCHEMA}, thinking=True, seed=n, logit_bias=closing) for n in range(8)]
    candidates = [plain.start(PROMPT, sampling=sampling) for sampling in samplings]
    plain.prefill(candidates)
    plain.decode(candidates, 11)
    plain.finish(*candidates)
    baseline = next(each for each in candidates if STOP in each.token_ids and each.token_ids.index(THINK_END) > G)
    output, sampling = [*until_stop(baseline), STOP], baseline.running.request.sampling
    end = output.index(THINK_END)
    assert json.loads(CODEC.decode(output[end + 1 : -1])) == {} and output[end + 1] == BRACE

    driver = ScriptedDriver(with_drafter(tiny_config(max_running_requests=8), G))
    cases = [(depth, follower) for depth in range(G + 1) for follower in (BRACE, LETTER)]
    sequences = []
    for depth, follower in cases:
        script = [*output[: end + 1], follower, *output[end + 2 :]]
        num_right = [0 if at < end - 1 - depth else G for at in range(len(script))]
        sequences.append(driver.start_scripted(PROMPT, script, num_right, sampling=sampling))
    driver.prefill(sequences)
    driver.decode(sequences, len(output))
    for sequence, (depth, follower) in zip(sequences, cases, strict=True):
        assert until_stop(sequence) == output[:-1]
        run = next(run for run in sequence.runs if run.anchor == end - 1 - depth)
        assert run.num_accepted >= min(G, depth + 1 + (follower == BRACE))


def test_a_grammar_changes_no_neighbour(plain):
    free = Sampling(seed=1, frequency_penalty=2.0)
    (alone,) = plain.generate([PROMPT], 5, LogprobParams(num_top=2), sampling=free)
    extreme = {"temperature": 1e-6, "top_p": 0.5, "repetition_penalty": 2.0, "logit_bias": ((LETTER, 1e20),)}
    failing = constrained({"ebnf": 'root ::= "a" root'})
    samplings = [free, constrained({"regex": DIGITS}, **extreme), failing]
    neighbour, held, _ = sequences = [
        plain.start(PROMPT, LogprobParams(num_top=2), sampling=each) for each in samplings
    ]
    plain.prefill(sequences)
    plain.decode(sequences, 4)
    plain.finish(*sequences)
    assert neighbour.token_ids == alone.token_ids
    assert re.fullmatch("[0-9]{3}-[a-c]+", CODEC.decode(held.token_ids))
    assert neighbour.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def test_a_grammar_starts_after_a_thought_that_its_budget_ends(plain):
    grammar = read_constraint({"regex": DIGITS}).after_thought(THINK_END).encode()
    budget = {"thought_end_id": THINK_END, "max_thinking_tokens": 3, "logit_bias": ((LETTER, 99.0),)}
    (sequence,) = plain.generate([PROMPT], 8, sampling=Sampling(grammar=grammar, stop_token_ids=(STOP,), **budget))
    assert re.fullmatch("xxx</think>[0-9]{3}-[a-c]*", CODEC.decode(sequence.token_ids))


def test_a_matcher_that_fails_gives_no_token(plain):
    sequence = plain.start(PROMPT, sampling=constrained({"regex": DIGITS}))
    sequence.running.request.tokens.append(LETTER)  # as if generated before a retraction
    plain.prefill([sequence])
    plain.finish(sequence)
    assert sequence.token_ids == [FORBIDDEN_ID]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_graphs_and_dspark_keep_to_the_grammar(device):
    driver = Driver(tiny_config(device, speculative_algorithm="DSPARK", **BUCKETS))
    width, pattern = driver.config.verify_width, "[0-9]{3}-[a-c]{4}"
    likely = tuple((*ids_of(character), 30.0) for character in "7-b")  # so that drafts are accepted
    samplings = [constrained({"regex": pattern}, seed=n, logit_bias=likely[: 3 * n]) for n in range(2)]
    *held, free, late = [driver.start(PROMPT, sampling=each) for each in (*samplings, Sampling(), samplings[0])]
    driver.prefill([*held, free])
    driver.launch(*((each, width) for each in (*held, free)), (late, len(PROMPT)), num_cut_drafts=2)
    driver.launch(*((each, width) for each in (*held, free, late)), num_cut_drafts=width)
    driver.decode([*held, free, late], 8)
    texts = [CODEC.decode(each.token_ids) for each in (*held, late)]
    assert all(re.match(pattern + EOS, text) for text in texts), texts
    assert min(free.token_ids) >= 0 and any(run.num_accepted for run in held[1].runs)
    state = driver.worker.state()
    assert state["step_counts"]["decode_graph"] == 9 and state["compilations_since_ready"] == 0, state


if __name__ == "__main__":
    run_tests(__file__)
