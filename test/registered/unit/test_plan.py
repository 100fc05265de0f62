"""`finback plan` against what a GPU measured, and its verdicts."""

import json
import re
import shlex
from pathlib import Path

import pytest

from finback.bench.presets import PRESETS, V41_VISION
from finback.config.mega_buffer import buffer_bytes
from finback.planning.command import DOES_NOT_FIT, main
from finback_kernels.libraries.entries import FLASH_MLA, HC_GEMM, MEGA_MOE, MQA_LOGITS, MXFP8
from support.cards import WITHOUT_WGMMA
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=10)

# Each release is a preset with all its experts, layers and Engram rows.
RELEASES = {
    "DeepSeek-V4.1-Flash": PRESETS["v41-slice"].settings
    | V41_VISION
    | {"n_routed_experts": 384, "dspark_n_routed_experts": 128}
    | {"engram_vocab_size": 16_000_000, "engram_num_embeddings": [384_006_168, 384_016_682]},
    "DeepSeek-V4-Flash-0731": PRESETS["v4-0731-slice"].settings | {"n_routed_experts": 256},
    "DeepSeek-V4-Flash": PRESETS["v4-slice"].settings | {"n_routed_experts": 256},
    "DeepSeek-V3.2": PRESETS["v32-slice"].settings | {"n_routed_experts": 256, "num_hidden_layers": 61},
}


@pytest.fixture
def preset(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["v41-slice"].settings))
    return tmp_path


@pytest.fixture
def plan(capsys):
    def run(model, line):
        status = main(["--model", str(model), "--json", *shlex.split(line)])
        report = json.loads(capsys.readouterr().out)
        assert status == (0 if report["fits"] else DOES_NOT_FIT)
        return report

    return run


def test_the_slice_is_within_5_percent_of_an_h100s_figures(preset, plan):
    """They are the `memory` of `finback bench model --preset v41-slice --json`, whose peak leaves out the driver."""
    buckets = "--cuda-graph-bs-decode 1 2 4 8 16 24 32 48 64 96 128 192 256"  # those of that run
    buckets += " --cuda-graph-bs-prefill 16 32 64 128 192 256 384 512 768 1024 1536 2048 3072 4096 6144 8192"
    report = plan(preset, f"--gpu H100 {buckets}")
    assert report["fits"] and report["token_capacity"] == pytest.approx(20_108_160, rel=0.05)
    assert report["weight_bytes"] + report["engram_bytes"] == pytest.approx(47_155_668_432, rel=0.05)
    assert report["cache_bytes"] == pytest.approx(26_385_238_400, rel=0.05)
    assert report["graph_bytes"] == pytest.approx(3_718_250_496, rel=0.05)
    assert report["total_bytes"] - report["system_bytes"] == pytest.approx(80_700_506_112, rel=0.05)


def test_the_default_graphs_are_within_5_percent_of_an_h200s(preset, plan):
    report = plan(preset, "--gpu H200 --max-total-tokens 600000")
    assert report["graph_bytes"] == pytest.approx(4.00e9, rel=0.05)


def test_tables_go_to_the_host_only_if_they_must_and_may(tmp_path, plan, monkeypatch, caplog):
    settings = RELEASES["DeepSeek-V4.1-Flash"] | {"num_hidden_layers": 3, "n_routed_experts": 8}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    monkeypatch.setenv("SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE", "1")
    lines = ("--gpu h200", "--gpu h100", """--gpu h100 --engram-config '{"placement": "gpu"}'""")
    roomy, tight, forced = (plan(tmp_path, line) for line in lines)
    assert roomy["fits"] and (roomy["engram_bytes"], roomy["host_engram_bytes"]) == (384_006_168 * 264, 0)
    assert tight["fits"] and (tight["engram_bytes"], tight["host_engram_bytes"]) == (0, roomy["engram_bytes"])
    assert not forced["fits"] and forced["remedy"] == {"engram_config": {"placement": "cpu"}}
    assert caplog.text.count("ENGRAM_HOST_TABLE; pass --engram-config") == len(lines)


def test_ranks_divide_the_weights_and_a_node_holds_engram_once(plan):
    lines = ("", "--tp 2", """--tp 2 --engram-config '{"placement": "cpu"}'""", "--speculative-algorithm DSPARK")
    one, two, hosted, drafting = (plan(TINY_V41, f"--gpu h200 {line}") for line in lines)
    assert one["weight_bytes"] / 2 < two["weight_bytes"] < one["weight_bytes"] < drafting["weight_bytes"]
    assert two["engram_bytes"] == pytest.approx(one["engram_bytes"] / 2, rel=0.01)
    assert (hosted["engram_bytes"], hosted["host_engram_bytes"]) == (0, one["engram_bytes"])
    assert hosted["weight_bytes"] == two["weight_bytes"]


@pytest.mark.parametrize("name", ["v4-tiny", "v4-dspark-tiny", "v32-tiny"])
def test_every_family_can_be_planned_with_its_drafter(plan, name):
    algorithm = "DSPARK" if "dspark" in name else "EAGLE"
    report = plan(TINY_V41.replace("v41-tiny", name), f"--gpu h100 --tp 2 --speculative-algorithm {algorithm}")
    assert report["fits"] and report["weight_bytes"] > 0


def test_weights_are_counted_in_each_cards_layout(tmp_path, plan):
    """Blocks have a byte of scale for every 32 values, though V3.2's checkpoint has float32 scales."""
    weights = []
    for num_experts in (8, 16):
        settings = RELEASES["DeepSeek-V3.2"] | {"num_hidden_layers": 4, "n_routed_experts": num_experts}
        (tmp_path / "config.json").write_text(json.dumps(settings | {"n_group": 1, "topk_group": 1}))
        weights.append({gpu: plan(tmp_path, f"--gpu {gpu}")["weight_bytes"] for gpu in ("h20", "b200", "a100")})
    hopper, blackwell, ampere = ((weights[1][gpu] - weights[0][gpu]) / (8 * 3 * 7168 * 2048) for gpu in weights[0])
    assert blackwell == ampere == pytest.approx(1 + 1 / 32, abs=0.001) and hopper < 1.01


@pytest.mark.parametrize(
    ("sizes", "num_bytes"),
    [
        ((2, 384, 9600, 6, 5120, 2304), 2_476_598_144),
        ((8, 384, 16_384, 6, 5120, 2304), 10_584_082_304),
        ((8, 384, 8192, 6, 7168, 3072), 8_197_844_864),
        ((4, 384, 2048, 6, 5120, 2304), 456_182_144),
        ((4, 256, 5760, 6, 4096, 2048), 372_324_224),
        ((4, 128, 3840, 3, 5120, 2304), 269_174_144),
    ],
)
def test_deep_gemms_buffer_is_as_large_as_the_library_says(sizes, num_bytes):
    """The figures are `get_symm_buffer_size_for_mega_moe`'s in sgl-deep-gemm 0.2.5, for 146 SMs."""
    assert 0 <= buffer_bytes(*sizes) - num_bytes < 64 * 2**20


def test_deep_gemms_buffer_is_counted_where_it_serves(tmp_path, plan):
    def system_bytes(gpu, **changes):
        settings = RELEASES["DeepSeek-V4-Flash"] | {"num_hidden_layers": 1, "n_routed_experts": 16} | changes
        (tmp_path / "config.json").write_text(json.dumps(settings))
        line = "--tp 2 --attn-dp-size 2 --moe-a2a-backend megamoe --chunked-prefill-size 16384"
        return plan(tmp_path, f"--gpu {gpu} {line}")["system_bytes"]

    ours, own_buffer = system_bytes("h200"), 8192 * 4096 * (2 + 2 * 6)
    assert system_bytes("b200") == ours - own_buffer + buffer_bytes(2, 16, 8192, 6, 4096, 2048)
    assert system_bytes("b200", expert_dtype="fp8") == ours


def test_pipeline_stages_divide_the_weights_and_share_one_capacity(plan, capsys):
    whole, staged = (plan(TINY_V41, f"--gpu h100 --max-total-tokens 6400 {line}") for line in ("", "--pp 3"))
    weights, engram = ([stage[f"{part}_bytes"] for stage in staged["stages"]] for part in ("weight", "engram"))
    assert sum(weights) == pytest.approx(whole["weight_bytes"], rel=0.05) and max(weights) < sum(weights) / 2
    assert sum(engram) == whole["engram_bytes"] and not engram[2]
    assert {stage["token_capacity"] for stage in staged["stages"]} == {6400}
    assert staged["total_bytes"] == max(stage["total_bytes"] for stage in staged["stages"])
    main(["--model", TINY_V41, "--gpu", "h100", "--pp", "2", "--pp-layer-partition", "7,2"])
    assert re.search(r"PP 2; .*\n  layers of each stage +7 +2\n  weights +[\d.]+ +[\d.]+\n", capsys.readouterr().out)


@pytest.mark.slow
def test_the_documented_pipelines_fit_and_a_short_one_is_told_to_grow(tmp_path, plan):
    for name, size in (("DeepSeek-V4.1-Flash", ""), ("DeepSeek-V4-Flash-0731", "--gpu-memory-gib 48")):
        (tmp_path / "config.json").write_text(json.dumps(RELEASES[name]))
        assert plan(tmp_path, f"--gpu h100 {size} --speculative-algorithm DSPARK --pp-size 5")["fits"]
    assert plan(tmp_path, "--gpu-memory-gib 48 --pp-size 3")["remedy"]["pp_size"] == 4


def test_a_gpus_memory_can_be_given(plan):
    assert plan(TINY_V41, "--gpu a100 --gpu-memory-gib 40")["gpu_bytes"] == 40 * 2**30


GRAPHS = "--cuda-graph-backend-prefill breakable"
V41_LINE = f"--gpu gb300 --speculative-algorithm DSPARK {GRAPHS} --enable-decoder-swa-bounded-replay"
# The Triton kernels that serve an op only because nothing better does.
FALLBACKS = {"block_gemm", "attend", "latent_attention", "score_rows", "score_blocks", "select", "NCCL"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "line", "exchange"),
    [
        ("DeepSeek-V4.1-Flash", f"{V41_LINE} --tp 2 --attn-dp-size 2 --ep 2", MEGA_MOE),
        slow("DeepSeek-V4.1-Flash", f"{V41_LINE} --tp 4 --attn-dp-size 4 --ep 4", MEGA_MOE),
        slow("DeepSeek-V4-Flash", "--gpu b200 --speculative-algorithm EAGLE --tp 4 --attn-dp-size 4", MEGA_MOE),
        slow("DeepSeek-V3.2", "--gpu b200 --speculative-algorithm EAGLE --tp 8", "dispatch.cu"),
    ],
    ids=["v41-2", "v41-4", "v4-4", "v32-8"],
)
def test_no_op_of_a_reference_launch_has_the_slow_fallback(tmp_path, plan, monkeypatch, name, line, exchange):
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    (tmp_path / "config.json").write_text(json.dumps(RELEASES[name]))
    kernels = plan(tmp_path, f"{line} --moe-a2a-backend megamoe --kernels")["kernels"]
    names = {name for own in kernels.values() for name in own}
    assert names >= {exchange, FLASH_MLA, MQA_LOGITS, MXFP8, "scaled_gemm", "scaled_scores"}, kernels
    assert not names & FALLBACKS and {name for name in names if name.endswith(".cu")} <= WITHOUT_WGMMA, kernels
    assert "mix_coefficients" not in kernels or HC_GEMM in kernels["mix_coefficients"]


@pytest.mark.slow
def test_a_dry_run_names_the_fallbacks_of_a_card_that_has_them(preset, plan, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    kernels = plan(preset, "--gpu a100 --tp 8 --moe-a2a-backend megamoe --kernels")["kernels"]
    assert {name for own in kernels.values() for name in own} >= FALLBACKS - {"block_gemm", "latent_attention"}


def test_a_dense_model_takes_two_bytes_a_value(tmp_path, plan):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 8}
    settings = {"architectures": ["LlamaForCausalLM"], "vocab_size": 1000, "max_position_embeddings": 64, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    report = plan(tmp_path, "--gpu h100 --max-total-tokens 16000")
    assert report["weight_bytes"] == pytest.approx(2 * 1024 * (2 * 1000 + 2 * (4 * 1024 + 3 * 2048)), rel=0.01)
    assert report["cache_bytes"] == (16_000 + 16) * 2 * 2 * 1024 * 2


@pytest.mark.parametrize(
    ("line", "problem", "remedy"),
    [
        ("--gpu h100 --mem-fraction-static 0.99", "too little for graphs", "without --mem-fraction-static"),
        ("--gpu-memory-gib 53 --chunked-prefill-size 8192", "no memory is left", "with --chunked-prefill-size 2048"),
        ("--gpu-memory-gib 40", "weights alone", "with --tp-size 2"),
    ],
)
def test_a_launch_that_does_not_fit_gets_a_remedy_that_does(preset, capsys, line, problem, remedy):
    assert main(["--model", str(preset), *line.split()]) == DOES_NOT_FIT
    verdict, advice = capsys.readouterr().out.splitlines()[-2:]
    assert problem in verdict and advice.startswith(f"It would fit {remedy},")
    if remedy.startswith("with "):
        assert main(["--model", str(preset), *line.split(), *remedy.split()[1:]]) == 0


def test_a_chunk_that_is_not_given_shrinks_to_fit(preset, plan, capsys):
    chosen = plan(preset, "--gpu-memory-gib 53")
    assert chosen["fits"] and chosen == plan(preset, "--gpu-memory-gib 53 --chunked-prefill-size 4096")
    main(["--model", str(preset), "--gpu-memory-gib", "53"])
    assert (
        "Chunks of 8192 tokens do not fit on these GPUs, so --chunked-prefill-size is 4096." in capsys.readouterr().out
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_the_documented_launch_lines_fit_as_stated(name, tmp_path, plan):
    (tmp_path / "config.json").write_text(json.dumps(RELEASES[name]))
    section = (Path(__file__).parents[3] / "docs/launching.md").read_text().split(f"### {name}\n")[1].split("###")[0]
    common = re.search(r"finback serve --model-path MODEL (.*) FLAGS", section)[1]
    rows = re.findall(r"^\| (\d) (\w+) \| `(.*)` \| (.*) \|$", section, re.MULTILINE)
    planned = []
    for count, gpu, flags, _ in rows:
        report = plan(tmp_path, f"--gpu {gpu} {common} {flags}")
        assert report["fits"] and flags.split()[:2] == ["--tp", count], (gpu, flags)
        weights, engram, hosted, cache = (
            f"{report[f'{part}_bytes'] / 2**30:.1f}" for part in ("weight", "engram", "host_engram", "cache")
        )
        tables = f"{hosted} on the host" if float(hosted) else engram if float(engram) else "none"
        planned.append(f"{weights} | {tables} | {cache} | {report['token_capacity'] / 1e6:.2f} M")
    assert rows and planned == [figures for *_, figures in rows]


if __name__ == "__main__":
    run_tests(__file__)
