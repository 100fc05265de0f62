"""The four drafters against the goldens, on hand-made steps."""

import dataclasses
import json

import msgspec
import numpy as np
import pytest
import torch

from finback.bench.presets import PRESETS
from finback.errors import StartupError
from finback.models.family import load
from finback.parallel.groups import ALONE, Share
from finback.worker.dummy import DummyWeights
from finback.worker.worker import load_model
from support.drafting import DATA, Sequences, compare_with_one_rank, speculating
from support.forks import fork_ranks
from support.oracle import CASES, assert_exact, golden_tensors
from support.programs import report_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import DEVICES
from support.v32 import assert_within

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=60)


def read_golden(name):
    return json.loads((DATA / name / "golden.json").read_text())


def golden_sequences(config, cases):
    return Sequences(config, [case["input_ids"] + case.get("exact", case)["greedy_ids"] for case in cases])


def drafts_backwards(sequences, cases, count):
    """Yields j, and the drafts that are anchored on each case's `greedy_ids[j]`."""
    for index in reversed(range(count)):
        yield index, *sequences.draft([len(case["input_ids"]) + index for case in cases])


def best_logprobs(logits):
    return logits.log_softmax(-1).amax(-1)


def test_v41_dspark_is_exact():
    cases, tensors = [case for case in CASES.values() if case.get("dspark")], golden_tensors()
    sequences = golden_sequences(speculating("v41-tiny", "dspark", 5), cases)
    for index, ids, confidences, logits in drafts_backwards(sequences, cases, 11):
        goldens = [case["dspark"][index] for case in cases]
        assert ids.tolist() == [golden["draft_ids"] for golden in goldens], index
        assert_exact(confidences, [golden["confidence_logits"] for golden in goldens], f"confidences of draft {index}")
        margins = -logits.topk(2).values.diff()[..., 0]
        assert_exact(margins, [golden["draft_margins"] for golden in goldens], f"margins of draft {index}")
        for case, own in zip(cases, logits, strict=True):
            if index < 2 and (key := f"{case['name']}.dspark_logits") in tensors:
                assert_exact(own, tensors[key][index], key)


@pytest.mark.parametrize("device", DEVICES)
def test_v41_dspark_keeps_rule_b(device):
    cases, tensors = [CASES[name] for name in ("len7", "len17", "len97", "len388")], golden_tensors()
    sequences = golden_sequences(speculating("v41-tiny", "dspark", 5, device, dtype="bfloat16"), cases)
    errors = [
        np.abs(own[0].numpy() - tensors[f"{case['name']}.dspark_logits"][index, 0])
        for index, _, _, logits in drafts_backwards(sequences, cases, 2)
        for case, own in zip(cases, logits, strict=True)
    ]
    print(report := f"median {np.median(errors):.4f}; by draft {np.median(errors, 1).round(3)}")
    assert np.median(errors) <= 0.05, report


def test_v4_dspark_is_exact():
    cases = read_golden("v4-dspark-tiny")["cases"]
    sequences = golden_sequences(speculating("v4-dspark-tiny", "dspark", 5), cases)
    for index, ids, confidences, logits in drafts_backwards(sequences, cases, len(cases[0]["dspark_draft_ids"])):
        assert ids.tolist() == [case["dspark_draft_ids"][index] for case in cases], index
        assert_exact(best_logprobs(logits), [case["dspark_draft_logprobs"][index] for case in cases], f"draft {index}")
        assert_exact(confidences, [case["dspark_confidence_logits"][index] for case in cases], f"confidences {index}")


@pytest.mark.parametrize("device", DEVICES)
def test_v4_dspark_in_bfloat16_keeps_the_limits_of_v4_mtp(device):
    """Its own goldens have no lossy rule. Only a block's first draft is sure to follow the golden tokens."""
    cases, errors = read_golden("v4-dspark-tiny")["cases"], []
    sequences = golden_sequences(speculating("v4-dspark-tiny", "dspark", 5, device, dtype="bfloat16"), cases)
    for index, _, confidences, logits in drafts_backwards(sequences, cases, 8):
        assert confidences.isfinite().all()
        for case, logprobs in zip(cases, logits[:, 0].log_softmax(-1), strict=True):
            errors.append(logprobs[case["dspark_draft_ids"][index][0]] - case["dspark_draft_logprobs"][index][0])
    print(assert_within(errors, read_golden("v4-tiny")["pass_rule"]["quantized_activations"]["mtp"], "first drafts"))


def mtp_prompt_errors(sequences, cases):
    """Runs the whole draft layer over every row."""
    drafter, starts = sequences.model.drafter, sequences.whole.segment_starts.tolist()
    embedded = drafter.embedding.embed(sequences.next_ids)
    hidden, _ = drafter.layer(sequences.features, embedded, sequences.whole, sequences.cache)
    logprobs, errors = drafter.head.logits(hidden).log_softmax(-1).cpu(), []
    for case, ids, start in zip(cases, sequences.sequences, starts, strict=False):
        count = len(case["mtp_prompt_logprobs"])
        errors += (logprobs[start:][range(count), ids[2 : count + 2]].numpy() - case["mtp_prompt_logprobs"]).tolist()
    return errors


def mtp_draft_errors(sequences, cases):
    """Of the rows that start from the target's features, with only what `absorb` stored below them."""
    errors = []
    for index, _, confidences, logits in drafts_backwards(sequences, cases, 16):
        assert confidences is None
        for case, logprobs in zip(cases, logits[:, 0].log_softmax(-1), strict=True):
            errors.append(float(logprobs[case["mtp_draft_ids"][index]]) - case["mtp_draft_logprobs"][index])
    return errors


@pytest.mark.parametrize("name", ["v4-tiny", "v32-tiny"])
def test_mtp_is_exact(name):
    cases = read_golden(name)["cases"]
    sequences = golden_sequences(speculating(name, "mtp", 1), cases)
    assert_exact(mtp_draft_errors(sequences, cases), 0, "draft rows")
    assert_exact(mtp_prompt_errors(sequences, cases), 0, "prompt rows")


@pytest.mark.parametrize("name", ["v4-tiny", "v32-tiny"])
def test_an_mtp_chain_is_exact_though_the_last_row_absorbed_a_wrong_guess(name):
    cases = read_golden(name)["cases"][:-1]
    sequences = golden_sequences(speculating(name, "mtp", 4), cases)
    lengths, guesses = [len(case["input_ids"]) for case in cases], sequences.next_ids.clone()
    guesses[sequences.whole.segment_starts[:-1] + torch.tensor(lengths) - 1] = 3
    sequences.model.drafter.absorb(sequences.whole, sequences.cache, sequences.features, guesses)
    ids, _, logits = sequences.draft(lengths)
    assert ids.tolist() == [case["mtp_chain_ids"] for case in cases]
    assert_exact(best_logprobs(logits), [case["mtp_chain_logprobs"] for case in cases], "chains")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["v4-tiny", "v32-tiny"])
def test_mtp_keeps_its_lossy_rule(name, device):
    golden = read_golden(name)
    sequences = golden_sequences(speculating(name, "mtp", 1, device, dtype="bfloat16"), golden["cases"])
    limits = golden["pass_rule"]["quantized_activations"]["mtp"]
    drafts = mtp_draft_errors(sequences, golden["cases"])
    print(assert_within(drafts + mtp_prompt_errors(sequences, golden["cases"]), limits, "all rows"))
    print(assert_within(drafts, limits, "draft rows"))


def test_a_block_that_the_context_limit_cuts_sees_only_its_rows_below_the_limit():
    ids = CASES["len46"]["input_ids"]
    cut = Sequences(speculating("v41-tiny", "dspark", 5), [ids[:41]], limit=42).draft([40])
    short = Sequences(speculating("v41-tiny", "dspark", 2), [ids[:41]]).draft([40])
    for actual, expected in zip(cut, short, strict=True):
        assert_exact(actual[:, :2], expected, "the drafts below the limit")


def test_target_layers_may_lie_in_the_body_and_are_read_after_engram():
    config = speculating("v41-tiny", "dspark", 5, json_model_override_args={"dspark_target_layer_ids": [7, 1, 5]})
    tensors, features = golden_tensors(), Sequences(config, [CASES["len97"]["input_ids"] + [0]]).features
    inputs = [tensors[f"debug.{name}"] for name in ("layer1.engram_out", "layer4.stream", "layer6.stream")]
    assert_exact(features, np.concatenate([streams.mean(1) for streams in inputs], 1), "features")


DRAFTERS = [
    ("v41-tiny", "dspark", "mtp."),
    ("v4-dspark-tiny", "dspark", "mtp."),
    ("v4-tiny", "mtp", "mtp."),
    ("v32-tiny", "mtp", "model.layers.3."),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"tp_size": 2},
        {"tp_size": 2, "attn_dp_size": 2, "moe_a2a_backend": "megamoe"},
        {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2},
    ],
    ids=str,
)
def test_ranks_draft_what_one_rank_does(layout, tmp_path):
    pairs = [(speculating(name, kind, 3, **layout), speculating(name, kind, 3)) for name, kind, *_ in DRAFTERS]
    fork_ranks(compare_with_one_rank, layout["tp_size"], pairs, str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "algorithm", "fewer_layers"),
    [
        ("v41-slice", "DSPARK", {"num_hidden_layers": 23, "dspark_target_layer_ids": [20, 21, 22]}),
        ("v4-0731-slice", "DSPARK", {"num_hidden_layers": 4, "dspark_target_layer_ids": [1, 2, 3]}),
        ("v4-slice", "EAGLE", {"num_hidden_layers": 4}),
        ("v32-slice", "EAGLE", {"num_hidden_layers": 4}),
    ],
)
def test_the_gpu_path_is_warmed_up_and_within_its_reserve_at_the_real_widths(preset, algorithm, fewer_layers, tmp_path):
    pytest.importorskip("triton")
    settings = PRESETS[preset].settings | fewer_layers
    if ratios := settings.get("compress_ratios"):
        settings["compress_ratios"] = ratios[: settings["num_hidden_layers"]] + [0] * 3
    (tmp_path / "config.json").write_text(json.dumps(settings))
    flags = {"model_path": str(tmp_path), "json_model_override_args": {}, "page_size": 128}
    report = report_of("dry_run", json.dumps(flags | {"speculative_algorithm": algorithm}))
    print(report)
    assert report["missed"] == [] and max(report["chunk_peak_bytes"]) <= report["reserved_bytes"], report


def test_an_ep_size_that_divides_only_the_targets_experts_is_refused():
    ranks = dataclasses.replace(ALONE, experts=Share(0, 8))
    with pytest.raises(StartupError, match=r"4 experts of mtp\.0\.ffn cannot be split 8 ways"):
        load_model(speculating("v41-tiny", "dspark", 5), ranks)


class Stripped(DummyWeights):
    """A checkpoint without the tensors below a prefix."""

    def __init__(self, prefix):
        super().__init__(0)
        self.prefix = prefix

    def __contains__(self, name):
        return not name.startswith(self.prefix)

    def read(self, name, *args, **options):
        assert name in self
        return super().read(name, *args, **options)


@pytest.mark.parametrize(("name", "kind", "prefix"), DRAFTERS)
def test_a_checkpoint_without_its_drafter_serves_only_without_speculation(name, kind, prefix):
    config, cpu = speculating(name, kind, 3), torch.device("cpu")
    assert load(msgspec.structs.replace(config, speculation=None), Stripped(prefix), cpu)[0].drafter is None
    with pytest.raises(
        StartupError, match=rf"drafter \(tensor {prefix}.* missing\); leave out --speculative-algorithm$"
    ):
        load(config, Stripped(prefix), cpu)


@pytest.mark.parametrize(("name", "kind"), [entry[:2] for entry in DRAFTERS])
def test_the_wrong_kind_of_drafter_is_refused_with_the_right_one(name, kind):
    wrong, message = {"mtp": ("dspark", "no DSpark drafter.* EAGLE$"), "dspark": ("mtp", "no MTP drafter.* DSPARK$")}[
        kind
    ]
    with pytest.raises(StartupError, match=message):
        load_model(speculating(name, wrong, 3))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("v41-tiny", "dspark_noise_token_id", 1024),
        ("v41-tiny", "dspark_target_layer_ids", [7, 8, 9]),
        ("v41-tiny", "dspark_target_layer_ids", [7, 7, 8]),
        ("v41-tiny", "dspark_target_layer_ids", []),
        ("v41-tiny", "dspark_num_experts_per_tok", 5),
        ("v41-tiny", "num_nextn_predict_layers", 0),
        ("v4-dspark-tiny", "compress_ratios", [0, 4, 128]),
        ("v4-dspark-tiny", "compress_ratios", [0, 4, 128, 0, 4]),
    ],
)
def test_a_drafter_setting_that_cannot_be_served_is_refused_by_key(name, key, value):
    with pytest.raises(StartupError, match=key):
        load_model(speculating(name, "dspark", 5, json_model_override_args={key: value}))


if __name__ == "__main__":
    run_tests(__file__)
