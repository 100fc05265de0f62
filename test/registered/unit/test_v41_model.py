"""V4.1's config checks, Engram constants and cache sizes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from finback.bench.presets import PRESETS
from finback.errors import StartupError
from finback.models.deepseek_v41.config import read_hf_config
from finback.models.deepseek_v41.ngrams import make_hasher, read_classes
from finback.worker.device import measure_pages
from finback.worker.worker import load_model
from finback_kernels.engram.ngrams import hash_rows
from support.register import register_cpu_ci, run_tests
from support.runner import TINY, tiny_config

register_cpu_ci(est_time=5)

GOLDEN = load_file(TINY / "golden.safetensors")


def tiny_hf_config(**changes):
    return read_hf_config({**tiny_config().model.settings, **changes})


def test_engram_constants_and_rows_match_the_goldens():
    hf_config = tiny_hf_config()
    classes = read_classes(str(TINY / "model"), hf_config)
    assert torch.equal(classes, GOLDEN["engram.token_map"])

    cases = json.loads((TINY / "golden.json").read_text())["cases"]
    ids = torch.tensor(next(case["input_ids"] for case in cases if case["name"] == "len97"))
    history = torch.stack([torch.cat([torch.full((back,), -1), ids[:-back]]) for back in (1, 2, 3)], 1)
    for index, layer in enumerate(hf_config.engram_layer_ids):
        hasher = make_hasher(hf_config, layer, classes)
        assert torch.equal(hasher.primes, GOLDEN["engram.primes"][index])
        assert torch.equal(hasher.multipliers, GOLDEN["engram.multipliers"][index])
        assert torch.equal(hash_rows(ids, history, hasher), GOLDEN["debug.engram_hash_ids"][:, index].long())


def test_engram_constants_of_the_released_model():
    released = {"engram_vocab_size": 16_000_000, "engram_num_embeddings": [384_006_168, 384_016_682]}
    hasher = make_hasher(read_hf_config({**PRESETS["v41-slice"].settings, **released}), 14, torch.zeros(1))
    assert (hasher.primes.min(), hasher.primes.max()) == (16_000_477, 16_000_889)
    assert hasher.multipliers.tolist() == [67716810739261, 51510806800915, 30921347202721, 82619226485591]


def test_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"tokenizer\.json, which cannot be read"):
        read_classes(str(tmp_path), tiny_hf_config())
    shutil.copy(TINY / "model" / "tokenizer.json", tmp_path)
    with pytest.raises(StartupError, match="827 Engram token classes but engram_compressed_vocab_size is 800"):
        read_classes(str(tmp_path), tiny_hf_config(engram_compressed_vocab_size=800))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("compress_ratios", [0, 0, 4, 4, 4, 1, 1, 1, 1]),
        ("compress_ratios", [0, 0, 2, 1, 2, 1, 1, 1, 1]),
        ("compress_ratios", [0, 0]),
        ("kv_source_layer_ids", [2, 3, 4, 5]),
        ("candidate_source_layer_id", 6),
        ("o_groups", 3),
        ("hidden_size", 100),
        ("scoring_func", "softmax"),
        ("n_shared_experts", 2),
        ("quantization_config", {"weight_block_size": [128, 128]}),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused_by_key(key, value):
    with pytest.raises(StartupError, match=key):
        tiny_hf_config(**{key: value})


def test_the_released_schedule_caches_890_bytes_a_token():
    schedule = ("num_hidden_layers", "compress_ratios", "kv_source_layer_ids", "index_source_layer_ids")
    settings = {key: PRESETS["v41-slice"].settings[key] for key in (*schedule, "candidate_source_layer_id")}
    model = load_model(tiny_config(dtype="bfloat16", load_format="dummy", json_model_override_args=settings))
    assert len(model.layers) == 40
    assert measure_pages(model, 64).main == 890 * 64


if __name__ == "__main__":
    run_tests(__file__)
