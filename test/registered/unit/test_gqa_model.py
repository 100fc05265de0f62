"""The GQA decoder against transformers, on steps built by hand."""

import json

import pytest
import torch
from safetensors.torch import load_file

from finback.config import resolve_config
from finback.errors import StartupError
from finback.models import family
from finback.models.kv_cache import KVCache
from finback.models.step import EagerHost, Step
from finback.worker.checkpoint import open_weights
from finback_kernels.op import tensors_in
from support.gqa import FEATURES, random_ids, random_model, reference_logits
from support.register import register_cpu_ci, run_tests

register_cpu_ci(est_time=10)

CPU = torch.device("cpu")
PAGE_SIZE = 16
PAGE_TABLE = torch.tensor([[0, 0, 0, 0], [7, 2, 5, 4], [1, 8, 3, 6]], dtype=torch.int32)
SEQUENCES = {1: random_ids(52, seed=1), 2: random_ids(20, seed=2)}
# Each step's (row, start, stop): chunks, a chunk beside a decode, and decodes alone.
STEPS = [[(1, 0, 21), (2, 0, 17)], [(2, 17, 18), (1, 21, 50)], [(1, 50, 51), (2, 18, 19)], [(2, 19, 20), (1, 51, 52)]]
NUM_PADDING = 2

ORIGINAL = {"original_max_position_embeddings": 64}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, **ORIGINAL},
    {"rope_type": "yarn", "factor": 8.0, "mscale": 0.7, "mscale_all_dim": 1.2, "truncate": False, **ORIGINAL},
    {"rope_type": "yarn", "factor": 2.0, "attention_factor": 1.3, "beta_fast": 8.0, "beta_slow": 2.0},
]


def load(folder, overrides=None, **flags):
    flags = {"device": "cpu", "dtype": "float32", "log_level": "error", "skip_tokenizer_init": True} | flags
    config = resolve_config(model_path=str(folder), json_model_override_args=overrides or {}, **flags)
    with open_weights(config) as weights:
        return family.load(config, weights, CPU)[0]


def make_step(segments):
    cells = [(row, position) for row, start, stop in segments for position in range(start, stop)]
    slots = [PAGE_TABLE[row, position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for row, position in cells]

    def padded(values, filler=0):
        return torch.tensor([*values, *[filler] * NUM_PADDING], dtype=torch.int32)

    return Step(
        token_ids=padded(SEQUENCES[row][position] for row, position in cells),
        history=torch.zeros(len(cells) + NUM_PADDING, 0, dtype=torch.int32),
        positions=padded(position for _, position in cells),
        req_indices=padded(row for row, _ in cells),
        floors=padded(0 for _ in cells),
        slots=padded(slots, -1),
        window_slots=padded((-1 for _ in cells), -1),
        num_live=torch.tensor([len(cells)], dtype=torch.int32),
        segment_starts=padded([0, *(stop - start for _, start, stop in segments)]).cumsum(0).int(),
        page_table=PAGE_TABLE,
        window_table=torch.zeros_like(PAGE_TABLE),
        page_size=PAGE_SIZE,
        decoding=len(cells) == len(segments),
        host=EagerHost(64),
    )


def run_steps(model):
    """Each sequence's logits."""
    cache = KVCache.allocate(model.declare_cache, PAGE_SIZE, 9, 0, CPU).tensors
    parts = {row: [] for row in SEQUENCES}
    for step in map(make_step, STEPS):
        logits = model.logits(model.tail(step, cache, model.body(step, cache)))
        for row in SEQUENCES:
            parts[row].append(logits[step.req_indices == row])
    assert not any(pool[:PAGE_SIZE].any() for pool in cache), "padding wrote to the cache"
    return {row: torch.cat(logits) for row, logits in parts.items()}


def assert_matches(model, reference):
    for row, logits in run_steps(model).items():
        torch.testing.assert_close(logits, reference_logits(reference, SEQUENCES[row]), atol=3e-5, rtol=0)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {architecture: tmp_path_factory.mktemp(architecture) for architecture in FEATURES}
    for architecture, folder in folders.items():
        random_model(architecture).save_pretrained(folder, max_shard_size="300KB")
    return folders


@pytest.mark.parametrize("architecture", FEATURES)
def test_logits_match_transformers(folders, architecture):
    assert_matches(load(folders[architecture]), random_model(architecture))


@pytest.mark.parametrize("architecture", ["Qwen3Moe", "Mixtral", "GraniteMoe"])
def test_stacked_expert_layout(tmp_path, architecture):
    reference = random_model(architecture)
    reference.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_matches(load(tmp_path), reference)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("Qwen3Moe", {"norm_topk_prob": True, "decoder_sparse_step": 2, "mlp_only_layers": []}),
        ("Llama", {"num_key_value_heads": 6, "head_dim": 10, "attention_bias": False, "rms_norm_eps": 0.1}),
    ],
)
def test_other_settings(tmp_path, architecture, settings):
    reference = random_model(architecture, **settings)
    reference.save_pretrained(tmp_path)
    assert_matches(load(tmp_path), reference)


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_in_both_config_layouts(tmp_path, rope):
    reference = random_model("Llama", rope_parameters={**rope, "rope_theta": 300.0})
    reference.save_pretrained(tmp_path)
    assert_matches(load(tmp_path), reference)

    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["rope_parameters"]
    scaling = {key.replace("rope_type", "type"): value for key, value in rope.items()}
    (tmp_path / "config.json").write_text(json.dumps(settings | {"rope_theta": 300, "rope_scaling": scaling}))
    assert_matches(load(tmp_path), reference)


def test_rope_scaling_overrides_the_rope_parameters(folders):
    """Mixtral's theta is not the usual one, and an override of the scaling must keep it."""
    scaling = {"rope_type": "linear", "factor": 2.0}
    reference = random_model("Mixtral", rope_parameters=dict(scaling))
    assert_matches(load(folders["Mixtral"], {"rope_scaling": scaling}), reference)


def test_an_override_of_theta_takes_effect_beside_rope_parameters(folders):
    reference = random_model("Mixtral", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    assert_matches(load(folders["Mixtral"], {"rope_theta": 50}), reference)


def test_a_theta_that_the_rope_parameters_overrule_is_reported(tmp_path, caplog):
    (reference := random_model("Mixtral")).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(reference.config.to_dict() | {"rope_theta": 50}))
    assert_matches(load(tmp_path), reference)
    assert "rope_theta is ignored" in caplog.text


def test_a_tied_checkpoints_stored_head_is_the_head_until_the_embedding_is_written(tmp_path):
    reference = random_model("Llama")
    reference.save_pretrained(tmp_path)
    assert_matches(load(tmp_path, {"tie_word_embeddings": True}), reference)

    config = resolve_config(model_path=str(tmp_path), json_model_override_args={"tie_word_embeddings": True})
    with open_weights(config) as weights:
        model, slots = family.load(config, weights, CPU)
    for slot in slots.declared:
        if (part := slot.weights[0][0]).name == "model.embed_tokens.weight":
            slot.write({0: [torch.ones(part.shape)]})
    assert model.head.weight.eq(1).all() and model.embedding.weight.eq(1).all()


def test_bfloat16_is_close(folders):
    reference = random_model("Llama")
    for row, logits in run_steps(load(folders["Llama"], dtype="bfloat16")).items():
        assert logits.dtype == torch.float32
        assert 1e-3 < (logits - reference_logits(reference, SEQUENCES[row])).abs().max() < 0.08


@pytest.mark.parametrize("architecture", FEATURES)
def test_dummy_weights_have_the_real_sizes_and_give_finite_logits(folders, architecture):
    dummy, real = load(folders[architecture], load_format="dummy"), load(folders[architecture])
    assert [tensor.shape for tensor in tensors_in(dummy)] == [tensor.shape for tensor in tensors_in(real)]
    assert (dummy.head is dummy.embedding) == (real.head is real.embedding)
    assert 0.1 < run_steps(dummy)[1].std() < 10


@pytest.mark.parametrize(
    ("architecture", "overrides", "named"),
    [
        ("Mixtral", {"sliding_window": 100}, "sliding_window 100.*--context-length 100"),
        ("Qwen3Moe", {"use_sliding_window": True, "sliding_window": 64}, "sliding_window 64"),
        ("Qwen3", {"use_sliding_window": True, "sliding_window": 64, "layer_types": ["sliding_attention"] * 2}, "64"),
        ("Qwen3", {"use_sliding_window": True, "sliding_window": 9, "layer_types": None, "max_window_layers": 1}, "9"),
        ("Qwen3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("Llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ("Llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "llama3.*low_freq_factor"),
        ("Llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("Llama", {"head_dim": 15}, "head_dim"),
        ("Llama", {"hidden_size": "wide"}, "hidden_size"),
        ("Llama", {"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ("Mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ("Mixtral", {"intermediate_size": 80}, r"experts.0.w1.weight.*\[160, 96\], not \[80, 96\]"),
    ],
)
def test_refusals_name_the_cause(folders, architecture, overrides, named):
    with pytest.raises(StartupError, match=named) as caught:
        load(folders[architecture], overrides)
    assert "\n" not in str(caught.value)


def test_a_window_that_hides_nothing_is_accepted(folders):
    assert_matches(load(folders["Mixtral"], {"sliding_window": 100}, context_length=100), random_model("Mixtral"))
    assert_matches(load(folders["Qwen3"], {"sliding_window": 4}), random_model("Qwen3"))


if __name__ == "__main__":
    run_tests(__file__)
