"""DeepSeek-V4 in one process: rounding in decode, withdrawn tokens, other geometries and bad input."""

import json
from array import array
from pathlib import Path

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from finback.bench.presets import PRESETS
from finback.config import resolve_config
from finback.errors import StartupError
from finback.messages.requests import LogprobParams
from finback.models.allocator import Allocator
from finback.models.deepseek_v4.config import FP8_BLOCK
from finback.models.family import load
from finback.models.quantized import fp8
from finback.models.slots import Slots
from finback.models.weights import Stored
from finback.parallel.groups import ALONE, Share
from finback.tokenizer.chat import load_chat_encoder
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import Chat, Turn
from finback.worker.checkpoint import open_checkpoint
from finback.worker.device import measure_pages
from finback.worker.dummy import DummyWeights
from finback.worker.worker import load_model
from finback_kernels.formats import from_e2m1, from_e4m3, from_e8m0
from support.oracle import assert_exact
from support.programs import report_of
from support.ranks import Prompt, assert_equal_collectives, assert_matches_one_rank, run_ranks
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import Driver, tiny_config
from support.server import TINY_V41
from support.v4 import V4

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=45)

CPU = torch.device("cpu")
# Several heads in a group, two layers of each compressed kind, and FP8 blocks that are ragged or that two ranks cut.
SIZES = {
    "num_hidden_layers": 5,
    "compress_ratios": [128, 4, 0, 4, 128],
    "num_hash_layers": 2,
    "num_nextn_predict_layers": 0,
    "hidden_size": 160,
    "num_attention_heads": 6,
    "o_groups": 2,
    "head_dim": 96,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 96,
    "o_lora_rank": 96,
    "index_head_dim": 64,
    "index_n_heads": 24,
    "index_topk": 7,
    "sliding_window": 20,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 192,
    "vocab_size": 101,
}


def v4_config(device="cpu", **flags):
    return tiny_config(device, **{"model_path": V4.folder, "page_size": None, **flags})


def logprobs_of(entries):
    return [entry.logprob for entry in entries]


@pytest.mark.parametrize(
    ("device", "lengths"),
    [("cpu", (1, 31, 33, 120)), pytest.param("cuda", tuple(V4.cases), marks=pytest.mark.gpu)],
)
def test_lossy_rule_with_every_token_forced_through_decode(device, lengths):
    graphs = {"cuda_graph_bs_decode": [8]} if device == "cuda" else {}
    driver = Driver(v4_config(device, dtype="bfloat16", max_running_requests=8, chunked_prefill_size=8, **graphs))
    sequences = {
        length: driver.start(V4.sequence(length)[:1], LogprobParams(token_ids=tuple(range(512)))) for length in lengths
    }
    for length, sequence in sequences.items():
        sequence.ids = V4.sequence(length)
    while running := [each for each in sequences.values() if each.request.length < len(each.ids) - 1]:
        driver.decode(running, 1)
    V4.assert_lossy(
        {
            length: [
                entry.token_ids_logprobs[token] for entry, token in zip(each.output_logprobs, each.ids[1:], strict=True)
            ]
            for length, each in sequences.items()
        }
    )
    assert driver.runner.step_counts["decode_graph" if graphs else "decode_eager"] == max(lengths) + 14


@pytest.mark.parametrize("start", [35, 123])
def test_the_most_tokens_that_may_be_withdrawn_leave_no_trace(start):
    """Wrong tokens complete entries of both kinds and, from 123, reach into the next page."""
    driver, ids = Driver(v4_config()), V4.sequence(129)
    count = driver.config.model.max_rewind
    sequence = driver.start(ids[:start] + driver.random_ids(count) + ids[start + count :], LogprobParams(prompt_from=1))
    first = driver.batch.plan([(sequence.request, start)])
    driver.launch_plan([sequence], first)
    driver.launch((sequence, count))
    driver.collect()
    request, sequence.prompt_logprobs = sequence.request, []
    request.running.request.tokens, request.length = array("i", ids), start
    plan = driver.batch.plan([(request, len(ids) - start)])
    admit = msgspec.structs.replace(first.admits[0], length=start)
    driver.launch_plan([sequence], msgspec.structs.replace(plan, admits=[admit]))
    driver.collect()
    assert_exact(logprobs_of(sequence.prompt_logprobs), V4.logprobs(129)[start:], "after the withdrawal")


class RandomWeights(DummyWeights):
    """Keeps what is read, with gains and biases that matter."""

    def __init__(self):
        super().__init__(0)
        self.tensors = {}

    def read(self, name, shape, stored, device, **options):
        tensor = super().read(name, shape, stored, device, **options)
        if stored in (Stored.GAIN, Stored.BIAS) or name.endswith(("ape", "sink", "base")):
            tensor = tensor + 0.3 * torch.randn(shape)
        types = {Stored.E4M3: torch.float8_e4m3fn, Stored.E2M1_PAIRS: torch.int8, Stored.E8M0: torch.float8_e8m0fnu}
        self.tensors[name] = tensor.view(types.get(stored, tensor.dtype))
        return tensor


def write_checkpoint(folder, settings, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def released_settings():
    return json.loads(Path(V4.folder, "config.json").read_text())


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    torch.manual_seed(0)
    weights = RandomWeights()
    load(v4_config(json_model_override_args=SIZES), weights, CPU)
    return write_checkpoint(tmp_path_factory.mktemp("packed"), released_settings() | SIZES, weights.tensors)


def dequantized(tensors):
    plain = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = name.replace(".scale", ".weight")
        codes, scales = tensors[weight].view(torch.uint8), from_e8m0(tensors[name].view(torch.uint8))
        is_fp4 = tensors[weight].dtype == torch.int8
        values, block = (from_e2m1(codes), (1, 32)) if is_fp4 else (from_e4m3(codes), (128, 128))
        plain[weight] = values * torch.kron(scales, torch.ones(block))[: len(values), : values.shape[1]]
        del plain[name]
    return plain


def test_other_sizes_match_transformers(other, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.17")
    settings = {key: value for key, value in (released_settings() | SIZES).items() if key != "quantization_config"}
    write_checkpoint(tmp_path, settings, dequantized(load_file(Path(other, "model.safetensors"))))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    driver = Driver(v4_config(model_path=other))
    prompt = driver.random_ids(251)
    (sequence,) = driver.generate([prompt], 8, LogprobParams(prompt_from=1), chunk=67)
    ids = torch.tensor(prompt + sequence.token_ids)
    with torch.no_grad():
        expected = reference(ids[None, :-1]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    assert_exact(logprobs_of(sequence.prompt_logprobs + sequence.output_logprobs), expected, "against transformers")


@pytest.mark.parametrize("axis", [0, 1])
def test_a_share_may_cut_through_fp8_blocks(other, axis):
    name, slots = "layers.0.attn.wo_a", Slots()
    with open_checkpoint(Path(other)) as weights:
        root = Allocator(weights, slots, CPU, torch.float32, ALONE, quantize=False).encoded(fp8(FP8_BLOCK))
        shares = [root.split(Share(i, 3), axis).dequantized(name, 192, 288) for i in range(3)]
        slots.fill(weights, CPU)
    expected = dequantized(load_file(Path(other, "model.safetensors")))[f"{name}.weight"]
    assert torch.equal(torch.cat(shares, axis), expected)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"tp_size": 2}, {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2}])
def test_other_sizes_over_ranks(other, flags):
    config, prompt = v4_config(model_path=other, **flags), Prompt(0, 41, scored=True)
    reports = run_ranks(config, [{prompt: 30}, {prompt: 11}, {prompt: 1}])
    assert_matches_one_rank(config, reports)
    assert_equal_collectives(reports)


def test_cache_sizes_at_the_real_widths():
    settings = PRESETS["v4-slice"].settings | {"hidden_size": 32, "n_routed_experts": 6, "moe_intermediate_size": 32}
    small = {"vocab_size": 8, "num_attention_heads": 1, "o_groups": 1, "q_lora_rank": 32, "o_lora_rank": 32}
    model = load_model(v4_config(dtype="bfloat16", load_format="dummy", json_model_override_args=settings | small))
    page_bytes = measure_pages(model, 128)
    assert page_bytes.main / 128 == 21 * (528 + 68) / 4 + 20 * 528 / 128 == 3211.5
    assert page_bytes.window == 43 * 128 * 528 + 16 * (21 * 10_240 + 20 * 4096)


@pytest.mark.slow
def test_the_gpu_path_is_warmed_up_and_within_its_reserve_at_the_real_widths():
    pytest.importorskip("triton")
    settings = PRESETS["v4-slice"].settings | {"num_hidden_layers": 4}
    flags = json.dumps({"model_path": V4.folder, "page_size": 128, "json_model_override_args": settings})
    report = report_of("dry_run", flags)
    assert report["missed"] == [] and max(report["chunk_peak_bytes"]) <= report["reserved_bytes"], report


def test_chats_use_v4s_own_encoding():
    pytest.importorskip("deepseek_recipe")
    chat, texts = Chat(turns=[Turn("system", "Be brief"), Turn("user", "Hi")]), []
    for config in (v4_config(tokenizer_path=TINY_V41), tiny_config()):
        codec = Codec(Path(config.tokenizer_folder))
        ids = load_chat_encoder(config, codec).encode(chat).input_ids
        texts.append(codec.tokenizer.decode(ids, skip_special_tokens=False))
    assert texts[0] == texts[1].replace("<｜System｜>", "") != texts[1]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"page_size": 64}, "--page-size 64 .* from 128"),
        ({"enable_decoder_swa_bounded_replay": True}, "--enable-decoder-swa-bounded-replay"),
        ({"enable_encoder_swa_bounded_replay": True}, "--enable-encoder-swa-bounded-replay"),
    ],
)
def test_a_flag_that_v4_cannot_honour_is_refused(flags, named):
    with pytest.raises(StartupError, match=named):
        resolve_config(model_path=V4.folder, **flags)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"compress_ratios": [0, 2, 128]}, "compress_ratios"),
        ({"compress_ratios": [0, 4]}, "compress_ratios"),
        ({"expert_dtype": "int4"}, "expert_dtype"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"index_head_dim": 96}, "index_head_dim"),
        ({"quantization_config": {"weight_block_size": [32, 32]}}, "weight_block_size"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "original_max_position_embeddings": 9}}, "rope_scaling"),
        ({"num_hash_layers": 2}, "layers.1.ffn.gate.tid2eid is missing"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(StartupError, match=named):
        load_model(v4_config(json_model_override_args=change))


@pytest.mark.parametrize("row", [[0, 6], [-1, 2], [3, 3]])
def test_a_bad_hash_table_is_refused(other, tmp_path, row):
    tensors = load_file(Path(other, "model.safetensors"))
    tensors["layers.0.ffn.gate.tid2eid"][7] = torch.tensor(row)
    with pytest.raises(StartupError, match=r"layers\.0\.ffn\.gate\.tid2eid"):
        load_model(v4_config(model_path=write_checkpoint(tmp_path, released_settings() | SIZES, tensors)))


if __name__ == "__main__":
    run_tests(__file__)
