"""A `config.json` gives one model however it is spelled, and no setting in it is dropped in silence."""

import importlib
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from finback.config import resolve_config
from finback.config.model import read_model_config
from finback.errors import StartupError
from finback.messages.requests import LogprobParams
from finback.planning.outline import outline_rank
from finback.worker.worker import load_model
from finback_kernels.gpu.cards import HOPPER
from support.gqa import FEATURES, SIZES
from support.register import register_cpu_ci, run_tests
from support.releases import MANIFESTS
from support.runner import Driver, tiny_config

register_cpu_ci(est_time=8)

DATA = Path(__file__).parents[2] / "data"
TINY = {name: DATA / f"{name}-tiny" / "model" for name in ("v41", "v4", "v4-dspark", "v32")}
RELEASES = ("deepseek-v3.2", "deepseek-v4-flash", "deepseek-v4-flash-0731", "deepseek-v4-pro")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def describe(folder, overrides=None):
    """All that a DeepSeek model takes from the file."""
    model = read_model_config(folder, overrides or {})
    hf_config = importlib.import_module(f"finback.models.{model.family}.config").read_hf_config(model.settings)
    return msgspec.structs.replace(model, folder="", settings={}), hf_config


def save_again(source, folder):
    transformers.AutoConfig.from_pretrained(source).save_pretrained(folder)
    assert "rope_parameters" in (folder / "config.json").read_text()
    return folder


def build(folder, **flags):
    return outline_rank(resolve_config(model_path=str(folder), device="cpu", load_format="dummy", **flags), HOPPER)


def edited(source, folder, change):
    settings = json.loads((source / "config.json").read_text())
    settings.get("text_config", settings).update(change)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def released(name):
    if not (MANIFESTS / name).is_dir():
        pytest.skip(f"needs {name}/config.json under FINBACK_TEST_MANIFESTS")
    return MANIFESTS / name


@pytest.mark.parametrize("name", ["v4", "v4-dspark", "v32", *RELEASES])
def test_saved_again_and_again_it_is_the_same_model(tmp_path, name):
    source = TINY.get(name) or released(name)
    once = save_again(source, tmp_path / "once")
    assert describe(source) == describe(once) == describe(save_again(once, tmp_path / "twice"))


def test_the_released_v41_is_understood():
    assert describe(released("deepseek-v4.1-flash"))[1].n_routed_experts == 384


@pytest.mark.parametrize("name", ["v4", "v32"])
def test_saved_again_it_gives_the_same_logprobs(tmp_path, name):
    def logprobs(folder, **flags):
        driver = Driver(tiny_config(model_path=str(folder), page_size=128, **flags))
        (sequence,) = driver.generate([list(range(3, 43))], 1, LogprobParams(prompt_from=1))
        return np.array([entry.logprob for entry in sequence.prompt_logprobs[1:]])

    shutil.copytree(TINY[name], tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    expected = logprobs(TINY[name])
    assert (logprobs(save_again(TINY[name], tmp_path)) == expected).all()
    assert abs(logprobs(tmp_path, json_model_override_args={"rope_theta": 50}) - expected).max() > 0.01


@pytest.mark.parametrize("name", ["v4", "v32"])
def test_an_edit_in_the_new_spelling_takes_effect(tmp_path, name):
    settings = json.loads((save_again(TINY[name], tmp_path) / "config.json").read_text())
    rope = settings["rope_parameters"]
    rope.get("compress", rope)["factor"] = 3
    rope.get("main", rope)["rope_theta"] = 77
    overridden = describe(TINY[name], {"rope_parameters": rope})
    assert overridden == describe(edited(tmp_path, tmp_path, {"rope_parameters": rope}))
    assert (overridden[1].rope_theta, overridden[1].rope_scaling.factor) == (77, 3)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        *((name, {"final_logit_softcapping": 30.0}, "final_logit_softcapping is unknown") for name in TINY),
        ("v41", {"router_act": "tanh"}, "router_act is unknown"),
        ("v41", {"tie_word_embeddings": True}, "tie_word_embeddings can only be false"),
        ("v4", {"mlp_bias": True}, "mlp_bias can only be false"),
        ("v4", {"rope_scaling": YARN | {"mscale": 2.0}}, "mscale"),
        ("v4", {"rope_scaling": YARN | {"attention_factor": 1.2}}, "attention_factor"),
        ("v4", {"rope_parameters": {"main": YARN, "compress": YARN}}, "must not scale main"),
        ("v4", {"compress_rates": {"compressed_sparse_attention": 8}}, "compress_rates"),
        ("v4", {"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "mlp_layer_types"),
        ("v4", {"quantization_config": {"weight_block_size": [128, 128], "zero_point": True}}, "zero_point"),
        ("v32", {"layer_types": ["indexed_attention", "full_attention"]}, "layer_types"),
        ("v32", {"index_topk_freq": 2}, "index_topk_freq is unknown"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, name, change, words):
    with pytest.raises(StartupError, match=words) as refusal:
        describe(edited(TINY[name], tmp_path, change))
    assert "override" not in str(refusal.value)  # the weights would load, and give other results


@pytest.mark.parametrize("name", TINY)
def test_notes_and_settings_for_training_are_accepted(tmp_path, name):
    notes = {"_name_or_path": "a/b", "license": "mit", "router_aux_loss_coef": 0.1, "unsloth_fixed": True, "new": None}
    assert describe(edited(TINY[name], tmp_path, notes)) == describe(TINY[name])


@pytest.mark.parametrize("architecture", FEATURES)
def test_the_other_families_refuse_too_unless_the_key_is_dropped(tmp_path, architecture):
    settings = SIZES | FEATURES[architecture] | {"architectures": [f"{architecture}ForCausalLM"]}
    getattr(transformers, f"{architecture}Config")(**settings, clip_qkv=8.0).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="results: clip_qkv is unknown; use a checkpoint"):
        build(tmp_path)
    assert build(tmp_path, json_model_override_args={"clip_qkv": None}).weight_bytes


NVFP4 = {"quant_method": "fp8", "moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION", "group_size": 16}


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("v32", {"quantization_config": NVFP4}, "NVFP4 weights"),
        ("v4", {"quantization_config": {"quant_algo": "NVFP4"}}, "NVFP4 weights"),
        ("v4", {"quantization_config": NVFP4 | {"group_size": 32}}, "NVFP4 in groups of 32"),
        ("v4", {"quantization_config": NVFP4 | {"quantized_layers": {"a": {"group_size": 8}}}}, "NVFP4 in groups of 8"),
        ("v4", {"quantization_config": NVFP4 | {"moe_quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ routed experts"),
        ("v32", {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4 weights"),
        ("v32", {"quantization_config": {"quant_method": "awq"}}, "AWQ weights"),
        ("v32", {"quantization_config": None}, "DeepSeek's models in BF16"),
        ("v41", {"quantization_config": {"expert_dtype": "bf16"}}, "BF16 routed experts"),
        ("v41", {"quantization_config": {"engram_embed_quant": "nvfp4"}}, "NVFP4 Engram tables"),
        ("v41", {"quantization_config": {"engram_embed_block_size": 16}}, "Engram tables whose engram_embed_block"),
    ],
)
def test_a_format_that_is_lacking_is_named(tmp_path, name, change, words):
    with pytest.raises(StartupError, match=f"^finback does not support {words}.*; serve DeepSeek's own release"):
        build(edited(TINY[name], tmp_path, change))


def test_v4_with_a_vision_tower_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"^finback does not support DeepSeek-V4-Flash-Vision-Exp.*vision_n_layers"):
        build(edited(TINY["v4"], tmp_path, {"vision_n_layers": 32}))


@pytest.mark.parametrize(("dtype", "words"), [(torch.float8_e5m2, "FP8 E5M2"), (torch.bfloat16, "BF16")])
def test_experts_of_another_format_are_named_though_the_config_is_silent(tmp_path, dtype, words):
    tensors = {name: tensor for path in TINY["v4"].glob("*.safetensors") for name, tensor in load_file(path).items()}
    for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
        tensors[name] = torch.zeros(tensors[name].shape, dtype=dtype)
    save_file(tensors, edited(TINY["v4"], tmp_path, {}) / "model.safetensors")
    with pytest.raises(StartupError, match=f"finback does not support {words} routed experts"):
        load_model(tiny_config(model_path=str(tmp_path), page_size=128))


@pytest.mark.parametrize("override", [{"max_position_embeddings": 9999}, {"my_key": None}])
def test_an_override_that_leaves_nothing_out_excuses_no_unused_tensor(tmp_path, override):
    tensors = {name: tensor for path in TINY["v4"].glob("*.safetensors") for name, tensor in load_file(path).items()}
    save_file(tensors | {"head.bias": torch.ones(3)}, edited(TINY["v4"], tmp_path, {}) / "model.safetensors")
    with pytest.raises(StartupError, match=r"does not use: head\.bias"):
        load_model(tiny_config(model_path=str(tmp_path), page_size=128, json_model_override_args=override))


if __name__ == "__main__":
    run_tests(__file__)
