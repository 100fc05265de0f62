"""The tiny models with their drafters, and the accept lengths that their goldens imply."""

import json
from itertools import pairwise

import numpy as np

from finback import Engine
from support.oracle import assert_exact, generate, output_logprobs
from support.v4 import DATA

DSPARK = {"speculative_algorithm": "DSPARK", "speculative_dspark_block_size": 5}
MTP = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
GREEDY = {"temperature": 0, "ignore_eos": True}
NUM_TOKENS = 12  # every golden has a draft anchored on each token before the last of these


def num_leading(drafts, ids):
    matches = [draft == token for draft, token in zip(drafts, ids, strict=False)]
    return [*matches, False].index(False)


class Drafted:
    """Cases go by their prompts' lengths."""

    def __init__(self, name, drafter, page_size):
        self.name, self.drafter, self.page_size = name, drafter, page_size
        self.folder = DATA / name / "model"
        self.golden = json.loads((DATA / name / "golden.json").read_text())
        self.cases = {len(case["input_ids"]): case for case in self.golden["cases"]}

    def start(self, drafting=True, **flags):
        model = {"model_path": str(self.folder), "skip_tokenizer_init": self is not V41}
        defaults = {"device": "cpu", "dtype": "float32", "page_size": self.page_size, "max_total_tokens": 2048}
        return Engine(**model | defaults | (self.drafter if drafting else {}) | flags)

    def greedy(self, length, replay=False):
        """The golden ids and their logprobs. A prompt within the window is exact under decoder replay too."""
        case = self.cases[length]
        golden = case["replay_sglang"] if replay and "replay_sglang" in case else case.get("exact", case)
        return golden["greedy_ids"], golden["greedy_logprobs"]

    def drafts(self, length, anchor):
        """As many as the goldens have: MTP's hold a whole chain for the first anchor alone."""
        case = self.cases[length]
        if "dspark" in case:
            return case["dspark"][anchor]["draft_ids"]
        if "dspark_draft_ids" in case:
            return case["dspark_draft_ids"][anchor]
        return [case["mtp_draft_ids"][anchor]] if anchor else case["mtp_chain_ids"][: MTP["speculative_num_steps"]]

    def assert_tokens(self, engine, lengths, replay=False, **fields):
        """Streams the cases as one batch, holds them to their goldens, and returns each one's events."""
        prompts, events = [self.cases[length]["input_ids"] for length in lengths], [[] for _ in lengths]
        params = {**GREEDY, "max_new_tokens": NUM_TOKENS}
        for event in engine.generate(None, params, prompts, return_logprob=True, stream=True, **fields):
            events[event["index"]].append(event)
        for length, (*_, reply) in zip(lengths, events, strict=True):
            ids, logprobs = self.greedy(length, replay)
            assert reply["output_ids"] == ids[:NUM_TOKENS], f"a prompt of {length}"
            assert_exact(output_logprobs(reply), logprobs[:NUM_TOKENS], f"a prompt of {length}")
        return events

    def assert_runs(self, engine, lengths, **fields):
        """Also holds every step to the golden drafts, since a broken drafter gives the right tokens too."""
        events = self.assert_tokens(engine, lengths, **fields)
        for length, own in zip(lengths, events, strict=True):
            ids = self.greedy(length)[0][:NUM_TOKENS]
            for before, after in pairwise(event["meta_info"] for event in own):
                anchor = before["completion_tokens"] - 1
                drafts = self.drafts(length, anchor)
                accepted = after["spec_num_correct_drafts"] - before.get("spec_num_correct_drafts", 0)
                assert after["spec_verify_ct"] == before.get("spec_verify_ct", 0) + 1
                assert min(accepted, len(drafts)) == num_leading(drafts, ids[anchor + 1 :]), (length, anchor)
        return [own[-1] for own in events]


V41, V4_DSPARK = Drafted("v41-tiny", DSPARK, 16), Drafted("v4-dspark-tiny", DSPARK, 128)
V4, V32 = Drafted("v4-tiny", MTP, 128), Drafted("v32-tiny", MTP, 16)


def random_ids(seed, length):
    """Within every tiny vocabulary."""
    return np.random.default_rng(seed).integers(2, 500, length).tolist()


def assert_same(replies, expected):
    """Replies with a drafter against those without."""
    for index, (reply, plain) in enumerate(zip(replies, expected, strict=True)):
        what = f"reply {index}, to a prompt of {reply['meta_info']['prompt_tokens']}"
        assert (reply["output_ids"], reply["text"]) == (plain["output_ids"], plain["text"]), what
        for key in ("finish_reason", "completion_tokens"):
            assert reply["meta_info"][key] == plain["meta_info"][key], what
        assert_exact(output_logprobs(reply), output_logprobs(plain), what)


def assert_lossless(engine, plain, prompts, params, **fields):
    """Runs one batch on both engines, and returns the replies of the one with the drafter."""
    replies, expected = (
        each.generate(None, params, prompts, return_logprob=True, **fields) for each in (engine, plain)
    )
    assert_same(replies, expected)
    return replies


def assert_verified_logprobs(engine, model, lengths, limit):
    """The median error of the output tokens, as far as each request stays on the golden path."""
    errors = []
    for length, reply in zip(lengths, generate(engine, [model.cases[n]["input_ids"] for n in lengths]), strict=True):
        ids, logprobs = model.greedy(length, replay=True)
        count = num_leading(reply["output_ids"], ids)
        errors += np.abs(np.subtract(output_logprobs(reply), logprobs))[1:count].tolist()
    print(report := f"verified tokens: median {np.median(errors):.4f} of {len(errors)}, limit {limit}")
    assert len(errors) >= 4 * len(lengths) and np.median(errors) <= limit, report
