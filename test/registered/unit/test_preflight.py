"""What a launch settles before it fetches or loads a weight."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

from finback.bench.presets import PRESETS
from finback.config import preflight as asking
from finback.config import resolution, resolve_config
from finback.config.environment import ADVICE
from finback.config.files import INDEX
from finback.config.names import names_by_spelling
from finback.errors import StartupError
from finback.planning.preflight import examine
from finback.worker.worker import load_model
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=10)

GIB = 2**30


class Hub:
    """One repository, with the tiny V4. The client's own filter chooses the files."""

    def __init__(self, folder):
        self.files, self.cache = folder / "hub", folder / "cache"
        shutil.copytree(TINY_V41.replace("v41", "v4"), self.files, copy_function=shutil.copyfile)
        self.cache.mkdir()

    def download(self, model_id, allow_patterns, **options):
        names = [str(path.relative_to(self.files)) for path in self.files.rglob("*") if path.is_file()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            (self.cache / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.files / name, self.cache / name)
        return str(self.cache)

    def edit(self, name, change):
        (self.files / name).write_text(json.dumps(change(json.loads((self.files / name).read_text()))))

    def fetched_shards(self):
        return {str(path.relative_to(self.cache)) for path in self.cache.rglob("*.safetensors")}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def ask_here(monkeypatch, gpu_bytes=None):
    """Spares the subprocess its import of torch."""

    monkeypatch.setattr(resolution, "preflight", partial(examine, gpu_bytes=gpu_bytes))


def launch(**flags):
    return resolve_config(**{"model_path": "org/name", "device": "cpu"} | flags)


def test_another_process_refuses_a_model_before_its_shards_are_fetched(hub):
    hub.edit("config.json", lambda settings: settings | {"mlp_bias": True})
    with pytest.raises(StartupError, match="mlp_bias can only be false"):
        launch()
    assert not hub.fetched_shards()


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quant"),
        ({"scoring_func": "softmax"}, {}, "scoring_func"),
        ({"attn_logit_softcapping": 30.0}, {}, "attn_logit_softcapping is unknown"),
        ({"n_routed_experts": 32}, {}, "experts.16.* is missing from the checkpoint's index"),
        ({}, {"tp_size": 3}, "3|divide"),
        ({}, {"page_size": 1}, "--page-size"),
    ],
)
def test_a_launch_that_cannot_start_fetches_no_shard(hub, monkeypatch, change, flags, words):
    ask_here(monkeypatch)
    hub.edit("config.json", lambda settings: settings | change)
    with pytest.raises(StartupError, match=words):
        launch(**flags)
    assert not hub.fetched_shards()


def test_weights_that_exceed_the_gpu_are_not_fetched(hub, monkeypatch):
    ask_here(monkeypatch, gpu_bytes=1000)
    with pytest.raises(StartupError, match="finback plan"):
        launch()
    assert not hub.fetched_shards()


def test_dummy_weights_need_no_shard(hub):
    assert launch(load_format="dummy").served_model_name == "org/name" and not hub.fetched_shards()


@pytest.mark.parametrize("pattern", ["mtp-{}", "parts/[{}]*"])
def test_the_shards_that_the_index_lists_are_fetched_whatever_their_names(hub, monkeypatch, pattern):
    ask_here(monkeypatch)
    (hub.files / "parts").mkdir()
    shards = list(hub.files.glob("*.safetensors"))
    names = {path.name: f"{pattern.format(number)}.safetensors" for number, path in enumerate(shards)}
    for path in shards:
        path.rename(hub.files / names[path.name])
    hub.edit(INDEX, lambda index: {"weight_map": {key: names[file] for key, file in index["weight_map"].items()}})
    (hub.files / "model-unlisted.safetensors").touch()
    load_model(launch())
    assert hub.fetched_shards() == set(names.values())
    monkeypatch.delattr(resolution, "preflight")  # a second launch asks nothing
    launch()


def test_without_an_index_every_shard_is_fetched(hub, monkeypatch):
    ask_here(monkeypatch)
    (hub.files / INDEX).unlink()
    load_model(launch())
    assert hub.fetched_shards() == {path.name for path in hub.files.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("gibibytes", "asked", "placement"),
    [(140, None, "gpu"), (80, None, "cpu"), (80, "gpu", "gpu"), (140, "cpu", "cpu")],
)
def test_a_launch_places_engram_by_the_gpus_memory(tmp_path, monkeypatch, gibibytes, asked, placement):
    sizes = {"engram_vocab_size": 16_000_000, "engram_num_embeddings": [384_006_168, 384_016_682]}
    settings = PRESETS["v41-slice"].settings | sizes | {"num_hidden_layers": 3, "n_routed_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    monkeypatch.setattr(resolution, "has_cuda", lambda: True)
    ask_here(monkeypatch, gibibytes * GIB)
    config = launch(model_path=str(tmp_path), device="cuda", engram_config={"placement": asked})
    assert config.engram_placement == placement


@pytest.mark.parametrize(
    ("gibibytes", "flags", "chunk"),
    [
        (80, {}, None),
        (80, {"mem_fraction_static": 0.85}, None),
        (80, {"mem_fraction_static": 0.99, "chunked_prefill_size": 8192}, None),
        (80, {"mem_fraction_static": 0.94}, 4096),
        (80, {"mem_fraction_static": 0.999}, 8192),
        (53, {}, 4096),
        (52, {}, 2048),
    ],
)
def test_a_launch_takes_a_smaller_chunk_only_if_it_must(tmp_path, monkeypatch, caplog, gibibytes, flags, chunk):
    """Without a `chunk`, it does not even spend the time to ask."""
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["v41-slice"].settings))
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(47 * 10**9)
    monkeypatch.setattr(resolution, "gpu_bytes", lambda config: gibibytes * GIB)
    ask_here(monkeypatch, gibibytes * GIB) if chunk else monkeypatch.delattr(resolution, "preflight")
    caplog.set_level("INFO", "finback")
    flags = {"model_path": str(tmp_path), "device": "cuda", "engram_config": {"placement": "gpu"}} | flags
    config = launch(**flags, random_seed=0)
    assert config == launch(**flags | {"chunked_prefill_size": chunk or 8192}, random_seed=0)
    assert (f"so --chunked-prefill-size is {chunk}" in caplog.text) == (chunk in (2048, 4096))


def test_small_tables_cost_no_second_process():
    assert not asking.has_large_tables(launch(model_path=TINY_V41))


def test_variables_of_sglang_are_answered_with_a_flag(monkeypatch, caplog):
    variables = {"ENABLE_DSV41_ENGRAM_HOST_TABLE": "1", "RADIX_FORCE_MISS": "0", "ADMIN_API_KEY": "hush", "OTHER": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SGLANG_{name}", value)
    launch(model_path=TINY_V41)
    assert """HOST_TABLE; pass --engram-config '{"placement": "cpu"}'""" in caplog.text
    assert "--admin-api-key" in caplog.text and "SGLANG_OTHER" in caplog.text
    assert "hush" not in caplog.text and "RADIX" not in caplog.text
    caplog.clear()
    launch(model_path=TINY_V41, engram_config={"placement": "cpu"})
    assert "ENGRAM" not in caplog.text


def test_every_advice_names_flags_that_exist_and_is_documented(monkeypatch, caplog):
    for name in ADVICE:
        monkeypatch.setenv(name, "7")
    launch(model_path=TINY_V41)
    assert len(caplog.messages) == len(ADVICE)
    named = {name.replace("-", "_") for name in re.findall(r"--([\w-]+)", caplog.text)}
    assert named and named <= set(names_by_spelling())
    page = (Path(__file__).parents[3] / "docs/launching.md").read_text()
    assert not [name for name in ADVICE if f"`{name}`" not in page]


if __name__ == "__main__":
    run_tests(__file__)
