"""V3.2 inside a worker: the rounding rules, another geometry, and what loading accepts."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from finback.errors import StartupError
from finback.messages.requests import LogprobParams
from finback.models import family
from finback.models.deepseek_v32.config import read_hf_config
from finback.worker.checkpoint import open_weights
from finback.worker.device import measure_pages
from finback_kernels.formats import Format
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import DEVICES, Driver, tiny_config
from support.v32 import CASES, FOLDER, MODEL, RULES, assert_within

register_cpu_ci(est_time=10)
register_cuda_ci(est_time=30)

CPU = torch.device("cpu")
SETTINGS = json.loads((FOLDER / "model" / "config.json").read_text())
ODD = SETTINGS | {
    "hidden_size": 160,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "n_routed_experts": 9,
    "n_shared_experts": 2,
    "n_group": 3,
    "num_experts_per_tok": 3,
    "norm_topk_prob": False,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 96,
    "kv_lora_rank": 160,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 32,
    "v_head_dim": 96,
    "index_n_heads": 24,
    "index_head_dim": 64,
    "index_topk": 11,
    "rope_scaling": SETTINGS["rope_scaling"] | {"mscale": 0.7, "mscale_all_dim": 0.7},
}


def load(config, **options):
    with open_weights(config) as weights:
        return family.load(config, weights, CPU, **options)[0]


def prompt_errors(driver, field):
    """For the golden ids of every case, run as one prompt."""
    errors = []
    for case in CASES.values():
        expected = case[field] if field else case
        (sequence,) = driver.generate([case["input_ids"] + case["greedy_ids"]], 1, LogprobParams(prompt_from=1))
        actual = [entry.logprob for entry in sequence.prompt_logprobs]
        errors.append(np.subtract(actual, expected["prompt_logprobs"] + expected["greedy_logprobs"]))
    return np.concatenate(errors)


def test_float32_with_the_references_cache_rounding(monkeypatch):
    rounded = Format.round  # Q8 is the quantiser of the linear maps' inputs alone
    monkeypatch.setattr(Format, "round", lambda self, x, on=True: rounded(self, x, on and self is not Format.Q8))
    config = tiny_config(**MODEL)
    errors = prompt_errors(Driver(config, load(config, quantize=True)), "cache_quant")
    print(assert_within(errors, RULES["exact_cache_quant"]["main"], "cache rounding"))


@pytest.mark.parametrize("device", DEVICES)
def test_lossy_rule_in_prefill_and_in_forced_decode_steps(device):
    graphs = {"cuda_graph_bs_decode": [8], "cuda_graph_bs_prefill": [256]} if device == "cuda" else {}
    driver = Driver(tiny_config(device, **MODEL, dtype="bfloat16", max_running_requests=8, **graphs))
    limits = RULES["quantized_activations"]["main"]
    print(assert_within(prompt_errors(driver, None), limits, "prefill"))

    sequences = [
        driver.start(case["input_ids"], LogprobParams(token_ids=tuple(case["greedy_ids"]))) for case in CASES.values()
    ]
    driver.prefill(sequences)
    for sequence, case in zip(sequences, CASES.values(), strict=True):
        sequence.ids += case["greedy_ids"]
    driver.decode(sequences, 15)
    actual = [
        [entry.token_ids_logprobs[step] for step, entry in enumerate(sequence.output_logprobs)]
        for sequence in sequences
    ]
    errors = np.subtract(actual, [case["greedy_logprobs"] for case in CASES.values()])
    print(assert_within(errors[:, 1:].flatten(), limits, "decode"))
    assert driver.runner.step_counts["decode_graph" if graphs else "decode_eager"] == 15


def test_a_token_takes_770_bytes_of_cache_in_each_layer():
    model = load(tiny_config(**MODEL, dtype="bfloat16", load_format="dummy"))
    assert measure_pages(model, 1).main == 770 * SETTINGS["num_hidden_layers"]


def write_checkpoint(model, folder):
    """Fills transformers' model with random weights, and writes them in FP8 under scales of any mantissa."""
    stored = {}

    def fill(name, weight):
        if weight.ndim == 1:
            weight.normal_(0 if "bias" in name else 1, 0.2)
        elif any(part in name for part in ("embed_tokens", "lm_head", "gate.weight", "weights_proj")):
            weight.normal_(0, weight.shape[1] ** -0.5)
        else:
            scales = (torch.rand([-(-size // 128) for size in weight.shape]) + 0.5) * weight.shape[1] ** -0.5 / 80
            stored[name], stored[f"{name}_scale_inv"] = (torch.randn_like(weight) * 80).to(torch.float8_e4m3fn), scales
            weight.copy_(stored[name].float() * scales.kron(torch.ones(128, 128))[: len(weight), : weight.shape[1]])
        stored.setdefault(name, weight)

    for name, tensor in model.state_dict().items():
        experts, _, kind = name.rpartition(".")
        if not experts.endswith(".experts"):
            fill(name, tensor)
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                fill(f"{experts}.{index}.{part}.weight", weight)
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(ODD))


def test_other_sizes_match_transformers(tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    settings = json.loads(json.dumps(ODD | {"quantization_config": None}))
    reference = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32).eval()
    write_checkpoint(reference, tmp_path)
    driver = Driver(tiny_config(model_path=str(tmp_path), skip_tokenizer_init=True))
    prompt = driver.random_ids(40)
    (sequence,) = driver.generate([prompt], 4, LogprobParams(prompt_from=1), chunk=17)
    ids = torch.tensor(prompt + sequence.token_ids)
    with torch.no_grad():
        expected = reference(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    actual = [entry.logprob for entry in sequence.prompt_logprobs + sequence.output_logprobs]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": None}, "quantization_config"),
        ({"rope_scaling": SETTINGS["rope_scaling"] | {"type": "linear"}}, "rope_scaling"),
        ({"rope_scaling": SETTINGS["rope_scaling"] | {"mscale": 0.5}}, "mscale"),
        ({"index_head_dim": 96}, "index_head_dim"),
        ({"n_group": 3}, "n_group"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        read_hf_config(SETTINGS | change)


if __name__ == "__main__":
    run_tests(__file__)
