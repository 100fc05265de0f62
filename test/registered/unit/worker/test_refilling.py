"""A model that is filled from one checkpoint and then from another equals one loaded from the second."""

from functools import cache
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from finback.errors import StartupError
from finback.messages.requests import LogprobParams
from finback.models.family import allocate, load
from finback.models.weights import Catalog
from finback.worker.checkpoint import open_checkpoint
from finback.worker.dummy import DummyWeights
from finback.worker.trees import named
from finback_kernels import matrices
from finback_kernels.formats import Layout, Matrix
from support.checkpoints import write_changed
from support.families import FAMILIES
from support.gqa import random_model
from support.ranks import lone_rank
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import Driver, tiny_config

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=60)

CPU, META = torch.device("cpu"), torch.device("meta")
SLOW, GPU = pytest.mark.slow, pytest.mark.gpu
DRAFTING = ["v41-dspark", "v4-mtp", "v4-dspark", "v32-mtp"]
SPLITS = {"tp2": {"tp_size": 2}, "dp2-ep2": {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}}
QUICK = {("v32-mtp", Layout.TILES, "tp2"), ("v4-mtp", Layout.BLOCKS, "dp2-ep2")}
BUCKETS = {"cuda_graph_bs_prefill": [32], "cuda_graph_bs_tail": [32], "cuda_graph_bs_decode": [1]}


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return cache(lambda first: write_changed(first, tmp_path_factory.mktemp("second")))


def loaded(config, folder, ranks):
    with open_checkpoint(Path(folder)) as weights:
        return load(config, weights, CPU, ranks)


def tensors_of(model):
    return dict(named(torch.Tensor, model))


def assert_refills(config, folder):
    """The last rank's weights are written one by one, last first. Slots that fill the same place keep their order."""
    ranks = lone_rank(config, config.tp_size - 1)
    (model, slots), (expected, _) = loaded(config, config.model.folder, ranks), loaded(config, folder, ranks)
    addresses = {path: tensor.data_ptr() for path, tensor in tensors_of(model).items()}
    with open_checkpoint(Path(folder)) as weights:
        for slot in slots.declared[:: 1 if config.model.settings.get("tie_word_embeddings") else -1]:
            for number, parts in reversed(list(enumerate(slot.weights))):
                slot.write({number: [weights.read_part(part, CPU) for part in parts]})
    assert addresses == {path: tensor.data_ptr() for path, tensor in tensors_of(model).items()}
    expected = tensors_of(expected)
    assert not [path for path, tensor in tensors_of(model).items() if not tensor.equal(expected[path])]
    return model


def marked(name, *rest, is_quick):
    return pytest.param(name, *rest, marks=() if is_quick else SLOW)


@pytest.mark.parametrize(
    ("name", "layout", "split"),
    [
        marked(name, layout, split, is_quick=(name, layout, split) in QUICK)
        for name in DRAFTING
        for layout, split in ((Layout.TILES, "tp2"), (Layout.TILES, "dp2-ep2"), (Layout.BLOCKS, "dp2-ep2"))
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_any_weight_is_written_in_place_by_itself(name, layout, split, second, monkeypatch):
    monkeypatch.setattr(matrices, "choose_layout", lambda dtype, device: layout)
    on_host = {"engram_config": {"placement": "cpu"}} if split == "tp2" else {}
    config = tiny_config(dtype="bfloat16", **FAMILIES[name], **SPLITS[split], **on_host)
    model = assert_refills(config, second(config.model.folder))
    if layout is Layout.TILES:
        assert any(matrix.shifts.any() for _, matrix in named(Matrix, model) if matrix.shifts is not None)


@SLOW
@pytest.mark.parametrize("kind", ["Llama", "Qwen3", "Qwen3Moe", "GraniteMoe"])
def test_so_is_any_weight_of_llama_and_its_kin(kind, tmp_path):
    random_model(kind).save_pretrained(first := tmp_path / "first")
    config = tiny_config(model_path=str(first), skip_tokenizer_init=True, dtype="bfloat16", tp_size=2)
    assert_refills(config, write_changed(first, tmp_path / "second"))


@pytest.mark.parametrize("name", [marked(name, is_quick=name == "v4-mtp") for name in DRAFTING])
def test_tiles_hold_the_checkpoints_values_in_the_planned_sizes(name, second, monkeypatch):
    """Folding rounds a value by at most 2^-10 of its block's range."""
    config = tiny_config(**FAMILIES[name], tp_size=2)
    folder, ranks, packed = second(config.model.folder), lone_rank(config, 1), replace(config, dtype="bfloat16")
    exact, planned = dict(named(Matrix, loaded(config, folder, ranks)[0])), allocate(packed, Catalog(), META, ranks)[0]
    monkeypatch.setattr(matrices, "choose_layout", lambda dtype, device: Layout.TILES)
    model = loaded(packed, folder, ranks)[0]
    assert [each.shape for each in tensors_of(model).values()] == [each.shape for each in tensors_of(planned).values()]
    for path, matrix in named(Matrix, model):
        values, expected = (each.dequantize(-1).unflatten(1, (-1, 32)) for each in (matrix, exact[path]))
        assert ((values - expected).abs() <= expected.abs().amax((1, 2), keepdim=True) * 2**-14).all(), path


def test_scales_that_tiles_would_round_get_blocks_at_start_up_and_are_refused_later(tmp_path, monkeypatch):
    monkeypatch.setattr(matrices, "choose_layout", lambda dtype, device: Layout.TILES)
    config, name = tiny_config(dtype="bfloat16", **FAMILIES["v32"]), "model.layers.2.self_attn.o_proj"

    def unround(tensors):
        tensors[f"{name}.weight_scale_inv"][0, 0] *= 1.1
        return tensors

    folder, ranks = write_changed(config.model.folder, tmp_path, unround), lone_rank(config, 0)
    in_blocks = [path for path, each in named(Matrix, loaded(config, folder, ranks)[0]) if each.layout is Layout.BLOCKS]
    assert in_blocks == ["layers.2.attention.output"]
    _, slots = load(config, DummyWeights(0), CPU)
    with open_checkpoint(tmp_path) as weights, pytest.raises(StartupError, match=f"{name}.weight_scale_inv holds"):
        slots.fill(weights, CPU)


def test_blocks_keep_powers_of_two_as_bytes_and_other_scales_as_they_are(tmp_path, monkeypatch):
    config, name = tiny_config(**FAMILIES["v32"]), "model.layers.2.self_attn.o_proj"

    def unround(tensors):  # by one factor, which tiles could hold
        tensors[f"{name}.weight_scale_inv"] *= 1.1
        return tensors

    folder, ranks = write_changed(config.model.folder, tmp_path, unround), lone_rank(config, 0)
    exact, packed = dict(named(Matrix, loaded(config, folder, ranks)[0])), replace(config, dtype="bfloat16")
    monkeypatch.setattr(matrices, "choose_layout", lambda dtype, device: Layout.BLOCKS)
    found = dict(named(Matrix, loaded(packed, folder, ranks)[0]))
    assert [path for path, each in found.items() if each.scales.dtype != torch.uint8] == ["layers.2.attention.output"]
    assert all(torch.equal(each.dequantize(-1), exact[path].dequantize(-1)) for path, each in found.items())
    _, slots = load(packed, DummyWeights(0), CPU)
    with open_checkpoint(tmp_path) as weights, pytest.raises(StartupError, match=f"{name}.weight_scale_inv holds"):
        slots.fill(weights, CPU)


def cases():
    for name in DRAFTING:
        yield marked(name, "cpu", is_quick=name == "v4-mtp")
        yield pytest.param(name, "cuda", marks=GPU)


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_captured_graphs_give_the_new_weights_bits(name, device, second):
    def run(driver):
        driver.reset()
        (sequence,) = driver.generate([list(range(7, 27))], 4, LogprobParams())
        return sequence.token_ids, sequence.logprobs, sequence.runs

    config = tiny_config(device, **FAMILIES[name], **BUCKETS)
    driver, folder = Driver(config), second(config.model.folder)
    before, graphs = run(driver), dict(driver.runner.graphs)
    with open_checkpoint(Path(folder)) as weights:
        driver.worker.slots.fill(weights, driver.worker.device)
    after = run(driver)
    assert after == run(Driver(tiny_config(device, **FAMILIES[name] | {"model_path": folder}, **BUCKETS))) != before
    counts = driver.runner.step_counts
    assert driver.runner.graphs == graphs and counts["decode_graph"] and not any("eager" in kind for kind in +counts)


if __name__ == "__main__":
    run_tests(__file__)
