"""Launch lines as SGLang's users have them, on the command line and in a file."""

import json
import logging
import shlex

import pytest

from finback.config import resolve_config
from finback.config.parsing import parse_flags
from finback.entrypoints.command_line import read_command_line
from finback.errors import StartupError
from support.register import register_cpu_ci, run_tests
from support.releases import MANIFESTS
from support.server import TINY_V41

register_cpu_ci(est_time=5)

FILE = """\
# café
served-model-name: 1.10
tp: 2
mem_frac: 0.85
random-seed: 7
--enable-metrics: yes
disable-radix-cache: false
trust-remote-code: true
enable-lora: false
context-length: null
no-enable-decoder-swa-bounded-replay: true
cuda-graph-bs-decode: [1, 8]
cuda-graph-bs-prefill: 64
engram-config: '{"placement": "cpu"}'
json-model-override-args:
  rms_norm_eps: 1e-6
"""
LINE = """--served-model-name 1.10 --tp-size 2 --mem-fraction-static 0.85 --random-seed 7 --enable-metrics
--no-enable-decoder-swa-bounded-replay --cuda-graph-bs-decode 1 8 --cuda-graph-bs-prefill 64
--engram-config '{"placement": "cpu"}' --json-model-override-args '{"rms_norm_eps": 1e-6}'"""


def flags(line):
    return parse_flags(read_command_line(shlex.split(line)))


def launch(line):
    return resolve_config(**read_command_line(["--model", TINY_V41, "--device", "cuda", *shlex.split(line)]))


def test_the_line_of_sglangs_v41_test(caplog):
    caplog.set_level(logging.INFO, "finback")
    config = launch("""--tp 2 --ep-size 2 --speculative-algorithm DSPARK --speculative-dspark-block-size 5
        --cuda-graph-backend-prefill breakable --cuda-graph-max-bs-prefill 8192 --cuda-graph-max-seq-len-prefill 16384
        --engram-config '{"placement": "cpu"}' --reasoning-parser auto --tool-call-parser auto
        --disable-flashinfer-autotune --kv-cache-dtype fp8_e4m3 --quantization fp8""")
    assert (config.tp_size, config.ep_size, config.verify_width, config.engram_placement) == (2, 2, 6, "cpu")
    assert (config.cuda_graph_bs_prefill[-1], config.reasoning_parser, config.tool_call_parser) == (
        8192,
        "auto",
        "auto",
    )
    assert caplog.messages == ["--disable-flashinfer-autotune changes nothing in finback"]


@pytest.mark.parametrize(
    ("older", "backend"),
    [("--moe-a2a-backend deepep", "megamoe"), ("--enable-deepep-moe", "megamoe"), ("--enable-ep-moe", "none")],
)
def test_other_ways_to_ask_for_expert_parallelism(older, backend):
    config = launch(f"--tp 2 --dp 2 --enable-dp-attention --deepep-mode auto {older}")
    assert (config.attn_dp_size, config.ep_size, config.moe_a2a_backend) == (2, 2, backend)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--a=hush", "--a could be .*--admin-api-key, "),
        ("--encoder-urls a b", "--encoder-urls; it has no separate server for the image tower"),
        ("--rl-on-policy-target fsdp", "--rl-on-policy-target; it has no"),
        ("--kv-cache-dtype bf16", "--kv-cache-dtype bf16 for DeepseekV41"),
        ("--kv-cache-dtype fp8_e4m3 --dtype float32", "--kv-cache-dtype fp8_e4m3 .*float32"),
        ("--quantization awq", "--quantization awq"),
        ("""--quantization fp8 --json-model-override-args '{"quantization_config": null}'""", "--quantization fp8"),
        ("--tool-call-parser qwen25", "--tool-call-parser qwen25; use auto"),
        ("--tensor-paralel-size 2", "did you mean --tensor-parallel-size"),
        ("--tp_size 2", "did you mean --tp-size"),
        ("--trust-remote-code /models/fin", "/models/fin follows no flag"),
        ("--served-model-name a b", "b follows no flag"),
        ("--cpu-offload-gb 0.5", "it has no weight offloading"),
        ("--enable-pd-role-switch", "it has no way to change a server's role"),
        ("--lora-path a", "it has no LoRA"),
        ("--disaggregation-transfer-backend mori", "use mooncake, nixl"),
        ("--ssl-keyfile-password hush", "--ssl-keyfile-password needs --ssl-certfile"),
        ("--api-kye hush", "did you mean --api-key"),
        ("-tp 2", "did you mean --tp"),
        ("--allowed-origins example.com", "--allowed-origins cannot be"),
        ("--config /no/such.yaml", "cannot read --config /no/such.yaml"),
    ],
)
def test_refusals(line, words):
    with pytest.raises(StartupError, match=words) as refusal:
        launch(line)
    assert "hush" not in str(refusal.value)


def test_all_refused_flags_are_named_at_once(tmp_path):
    (tmp_path / "flags.yaml").write_text("enable-hisparse: true\nport: http\nmax-model-len: 9")
    line = f"""--enable-lora --lora-paths a b --config {tmp_path}/flags.yaml --dtype half --page-sise 16 --tp 2
        --dcp-size 2 --speculative-algorithm EAGLE --speculative-eagle-topk 4 --context-length"""
    with pytest.raises(StartupError, match=r"^10 flags are refused: [^\n]*$") as refusal:
        flags(line)
    named = "enable-hisparse port max-model-len enable-lora lora-paths dtype page-sise dcp-size speculative-eagle-topk"
    assert all(f"--{name}" in str(refusal.value) for name in (*named.split(), "context-length"))
    with pytest.raises(StartupError, match=r"2 flags .*--enable-lora.*--tp-size"):
        parse_flags({"enable_lora": True, "tp_size": 0})


def test_flags_that_are_harmless_or_say_off(caplog):
    caplog.set_level(logging.INFO, "finback")
    line = """--nccl-port 29500 --cpu-offload-gb 0 --dcp-size 1 --attn-cp-size 1 --disaggregation-ib-device mlx5_0
        --hicache-io-backend direct
        --eplb-algorithm deepseek --ep-dispatch-algorithm static --offload-group-size -1 --numa-node 0 1"""
    assert flags(line) == flags("")
    assert len(caplog.messages) == line.count("--")
    assert flags("--speculative-algorithm NONE --enable-metrics=false --no-enable-tf32-matmul") == flags("")
    assert parse_flags({"lora_paths": [], "enable_memory_saver": False, "dcp_size": 1, "nccl_port": 1}) == flags("")


def test_other_ways_to_say_the_same():
    assert flags("/models/fin --max-running 4 --trust-remote") == flags("--model /models/fin --max-running-requests 4")
    assert flags("--disable-decoder-bounded-replay") == flags("--no-enable-decoder-swa-bounded-replay")
    assert flags("--enable-metrics true --chunked-prefill-size -1").chunked_prefill_size == -1


LOOKALIKES = """--cp-size --sp-size --max-num-seqs --max-model-len --enable-prefix-caching --enable-radix-cache
--min-total-tokens --disable-metrics --enable-cuda-graph --disable-log-requests --enable-chunked-prefill --block-size
--enable-custom-all-reduce --speculative-config --num-speculative-tokens --lora-modules --fp6-gemm-backend"""


@pytest.mark.parametrize("flag", LOOKALIKES.split())
def test_a_flag_of_another_meaning_is_never_suggested(flag):
    with pytest.raises(StartupError, match=f"{flag}; remove it"):
        flags(f"{flag} 2")


MTP = "--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1"
DSPARK = "--speculative-algorithm DSPARK --speculative-dspark-block-size"
NODES = "--node-rank 0 --dist-init-addr 127.0.0.1:20000 --nnodes"
# By model: the layouts that SGLang's cookbooks give for NVIDIA GPUs.
COOKBOOK_LAYOUTS = {
    "deepseek-v4.1-flash": [
        *(f"--tp {size} --ep-size {size} {DSPARK} 5" for size in (4, 8)),
        *(f"--tensor-parallel-size {size} --expert-parallel-size 1 {DSPARK} 5" for size in (2, 4, 8)),
        f"--tp 8 --ep-size 8 --dp-size 8 --enable-dp-attention --enable-dp-lm-head {DSPARK} 5",
        "--tp 2 --data-parallel-size 2 --enable-dp-attention --moe-a2a-backend megamoe --disable-prefill-cuda-graph",
        "--tp 4 --context-length 1048576 --enable-decoder-swa-bounded-replay --cuda-graph-backend-prefill breakable",
    ],
    "deepseek-v4-flash": [
        *(f"--tp {size} {MTP} --speculative-num-draft-tokens 4" for size in (2, 4, 8)),
        *(f"--tp 4 --attn-dp-size 4 --moe-a2a-backend {name} {MTP}" for name in ("deepep", "megamoe")),
    ],
    "deepseek-v4-flash-0731": [
        *(f"--tp {size} --speculative-algorithm DSPARK" for size in (2, 4, 8)),
        "--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep",
        f"--tp 8 {DSPARK} 6 --speculative-num-steps 1 --speculative-num-draft-tokens 7 --speculative-eagle-topk 1",
    ],
    "deepseek-v4-pro": [
        *(f"--tp {size} {MTP}" for size in (4, 8, f"8 {NODES} 2", f"16 {NODES} 2")),
        f"--tp 8 --attn-dp-size 8 {MTP}",
        *(f"--tp {size} --dp {size} --enable-dp-attention --moe-a2a-backend megamoe" for size in (4, 8)),
        f"--tp 8 --dp 8 --enable-dp-attention --moe-a2a-backend deepep {NODES} 2 {MTP} --speculative-num-steps 1",
        f"--tp 16 --dp 16 --enable-dp-attention --moe-a2a-backend deepep {NODES} 2 {MTP}",
    ],
}
# The other flags of those lines, together.
COOKBOOK_TUNING = """--trust-remote-code --host 0.0.0.0 --port 30000 --served-model-name deepseek --page-size 256
--reasoning-parser auto --tool-call-parser auto --attention-backend dsv4 --dsv4-attn-backend trtllm --kv-cache-dtype
fp8_e4m3 --moe-runner-backend flashinfer_trtllm_routed --disable-flashinfer-autotune --enable-nvidia-megakernel
--enable-w4a4-mxfp4-megamoe --enable-deepseek-v4-fp4-indexer --deepep-config '{"normal_dispatch": {"num_sms": 96}}'
--mem-fraction-static 0.835 --swa-full-tokens-ratio 0.075 --swa-prefix-tails 4096 --chunked-prefill-size 65536
--max-running-requests 32 --cuda-graph-max-bs-decode 544 --tokenizer-worker-num 8 --tokenizer-backend fastokens
--enable-prefill-delayer --prefill-decode-interval 16 --schedule-policy shortest-prefill-first --stream-interval 60
--scheduler-recv-interval 30 --load-balance-method total_tokens --enable-dp-attention-local-control-broadcast
--moe-dense-tp-size 1 --startup-weight-load-mode serial --weight-loader-prefetch-checkpoints --skip-server-warmup
--model-loader-extra-config '{"num_threads": 8}' --watchdog-timeout 1000000"""


@pytest.mark.parametrize(
    ("model", "layout"), [(model, layout) for model, layouts in COOKBOOK_LAYOUTS.items() for layout in layouts]
)
def test_the_cookbooks_lines(model, layout):
    line = f"--model-path {MANIFESTS / model} --load-format dummy {layout} {COOKBOOK_TUNING}"
    tp_size = flags(line).tp_size
    if not (MANIFESTS / model).exists():
        pytest.skip("the flags are accepted, but the released config is not here to check them against")
    assert launch(line).tp_size == tp_size > 1


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ("--enable-lmcache --enable-hierarchical-cache --hicache-ratio 2", "cache outside the GPU"),
        ("--enable-unified-cache-external-linker --unified-cache-external-linker-backend mooncake", "cache outside"),
        ("--enable-prefill-cp --cp-strategy interleave", "context parallelism"),
        ("--enable-hisparse --disable-radix-cache", "cache outside the GPU"),
        ("--load-publish-endpoint auto", "socket for loads"),
    ],
)
def test_the_cookbooks_other_lines_are_refused_for_a_feature(line, feature):
    with pytest.raises(StartupError, match=f"^finback does not support {line.split()[0]}; it has no {feature}"):
        flags(f"{line} {COOKBOOK_TUNING}")


@pytest.mark.parametrize("key", [123456, ["hush"], object()])
def test_a_key_of_the_wrong_type_is_not_shown(key):
    with pytest.raises(StartupError, match=r"^--api-key must be text$"):
        parse_flags({"api_key": key})


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.replace("\n", " \r\n").encode("utf-8-sig"),
        f"---\n{FILE}---\n".encode("utf-16"),
        FILE.replace("\n  ", "\n\t").replace("tp: ", "tp:\xa0").replace("[1, 8]", "1 8").encode(),
    ],
)
def test_a_file_says_what_the_command_line_does_and_yields_to_it(tmp_path, content):
    (tmp_path / "flags.yaml").write_bytes(content)
    assert flags(f"--config {tmp_path}/flags.yaml") == flags(LINE)
    assert flags(f"--tensor-parallel-size 4 --config {tmp_path}/flags.yaml") == flags(LINE + " --tp 4")


NAME = "a\tb\xa0/ 😀"
SETTINGS = {
    "served-model-name": NAME,
    "tp": 2,
    "enable_metrics": True,
    "cuda-graph-bs": [1, 8],
    "json-model-override-args": {"rope_theta": 1e5, "name": NAME},
}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("flags.json", json.dumps(SETTINGS, indent="\t").replace("/", "\\/").replace("100000.0", "1E5")),
        ("FLAGS.JSON", json.dumps(SETTINGS, ensure_ascii=False, separators=(",", "\n:"))),
        (
            "flags.toml",
            f"served-model-name = '{NAME}'\ntp = 2\nenable_metrics = true\ncuda-graph-bs = [1, 8]\n"
            f"[json-model-override-args]\nrope_theta = 1e5\nname = '{NAME}'",
        ),
        (
            "flags.yml",
            f"served-model-name:\t'{NAME}'\t\ntp: 2\nenable_metrics: on\ncuda-graph-bs:\n- 1\n- 8\n"
            f"json-model-override-args:\n\trope_theta: 1e5\n\tname: '{NAME}'",
        ),
    ],
)
def test_each_kind_of_file_is_read_by_its_own_rules(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert flags(f"--config {tmp_path / name}") == parse_flags({k.replace("-", "_"): v for k, v in SETTINGS.items()})


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("flags.json", '{"tp": 2,\n "port" 1}', "not valid JSON .*line 2"),
        ("flags.json", '{"tp": 2, "tp": 4}', "--tp-size has already been given"),
        ("flags.json", "[]", "must hold one mapping"),
        ("flags.json", '{"shutdown-timeout": NaN}', "--shutdown-timeout cannot be nan"),
        ("flags.toml", "", "must hold one mapping"),
        ("flags.toml", "tp: 2", "not valid TOML .*line 1"),
    ],
)
def test_a_faulty_file_of_another_kind(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=words):
        flags(f"--config {tmp_path / name}")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tp: 2\ntp-size: 4", "line 2 of .*--tp-size has already been given"),
        ("port: 1\npage-sise: 16", "line 2 of .*did you mean --page-size"),
        ("max: 3", "line 1 of .*--max could be"),
        ("enable-metrics:", "enable-metrics must be true or false"),
        ("enable-lora: true", "it has no LoRA"),
        ("served-model-name: “fin”", "typographic quotes"),
        ("port: 1\n  host: a", "line 2 of .* not valid YAML"),
        ("# nothing", "must hold one mapping"),
        ("--tp 8", "must hold one mapping"),
        ("tp: 2\n---\ntp: 4", "must hold one mapping"),
        ("port: [1, 2]", "--port cannot be"),
        ("mem-fraction-static: 0,8", "--mem-fraction-static cannot be 0,8"),
        ("engram-config: {a: !!python/name:os.getcwd ''}", "line 1 of .*constructor"),
        ("enable-lora:", "enable-lora must be true or false"),
    ],
)
def test_a_faulty_file_is_refused_in_one_line(tmp_path, text, words):
    (tmp_path / "flags.yaml").write_text(text, "utf-8")
    with pytest.raises(StartupError, match=words) as refusal:
        flags(f"--config {tmp_path}/flags.yaml")
    assert "\n" not in str(refusal.value)


if __name__ == "__main__":
    run_tests(__file__)
