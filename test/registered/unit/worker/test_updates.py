"""One rank's weight updates from tensors, and the pickles that bring them."""

import dataclasses
import json
import math
import os
import pickle
import sys
import types
from functools import cache
from pathlib import Path

import pytest
import torch

from finback.messages.tensors import PayloadError, pack, unpack
from finback.models.family import load
from finback.models.quantized import MXFP4, fp8
from finback.parallel.groups import Group
from finback.worker.checkpoint import open_weights
from finback.worker.control import arrivals
from finback.worker.control.arrivals import ControlError, quantize
from finback.worker.control.updates import WeightUpdater
from finback.worker.trees import named
from finback_kernels.formats import Format, Records
from support.checkpoints import read_tensors, unquantized, write_changed
from support.families import FAMILIES, GQA
from support.gqa import random_model
from support.ranks import lone_rank
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=5)

CPU = torch.device("cpu")
released = cache(lambda name: read_tensors(FAMILIES[name]["model_path"]))


class Rank:
    """The last of a replica, in float32."""

    def __init__(self, **flags):
        self.config = config = tiny_config(**flags)
        with open_weights(config) as weights:
            self.model, self.slots = load(config, weights, CPU, lone_rank(config, config.tp_size - 1))
        self.updater = WeightUpdater(config, self.slots, CPU, Group())

    def update(self, tensors, selector="all"):
        self.updater.from_tensors(lambda: list(tensors.items()), selector)

    def values(self):
        """A table stays packed, and the same values may have other codes."""
        tensors = {path: each.clone() for path, each in named(torch.Tensor, self.model) if ".table." not in path}
        return tensors | {path: Format.Q8.decode(table) for path, table in named(Records, self.model)}

    def differences(self, values):
        return [path for path, tensor in self.values().items() if not tensor.equal(values[path])]


@pytest.mark.parametrize("form", [dict, unquantized], ids=["released", "bf16"])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("v4-mtp", {"ep_size": 2}),
        pytest.param("v41-dspark", {}, marks=pytest.mark.slow),
        pytest.param("v41-dspark", {"engram_config": {"placement": "cpu"}}, marks=pytest.mark.slow),
        pytest.param("v32-mtp", {}, marks=pytest.mark.slow),
    ],
)
def test_dummy_weights_become_the_checkpoints_in_buckets_of_any_order(name, flags, form):
    """Quantising by the released rule loses nothing of values that have been quantised before."""
    flags = FAMILIES[name] | flags | {"tp_size": 2}
    rank, tensors = Rank(**flags, load_format="dummy"), form(released(name))
    first, second = (dict(list(tensors.items())[start::2]) for start in (0, 1))
    rank.update(second)
    with pytest.raises(ControlError, match=r"lacks|incomplete"):
        rank.updater.finish()
    rank.update(first)
    rank.updater.finish()
    assert not rank.differences(Rank(**flags).values())


@pytest.mark.parametrize(("encoding", "largest", "step"), [(fp8(32), 448, 32), (MXFP4, 6, 2)])
def test_a_blocks_scale_is_the_least_power_of_two_that_holds_it(encoding, largest, step):
    weight = (torch.randn(40, 64) * torch.logspace(-2, 2, 64)).bfloat16()
    codes, exponents = quantize(weight, encoding, CPU)
    height = encoding.block[0]
    values = encoding.format.decode(Records(codes, exponents.repeat_interleave(height, 0)[:40]))
    for row, column in torch.ones(exponents.shape).nonzero().tolist():
        block = slice(row * height, (row + 1) * height), slice(column * 32, (column + 1) * 32)
        power = math.ceil(math.log2(weight[block].abs().max().item() / largest))
        assert exponents[row, column] == 127 + power
        assert (values[block] - weight[block]).abs().max() <= 2.0**power * step / 2


def test_bf16_gets_the_fp4_codes_of_float32():
    sizes = torch.logspace(-36, 36, 512)[:, None] * (torch.arange(512) > 0)[:, None]
    weight = (torch.randn(256, 512).T * sizes).bfloat16()
    assert all(map(torch.equal, quantize(weight, MXFP4, CPU), Format.Q4I.encode(weight.float())))


@pytest.fixture(scope="module")
def rank():
    return Rank(**FAMILIES["v4-mtp"], tp_size=2, ep_size=2)


NORM, CODES, SCALES = "norm.weight", "layers.0.attn.wq_b.weight", "layers.0.attn.wq_b.scale"


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (lambda good: {"model.norm.weight": good[NORM]}, "no tensor model.norm.weight"),
        (lambda good: {"": good[NORM]}, "no tensor ;"),
        (lambda good: {"layers.0.ffn.experts.99.w1.weight": good[NORM]}, "no tensor layers.0.ffn.experts.99"),
        (lambda good: {CODES: good[CODES].chunk(2)[0]}, "wq_b.weight has shape .* send whole tensors"),
        (lambda good: {CODES: good[CODES].view(torch.int8)}, "wq_b.weight has type torch.int8, not one of float8"),
        (lambda good: {CODES: good[CODES].float(), SCALES: good[SCALES]}, "wq_b.scale comes with a weight that is not"),
        (lambda good: {CODES: good[CODES].float() / 0}, "wq_b.weight holds a NaN or an infinity"),
    ],
)
def test_a_bad_tensor_is_refused_before_anything_changes(rank, bad, words):
    before, good = rank.values(), released("v4")
    with pytest.raises(ControlError, match=words):
        rank.update({"embed.weight": good["embed.weight"] * 2} | bad(good))
    rank.updater.finish()
    assert not rank.differences(before)


def test_what_a_failed_update_wrote_must_come_again(rank):
    good = released("v4")
    rank.update({NORM: good[NORM] * 2})
    with pytest.raises(ControlError):
        rank.update({"unknown": good[NORM]})
    rank.update({"embed.weight": good["embed.weight"]})
    with pytest.raises(ControlError, match=r"incomplete until an update brings norm\.weight$"):
        rank.updater.finish()
    rank.update({NORM: good[NORM]})
    rank.updater.finish()


def test_what_a_refused_call_brought_must_come_if_the_trainer_goes_on(rank):
    good = released("v4")
    with pytest.raises(ControlError):
        rank.update({NORM: good[NORM], "unknown": good[NORM]})
    rank.update({"embed.weight": good["embed.weight"]})
    with pytest.raises(ControlError, match=r"incomplete until an update brings norm\.weight$"):
        rank.updater.finish()
    rank.update({NORM: good[NORM]})
    rank.updater.finish()


def test_a_table_in_bf16_is_quantised_in_runs_of_this_ranks_rows(monkeypatch):
    rank, sizes, plain = Rank(**FAMILIES["v41"], tp_size=2), [], arrivals._fp8_blocks
    before, tensors = rank.values(), unquantized(released("v41"))
    name = next(name for name in tensors if name.endswith("engram.embed.weight"))
    rank.update({name: tensors[name] * 2})
    assert rank.differences(before)
    monkeypatch.setattr(arrivals, "_CHUNK_ELEMENTS", 100 * tensors[name].shape[1])
    monkeypatch.setattr(
        arrivals, "_fp8_blocks", lambda rows, encoding: sizes.append(len(rows)) or plain(rows, encoding)
    )
    monkeypatch.setattr(arrivals, "quantize", None)  # which would hold the whole result
    rank.update({name: tensors[name]})
    rank.updater.finish()
    assert not rank.differences(before)
    assert max(sizes) == 100 and sum(sizes) == len(tensors[name]) // 2


def tied_rank(folder):
    (folder / "config.json").write_text(json.dumps(GQA | {"tie_word_embeddings": True}))
    rank = Rank(model_path=str(folder), load_format="dummy", skip_tokenizer_init=True, tp_size=2)
    return rank, {part.name: torch.randn(part.shape) for part in rank.slots.parts()}


@pytest.mark.parametrize("head_comes", ["before", "with", "after"])
def test_a_head_that_a_tied_server_has_no_place_for_must_equal_the_embedding(tmp_path, head_comes):
    rank, tensors = tied_rank(tmp_path)

    def send(values):
        head = {"lm_head.weight": values}
        for bucket in {"before": [head, tensors], "with": [head | tensors], "after": [tensors, head]}[head_comes]:
            rank.update(bucket)
        rank.updater.finish()

    with pytest.raises(ControlError, match=r"lm_head\.weight differs from model\.embed_tokens\.weight"):
        send(tensors["model.embed_tokens.weight"] * 2)
    send(tensors["model.embed_tokens.weight"])


def test_a_tables_codes_and_scales_need_each_other():
    rank, good = Rank(**FAMILIES["v41"]), released("v41")
    codes = next(name for name in good if name.endswith("engram.embed.weight"))
    pair = codes, codes.replace("weight", "scale")
    for first, second in (pair, pair[::-1]):
        rank.update({first: good[first]})
        with pytest.raises(ControlError, match=f"lacks {second}, whose other parts have come"):
            rank.updater.finish()
        rank.update({second: good[second]})
        rank.updater.finish()


def test_a_selector_passes_over_the_other_models_tensors(rank):
    before, good = rank.values(), {name: released("v4")[name] for name in (NORM, "mtp.0.norm.weight")}
    rank.update({name: tensor * 2 for name, tensor in good.items()}, "draft")
    assert rank.differences(before) == ["drafter.layer.merge.norm"]
    rank.update(good)
    rank.updater.finish()


def test_a_checkpoint_of_another_model_is_refused(rank, tmp_path):
    before, folder = (
        rank.values(),
        write_changed(rank.config.model.folder, tmp_path / "a", lambda all: {NORM: all[NORM]}),
    )
    with pytest.raises(ControlError, match="is missing from"):
        rank.updater.from_disk(tmp_path / "a")
    path = tmp_path / "a" / "config.json"
    path.write_text(path.read_text().replace('"rope_theta": ', '"rope_theta": 1'))
    with pytest.raises(ControlError, match=f"{folder}/config.json differs from the server's in rope_theta"):
        rank.updater.from_disk(tmp_path / "a")
    with pytest.raises(ControlError, match="is not a folder"):
        rank.updater.from_disk(tmp_path / "b")
    rank.updater.finish()
    assert not rank.differences(before)


@pytest.mark.slow
@pytest.mark.parametrize("stores_head", [False, True])
def test_tied_weights_may_come_with_their_head_or_without(tmp_path, stores_head):
    random_model("Qwen3").save_pretrained(saved := tmp_path / "saved")
    tensors = read_tensors(saved)
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}
    first = write_changed(saved, tmp_path / "first", lambda changed: changed | (head if stores_head else {}))
    expected = Rank(model_path=str(saved), skip_tokenizer_init=True).values()
    with_head = write_changed(saved, tmp_path / "with_head", lambda changed: tensors | head)
    for sent in (tensors, tensors | head, saved, Path(with_head)):
        rank = Rank(model_path=first, skip_tokenizer_init=True)
        rank.update(sent) if isinstance(sent, dict) else rank.updater.from_disk(sent)
        rank.updater.finish()
        assert not rank.differences(expected)
    if stores_head:
        own = {"lm_head.weight": head["lm_head.weight"] * 2}
        rank.update(tensors | own)
        rank.updater.finish()
        expected = rank.values()
        for bucket in (own, tensors):
            rank.update(bucket)
        assert not rank.differences(expected)
    else:
        untied = write_changed(saved, tmp_path / "untied", lambda changed: changed | head)
        with pytest.raises(ControlError, match=r"lm_head\.weight differs from model\.embed_tokens\.weight"):
            rank.updater.from_disk(Path(untied))
        rank.updater.finish()
        assert not rank.differences(expected)


TENSORS = [
    ("view", torch.arange(12.0).view(3, 4).T[1:]),
    ("parameter", torch.nn.Parameter(torch.ones(2).bfloat16())),
    ("codes", torch.arange(4.0).to(torch.float8_e4m3fn)),
    ("scales", torch.tensor([1.0, 4.0]).to(torch.float8_e8m0fnu)),
]


def assert_same(tensors, expected):
    forms = [[(name, each.dtype, each.float().tolist()) for name, each in side] for side in (tensors, expected)]
    assert forms[0] == forms[1]


@pytest.mark.parametrize(("dump", "tensors"), [(pack, TENSORS), (pickle.dumps, TENSORS[:2])])
def test_tensors_survive_a_pickle(dump, tensors):
    """torch cannot read its own pickles of FP8 tensors in host memory."""
    assert_same(unpack(dump(tensors), 0, flattened=False), tensors)


def test_tensors_survive_a_flattened_bucket():
    assert_same(unpack(pack(TENSORS[::-1], flattened=True), 0, flattened=True), TENSORS[::-1])


def sglang_class(monkeypatch, module, name, *fields):
    made = dataclasses.make_dataclass(name, fields)
    made.__module__, parts = module, module.split(".")
    for depth in range(len(parts)):
        monkeypatch.setitem(sys.modules, ".".join(parts[: depth + 1]), types.SimpleNamespace(**{name: made}))
    return made


def test_sglangs_wrappers_are_read(monkeypatch):
    by_rank = sglang_class(monkeypatch, "sglang.srt.model_executor.model_runner", "LocalSerializedTensor", "values")
    copies = by_rank([pickle.dumps(tensor) for _, tensor in TENSORS])
    assert_same(unpack(pickle.dumps([("parameter", copies)]), 1, flattened=False), TENSORS[1:2])

    fields = ("name", "shape", "dtype", "start_idx", "end_idx", "numel")
    entry = sglang_class(monkeypatch, "sglang.srt.weight_sync.tensor_bucket", "FlattenedTensorMetadata", *fields)
    tensors, metadata, start = TENSORS[::-1], [], 0
    for name, each in tensors:
        metadata.append(entry(name, each.shape, each.dtype, start, start := start + each.nbytes, each.nbytes))
    bucket = torch.cat([each.detach().flatten().view(torch.uint8) for _, each in tensors])
    assert_same(unpack(pickle.dumps({"flattened_tensor": bucket, "metadata": metadata}), 0, flattened=True), tensors)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_runs_nothing(tmp_path):
    call = Calls(os.mkdir, str(tmp_path / "made"))
    nested = Calls(torch.storage._load_from_bytes, pickle.dumps(call, protocol=2))  # which torch would load unchecked
    for value, words in ((call, "names posix.mkdir, which is not allowed"), (nested, "not a pickle of")):
        with pytest.raises(PayloadError, match=words):
            unpack(pickle.dumps([("name", value)]), 0, flattened=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("payload", [b"", pack(TENSORS)[:-9], pickle.dumps([("name", 1)]), pickle.dumps({"a": 1})])
def test_a_malformed_payload_is_named(payload):
    with pytest.raises(PayloadError, match="not a pickle of a list of names with tensors"):
        unpack(payload, 0, flattened=False)


def test_what_is_not_text_gets_no_further_than_a_refusal_that_can_be_sent():
    with pytest.raises(PayloadError, match="surrogates not allowed"):
        unpack(pack([("\ud800", torch.zeros(1))]), 0, flattened=False)
    with pytest.raises(ControlError) as refusal:
        Rank(load_format="dummy").update({"\ud800": torch.zeros(1)})  # as a checkpoint's index could name it
    assert "\\ud800" in str(refusal.value)


if __name__ == "__main__":
    run_tests(__file__)
