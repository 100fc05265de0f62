"""V4 and V4.1 with FP8 or NVFP4 experts and MXFP4 Engram tables keep their checkpoints' values in every layout."""

import re
from functools import cache
from pathlib import Path

import pytest
import torch

from finback.errors import StartupError
from finback.messages.requests import LogprobParams
from finback.models.family import allocate, load
from finback.models.weights import Catalog
from finback.parallel.groups import ALONE
from finback.planning.outline import outline_rank
from finback.worker.checkpoint import open_checkpoint
from finback.worker.control.arrivals import ControlError
from finback.worker.control.updates import WeightUpdater
from finback.worker.device import storage_bytes
from finback.worker.dummy import DummyWeights
from finback.worker.self_test.weights import SampleWeights, survey_types
from finback.worker.trees import named
from finback_kernels import matrices
from finback_kernels.formats import Format, Layout, Matrix
from finback_kernels.gpu.cards import HOPPER
from finback_kernels.matrices import fold_scales
from support.checkpoints import read_tensors, unquantized
from support.families import FAMILIES
from support.formats import (
    E4M3,
    cast,
    cast_with_drafter,
    convert,
    fp8_experts,
    mxfp4_tables,
    nvfp4_values,
    repack,
    requantize,
    requantize_closely,
)
from support.oracle import CASES
from support.ranks import lone_rank
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import Driver, tiny_config

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=30)

CPU, META = torch.device("cpu"), torch.device("meta")
SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
EXPERT = "layers.1.ffn.experts.5"
SPLITS = {
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "ep2": {"tp_size": 2, "ep_size": 2},
    "tp4-ep2": {"tp_size": 4, "ep_size": 2},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder_of = cache(lambda source, edits: convert(source, tmp_path_factory.mktemp("converted"), *edits))

    def config_of(name, *edits, device="cpu", **flags):
        source = FAMILIES[name]["model_path"]
        return tiny_config(
            device, **FAMILIES[name] | {"model_path": folder_of(source, edits) if edits else source} | flags
        )

    return config_of


@pytest.fixture
def in_tiles(monkeypatch):
    monkeypatch.setattr(matrices, "choose_layout", lambda dtype, device: Layout.TILES)


def loaded(config):
    """The last rank, whose first expert is not the layer's."""
    with open_checkpoint(Path(config.model.folder)) as weights:
        return load(config, weights, CPU, lone_rank(config, config.tp_size - 1))


def routed(model):
    found = {path: each for path, each in named(Matrix, model) if ".exchange." in path}
    assert found
    return found


def assert_same_tensors(model, other):
    ours, theirs = (dict(named(torch.Tensor, each)) for each in (model, other))
    assert ours.keys() == theirs.keys() and not [path for path in ours if not ours[path].equal(theirs[path])]


def generated(config):
    (sequence,) = Driver(config).generate([list(range(7, 27))], 4, LogprobParams())
    return sequence.token_ids, sequence.logprobs, sequence.runs


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("v4-mtp", cast),
        ("v4-mtp", repack),
        pytest.param("v4-mtp", cast_with_drafter, marks=SLOW),
        *(
            pytest.param(name, edit, marks=SLOW)
            for name in ("v4-dspark", "v41-dspark")
            for edit in (cast, cast_with_drafter, fp8_experts, repack)
        ),
    ],
)
def test_the_same_values_give_the_source_s_tokens_logprobs_and_drafts(converted, name, edit):
    assert generated(converted(name, edit)) == generated(converted(name))


@pytest.mark.parametrize(
    ("name", "edit", "split"),
    [
        ("v4-mtp", cast, "tp4"),
        ("v4-dspark", cast_with_drafter, "ep2"),
        *(pytest.param("v41-dspark", cast_with_drafter, split, marks=SLOW) for split in SPLITS),
    ],
)
def test_cast_experts_fold_to_the_source_s_tiles(converted, in_tiles, name, edit, split):
    flags = SPLITS[split] | {"dtype": "bfloat16"}
    assert_same_tensors(loaded(converted(name, edit, **flags))[0], loaded(converted(name, **flags))[0])


@pytest.mark.parametrize(
    ("scales", "global_scale", "expected"),
    [
        ([2**-9, 2**-9, 256, 256], 2**-3, [127 - 12, 127 + 5]),
        ([1, 1, 2, 4], 1, None),
        ([1, 1, 3, 3], 1, None),
        ([1, 1, 2, 2], 1 + 2**-23, None),
        ([1, 1, 0, 0], 1, None),
        ([1, 1, -2, -2], 1, None),
        ([1, 1, 2, 2], float("inf"), None),
    ],
)
def test_scales_fold_exactly_or_not_at_all(scales, global_scale, expected):
    folded = fold_scales(torch.tensor(scales).float().to(E4M3).view(torch.uint8), torch.tensor(global_scale))
    assert (None if folded is None else folded.tolist()) == expected


@pytest.mark.parametrize("split", SPLITS)
def test_experts_that_do_not_fold_keep_their_values_in_four_bits(converted, in_tiles, split):
    config = converted("v4", requantize, dtype="bfloat16", **SPLITS[split])
    tensors, ranks = read_tensors(config.model.folder), lone_rank(config, config.tp_size - 1)
    gate_up, down = (each for path, each in routed(loaded(config)[0]).items() if path.startswith("layers.1."))
    assert (down.layout, down.format, down.data.nbytes) == (Layout.BLOCKS, Format.Q4C, 8 * down.scales.nbytes)
    for index in range(count := len(down.data)):
        stem = f"layers.1.ffn.experts.{ranks.experts.number * count + index}"
        w1, w3, w2 = (nvfp4_values(tensors, f"{stem}.{name}") for name in ("w1", "w3", "w2"))
        own = ranks.expert_width.span(len(w1))
        assert torch.equal(gate_up.dequantize(index), torch.cat([w1[own], w3[own]]))
        assert torch.equal(down.dequantize(index), w2[:, own])


def spoil_one_block(tensors, formats):
    tensors[f"{EXPERT}.w2.weight_scale"].view(torch.uint8)[-1, -1] += 1


def test_one_block_keeps_its_matrix_alone_from_folding(converted, in_tiles):
    model, _ = loaded(converted("v4", cast, spoil_one_block, dtype="bfloat16"))
    (path,) = (path for path, each in named(Matrix, model) if each.layout is not Layout.TILES)
    assert path.startswith("layers.1.") and path.endswith(".down")


@pytest.mark.parametrize("edit", [fp8_experts, repack])
@pytest.mark.parametrize("name", ["v4-mtp", pytest.param("v41-dspark", marks=SLOW)])
def test_fp8_experts_are_in_tiles(converted, in_tiles, name, edit):
    """Folding rounds an FP8 value by at most 2^-10 of its block's range."""
    flags = {"dtype": "bfloat16", "tp_size": 2}
    model, source = loaded(converted(name, edit, **flags))[0], dict(named(Matrix, loaded(converted(name, **flags))[0]))
    for path, matrix in named(Matrix, model):
        values, expected = matrix.dequantize(-1), source[path].dequantize(-1)
        assert (matrix.layout, matrix.format) == (Layout.TILES, Format.Q8)
        assert ((values - expected).abs() <= expected.abs().amax(1, keepdim=True) * 2**-14).all(), path


def test_a_wo_a_that_fp8_would_round_is_refused(converted):
    def unround(tensors, formats):
        tensors["layers.1.attn.wo_a.weight"][0, 0] = 1 + 2**-7

    with pytest.raises(StartupError, match=r"layers\.1\.attn\.wo_a\.weight has no scales, and values that FP8 would"):
        loaded(converted("v4", repack, unround))


@pytest.mark.parametrize("placement", ["gpu", "cpu"])
def test_mxfp4_tables_stay_packed(converted, placement):
    config = converted("v41", mxfp4_tables, engram_config={"placement": placement})
    tables = {slot.weights[0][0].name: slot.target for slot in loaded(config)[1].declared if slot.is_table}
    stored = read_tensors(config.model.folder)
    assert len(tables) == 4 and all(table.equal(stored[name].view(torch.uint8)) for name, table in tables.items())
    assert outline_rank(config, HOPPER).engram_bytes == sum(table.nbytes for table in tables.values())


def test_a_plan_takes_the_format_from_the_config(converted):
    fp4, fp8 = (converted("v4", *edits, dtype="bfloat16") for edits in ((cast,), (fp8_experts,)))
    for config, format in ((fp4, Format.Q4I), (fp8, Format.Q8)):
        assert {each.format for each in routed(allocate(config, Catalog(), META)[0]).values()} == {format}


def test_a_plan_allows_for_nvfp4_that_does_not_fold(converted, in_tiles):
    def drafter_as_it_was(tensors, formats):
        formats["ignore"] = ["mtp.*"]

    config, source = (
        converted("v4-mtp", cast, drafter_as_it_was, dtype="bfloat16"),
        converted("v4-mtp", dtype="bfloat16"),
    )
    dummy = routed(load(config, DummyWeights(0), CPU)[0])
    assert {(path.startswith("drafter"), each.format) for path, each in dummy.items()} == {
        (False, Format.Q4C),
        (True, Format.Q4I),
    }
    unfolded = converted("v4", requantize, dtype="bfloat16")
    assert outline_rank(unfolded, HOPPER).weight_bytes == storage_bytes(loaded(unfolded)[0], "cpu")
    before_launch = outline_rank(config, HOPPER, read_tensors(config.model.folder)).weight_bytes
    assert outline_rank(config, HOPPER).weight_bytes > before_launch == outline_rank(source, HOPPER).weight_bytes


@pytest.mark.parametrize(("edit", "format"), [(cast, Format.Q4I), (requantize, Format.Q4C), (repack, Format.Q8)])
def test_the_self_test_s_sample_has_the_launch_s_format(converted, in_tiles, edit, format):
    config = converted("v4", edit, dtype="bfloat16")
    model, _ = load(config, SampleWeights({}, survey_types(config.model.folder)), CPU)
    assert {each.format for each in routed(model).values()} == {format}
    assert all(0.005 < each.dequantize(0).std() < 1 for each in routed(model).values())


def test_the_quantization_flag_must_name_the_checkpoint_s_format(converted):
    converted("v4", cast, quantization="modelopt_fp4")
    with pytest.raises(StartupError, match="--quantization modelopt_fp4 for weights not stored so"):
        converted("v4", quantization="modelopt_fp4")


def updatable(config):
    model, slots = loaded(config)
    return model, WeightUpdater(config, slots, CPU, ALONE.node)


def double_an_expert(tensors, formats):
    tensors[f"{EXPERT}.w3.weight_scale_2"] *= 2


@pytest.mark.parametrize("edit", [cast, requantize])
def test_an_update_gives_the_weights_of_a_new_start(converted, in_tiles, edit):
    flags = {"dtype": "bfloat16", "tp_size": 2}
    model, updater = updatable(converted("v4", edit, **flags))
    second = converted("v4", edit, double_an_expert, **flags)
    for name, tensor in read_tensors(second.model.folder).items():
        if name.startswith(EXPERT):
            updater.from_tensors(lambda name=name, tensor=tensor: [(name, tensor)], "all")
    updater.finish()
    assert_same_tensors(model, loaded(second)[0])


@pytest.mark.parametrize(
    ("name", "edit", "stem"), [("v4", repack, f"{EXPERT}.w2"), ("v41", mxfp4_tables, "layers.1.engram.embed")]
)
def test_bfloat16_is_quantised_to_the_checkpoint_s_format(converted, name, edit, stem):
    config = converted(name, edit)
    model, slots = loaded(config)
    stored = read_tensors(config.model.folder)
    codes = stored[f"{stem}.weight"].view(torch.int8) if edit is mxfp4_tables else stored[f"{stem}.weight"]
    (weight,) = unquantized({f"{stem}.weight": codes, f"{stem}.scale": stored[f"{stem}.scale"]}).values()
    WeightUpdater(config, slots, CPU, ALONE.node).from_tensors(lambda: [(f"{stem}.weight", 2 * weight)], "all")
    if edit is mxfp4_tables:
        written = Format.Q4I.decode(model.layers[1].engram.table)
    else:
        written = next(each for path, each in routed(model).items() if re.match(r"layers\.1\..*down", path)).dequantize(
            5
        )
    assert torch.equal(written, 2 * weight.float())


def test_an_update_that_would_be_rounded_is_refused(converted, in_tiles):
    _, updater = updatable(converted("v4", cast, dtype="bfloat16"))
    with pytest.raises(ControlError, match=f"{EXPERT}.w2.weight is NVFP4, which is not quantised on arrival"):
        updater.from_tensors(lambda: [(f"{EXPERT}.w2.weight", torch.zeros(128, 128))], "all")
    with pytest.raises(ControlError, match=f"{EXPERT}.w2.weight_scale holds scales that do not fold"):
        updater.from_disk(Path(converted("v4", cast, spoil_one_block).model.folder))
    with pytest.raises(ControlError, match="incomplete"):
        updater.finish()


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=SLOW), pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("edits", [(requantize_closely, mxfp4_tables), (repack,)], ids=["nvfp4", "fp8"])
def test_bfloat16_keeps_rule_b_against_float32(converted, edits, device):
    def prompt_logprobs(**flags):
        config = converted("v41", *edits, enable_decoder_swa_bounded_replay=False, **flags)
        prompts = [CASES[name]["input_ids"] for name in ("len97", "len203")]
        sequences = Driver(config).generate(prompts, 1, LogprobParams(prompt_from=1))
        return torch.tensor([entry.logprob for sequence in sequences for entry in sequence.prompt_logprobs])

    errors = (prompt_logprobs(device=device, dtype="bfloat16") - prompt_logprobs()).abs()
    print(report := f"median {errors.median():.4f}, p90 {errors.quantile(0.9):.4f}")
    assert len(errors) == 298 and errors.median() <= 0.04 and errors.quantile(0.9) <= 0.13, report


@GPU
@pytest.mark.parametrize("name", ["v4-mtp", "v41-dspark"])
def test_cast_experts_give_the_source_s_bits_on_a_gpu(converted, name):
    assert generated(converted(name, cast_with_drafter, device="cuda")) == generated(converted(name, device="cuda"))


if __name__ == "__main__":
    run_tests(__file__)
