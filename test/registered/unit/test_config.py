"""Flags and checkpoint files become one config, or one line that says what is wrong."""

import json
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from finback.config import Config, resolve_config
from finback.config.drafting import speculation_flags
from finback.config.names import names_by_spelling, spelling
from finback.config.speculation import SpeculativeConfig
from finback.entrypoints.command_line import read_command_line
from finback.errors import StartupError
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41
from support.timed_traffic import BUCKETS, DECODE_BUCKETS, TAIL_BUCKETS

register_cpu_ci(est_time=5)

DATA = Path(TINY_V41).parents[1]
LLAMA = {"architectures": ["LlamaForCausalLM"], "vocab_size": 99, "max_position_embeddings": 512, "eos_token_id": 2}


def launch(line="", model=TINY_V41):
    return resolve_config(**read_command_line(["--model", str(model), "--device", "cpu", *line.split()]))


def buckets(line):
    config = launch(line)
    return config.cuda_graph_bs_decode, config.cuda_graph_bs_prefill, config.cuda_graph_bs_tail


@pytest.fixture
def llama(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def test_defaults_follow_the_model_and_the_device(llama):
    def summary(config):
        sizes = config.page_size, config.chunked_prefill_size, config.max_running_requests, config.context_length
        return *sizes, config.dtype, config.enable_decoder_swa_bounded_replay

    assert summary(launch("--device cuda")) == (64, 8192, 256, 4096, "bfloat16", True)
    assert summary(launch("--dtype float", llama)) == (16, 2048, 32, 512, "float32", False)
    assert not launch("--no-enable-decoder-swa-bounded-replay").enable_decoder_swa_bounded_replay
    assert launch("--chunked-prefill-size -1 --context-length 3000").chunked_prefill_size >= 3000


def test_command_line_and_keywords_agree():
    line = '--tp 1 --trust-remote-code --mem-frac 0.5 --engram-config {"placement":"cpu"} --cuda-graph-bs 4 2'
    config = launch(line + " --random-seed 3 --dtype BF16")
    keywords = {"tp_size": 1, "mem_fraction_static": 0.5, "engram_config": {"placement": "cpu"}, "random_seed": 3}
    assert config == resolve_config(model_path=Path(TINY_V41), device="cpu", cuda_graph_bs_decode=(2, 4), **keywords)
    assert (config.engram_placement, config.mem_fraction_static, config.cuda_graph_bs_decode) == ("cpu", 0.5, (2, 4))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=Config) == config


def test_only_requests_are_seeded_afresh():
    first, second = launch(), launch()
    assert first.request_seed != second.request_seed and first.random_seed == second.random_seed


def test_default_buckets():
    decode, prefill, tail = buckets('--device cuda --json-model-override-args {"sliding_window":100}')
    assert (decode, prefill, tail) == (DECODE_BUCKETS, BUCKETS, tuple(sorted((*TAIL_BUCKETS, 100))))
    assert buckets("") == buckets("--device cuda --dtype float32") == ((), (), ())
    assert buckets("--device cuda --no-enable-decoder-swa-bounded-replay")[2] == ()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--device cuda --disable-cuda-graph", ((), (), ())),
        ("--device cuda --disable-piecewise-cuda-graph --cuda-graph-max-bs 5", ((1, 2, 4, 5), (), ())),
        ("--device cuda --disable-decode-cuda-graph --chunked-prefill-size 40", ((), (16, 32, 40), (8, 16, 32, 40))),
        ("--cuda-graph-backend-decode full --max-running-requests 6", ((1, 4, 6), (), ())),
        ("--cuda-graph-backend-prefill breakable", ((), (16, 64, 256, 512), (16, 64))),
        ("--enable-piecewise-cuda-graph --piecewise-cuda-graph-max-tokens 8", ((), (8,), (8,))),
        ("--cuda-graph-bs-prefill 64 9999 --cuda-graph-bs-tail 24", ((), (64, 2048), (24,))),
        ('--cuda-graph-bs 8 --cuda-graph-config {"decode":{"bs":[3]}}', ((3,), (), ())),
    ],
)
def test_graph_flags_of_both_generations(line, expected):
    assert buckets(line) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--dtype float16", "--dtype float16; use .*bfloat16"),
        ("--page-size 8", "--page-size 8; use a power of two"),
        ("--page-size 48", "--page-size 48"),
        ("--port http", "--port cannot be http"),
        ("--mem-fraction-static nan", "--mem-fraction-static"),
        ("--chunked-prefill-size 0", "--chunked-prefill-size"),
        ("--context-length 4097", "--context-length 4097"),
        ("--max-total-tokens 10", "--max-total-tokens 10"),
        ("--attn-cp-size 2", "--attn-cp-size 2; use 1"),
        ("--speculative-algorithm EAGLE3", "does not support --speculative-algorithm EAGLE3; use dspark"),
        ("--api-key=", "--api-key must fit an HTTP header"),
        ("--page-sise 16", "did you mean --page-size"),
        ("--page-size", "--page-size: expected one argument"),
        ("--json-model-override-args {", "--json-model-override-args .* not valid JSON"),
        ('--json-model-override-args {"vocab_size":"9"}', "vocab_size in .*--json-model-override-args"),
        ('--engram-config {"place":"cpu"}', "--engram-config .* unknown field `place`"),
        ("--cuda-graph-backend-prefill full", "--cuda-graph-backend-prefill full"),
        ('--cuda-graph-config {"prefill":{"backend":"full"}}', "full for prefill"),
        ("--device cuda --dtype float32 --cuda-graph-backend-decode full", "float32 runs eagerly"),
        ("--model-path /no/such/folder", "/no/such/folder does not exist"),
    ],
)
def test_refusals_are_one_line_that_names_the_flag(line, words):
    with pytest.raises(StartupError, match=words) as refusal:
        launch(line)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "line", "fields"),
    [
        ("v41-tiny", "DSPARK", {"drafter": "dspark", "num_drafts": 5}),
        (
            "v4-dspark-tiny",
            "DSPARK --speculative-dspark-block-size 3 --speculative-num-draft-tokens 4 --speculative-num-steps 1 "
            "--speculative-dspark-full-verify-rows 0 --speculative-accept-threshold-acc 1",
            {"drafter": "dspark", "num_drafts": 3, "full_verify_rows": None},
        ),
        ("v4-tiny", "EAGLE --speculative-eagle-topk 1", {"drafter": "mtp", "num_drafts": 3}),
        ("v4-tiny", "NEXTN --speculative-num-draft-tokens 3", {"drafter": "mtp", "num_drafts": 2}),
        (
            "v32-tiny",
            "EAGLE --speculative-num-steps 1 --disable-draft-cuda-graph",
            {"drafter": "mtp", "num_drafts": 1, "graphed": False},
        ),
    ],
)
def test_speculation_flags_resolve_and_are_reported_as_they_could_be_given(name, line, fields):
    model = DATA / name / "model"
    config = launch(f"--speculative-algorithm {line}", model)
    assert config.speculation == SpeculativeConfig(**{"full_verify_rows": 128} | fields)
    reported = speculation_flags(config.speculation, config.model_path)
    assert resolve_config(model_path=str(model), **reported).speculation == config.speculation


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("v41-tiny", "EAGLE", "describes a DSpark drafter; use DSPARK"),
        ("v4-dspark-tiny", "NEXTN", "describes a DSpark drafter; use DSPARK"),
        ("v4-tiny", "DSPARK", "describes an MTP layer; use EAGLE"),
        ("v32-tiny", 'EAGLE --json-model-override-args {"num_nextn_predict_layers":0}', "no drafter"),
        ("v41-tiny", 'DSPARK --json-model-override-args {"architectures":["LlamaForCausalLM"]}', "no drafter"),
        ("v41-tiny", "DSPARK --speculative-num-draft-tokens 5 --speculative-dspark-block-size 5", "use 6"),
        ("v41-tiny", "DSPARK --speculative-num-steps 3", "--speculative-num-steps cannot be 3"),
        ("v41-tiny", "DSPARK --speculative-dspark-block-size 16", "--speculative-dspark-block-size 15 or less"),
        ("v41-tiny", "DSPARK --speculative-dspark-block-size 0", "--speculative-dspark-block-size cannot be 0"),
        ("v41-tiny", "DSPARK --speculative-draft-model other", "--speculative-draft-model-path other"),
        ("v41-tiny", "DSPARK --speculative-accept-threshold-single 0.9", "threshold-single 0.9"),
        ("v4-tiny", "EAGLE --speculative-num-steps 12", "--speculative-num-steps 11 or less"),
        ("v4-tiny", "EAGLE --speculative-eagle-topk 4", "--speculative-eagle-topk 4"),
        ("v4-tiny", "EAGLE --speculative-dspark-block-size 5", "needs --speculative-algorithm DSPARK"),
    ],
)
def test_speculation_that_cannot_run_is_refused(name, line, words):
    with pytest.raises(StartupError, match=words):
        launch(f"--speculative-algorithm {line}", DATA / name / "model")


def test_a_draft_shape_without_an_algorithm_is_warned_of(caplog):
    assert launch("--speculative-dspark-block-size 5").speculation is None
    assert "nothing is drafted, despite --speculative-dspark-block-size" in caplog.text


def test_replay_needs_a_model_that_can_have_it(llama):
    for flag in ("--enable-decoder-swa-bounded-replay", "--enable-encoder-swa-bounded-replay"):
        with pytest.raises(StartupError, match=f"{flag} needs"):
            launch(flag, llama)
    late_engram = '--json-model-override-args {"engram_layer_ids":[1,7]}'
    assert not launch(late_engram).enable_decoder_swa_bounded_replay
    with pytest.raises(StartupError, match="Engram"):
        launch(late_engram + " --enable-decoder-swa-bounded-replay")


@pytest.mark.parametrize("overrides", [{"sliding_window": 8}, {"text_config": {"sliding_window": 8}}])
def test_overrides_change_only_what_they_name(overrides):
    model = resolve_config(model_path=TINY_V41, json_model_override_args=overrides).model
    assert model.window == 8 and model.settings == launch().model.settings | {"sliding_window": 8}


def test_generation_config_adds_stops_and_defaults(llama):
    stored = {"eos_token_id": [2, 7], "temperature": 0.6, "top_k": 0, "do_sample": True}
    (llama / "generation_config.json").write_text(json.dumps(stored))
    model = launch(model=llama).model
    assert (model.eos_token_ids, model.sampling_defaults) == ((2, 7), {"temperature": 0.6})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(llama, encoding):
    (llama / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    assert launch(model=llama).model.settings == LLAMA


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "config.json is not valid JSON"),
        ('{"a": 1,\n}', "config.json is not valid JSON .*line"),
        ("[]", "must hold a JSON object"),
        ("{}", "no list of architectures"),
        (json.dumps(LLAMA | {"architectures": ["GPT2LMHeadModel"]}), "unknown architecture GPT2LMHeadModel"),
        (json.dumps({"architectures": LLAMA["architectures"]}), "vocab_size in .* is required"),
    ],
)
def test_broken_config_is_named(llama, text, words):
    (llama / "config.json").write_text(text)
    with pytest.raises(StartupError, match=words):
        launch(model=llama)


def test_the_tokenizer_process_imports_no_torch():
    program = f"""
import sys, finback.entrypoints.cli as cli
assert not {{"starlette", "tokenizers", "huggingface_hub"}} & set(sys.modules), "--help would be slow"
import finback.entrypoints.server, finback.config
finback.Engine, finback.config.resolve_config(model_path={TINY_V41!r})
assert not {{"torch", "deepseek_recipe"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_flag_is_documented():
    documented = set(re.findall(r"--[a-z0-9-]+", (Path(__file__).parents[3] / "docs/flags.md").read_text()))
    assert not set(map(spelling, names_by_spelling())) - documented


if __name__ == "__main__":
    run_tests(__file__)
