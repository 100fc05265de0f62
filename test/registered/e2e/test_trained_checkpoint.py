"""V4.1 at its real widths, with the outliers, wide scales and hot experts that training leaves."""

import json
import re
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import openai
import pytest

from finback import Engine
from support.oracle import generate, prompt_logprobs
from support.reference import primes_from
from support.register import register_cuda_ci, run_tests
from support.releases import MANIFESTS
from support.server import launch_server
from support.trained_v41 import settings_of, write_trained_v41

register_cuda_ci(est_time=600)

pytestmark = pytest.mark.gpu
MAX_ERROR_RATIO = 1.5
VOCAB_SIZE = 4096
# Makes a worker run the twins, on the weights as they were released.
ONLY_TWINS = """
from finback_kernels import op
from finback_kernels.gpu import cards

op.Op.runs_kernel = lambda *_: False
cards.FEATURES.clear()
"""
# Every matrix of a layer keeps its shape.
SHORT = settings_of(4) | {
    "vocab_size": VOCAB_SIZE,
    "n_routed_experts": 9,
    "engram_vocab_size": 1000,
    "engram_num_embeddings": [sum(islice(primes_from(1000), 24))],
    "num_nextn_predict_layers": 0,
    "dspark_noise_token_id": VOCAB_SIZE - 1,
}
DSPARK = ("--speculative-algorithm", "DSPARK")
# Ranks that share a GPU must also share its memory.
TWO_RANKS = ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--ep", 2, "--moe-a2a-backend", "megamoe")
SHARED_GPU = ("--gpu-id-step", 0)
FINBACK = (sys.executable, "-c", "from finback.entrypoints.cli import main; raise SystemExit(main())")
LAYOUTS = pytest.mark.parametrize("layout", [(), TWO_RANKS + SHARED_GPU], ids=["one-rank", "two-ranks"])


def scores(folder, steps, **flags):
    """The logprobs of each kind of step's prompts, which run one at a time."""
    sizes = {"context_length": 2048, "max_total_tokens": 8192, "max_running_requests": 4}
    flags |= {"disable_cuda_graph": True, "disable_self_test": True}
    with Engine(model_path=str(folder), log_level="info", **sizes, **flags) as engine:
        return {
            name: np.concatenate([prompt_logprobs(*generate(engine, [ids], 1, scored=[0])) for ids in prompts])
            for name, prompts in steps.items()
        }


def test_the_tuned_path_is_about_as_near_to_float32_as_the_twins(tmp_path, tmp_path_factory, monkeypatch):
    folder, random = write_trained_v41(tmp_path_factory.mktemp("short"), SHORT, "cuda"), np.random.default_rng(0)
    shapes = {"8 rows": (24, 8), "64 rows": (6, 64), "1,024 rows": (1, 1024)}
    steps = {name: random.integers(16, VOCAB_SIZE, shape).tolist() for name, shape in shapes.items()}
    exact, tuned = scores(folder, steps, dtype="float32"), scores(folder, steps)
    (tmp_path / "sitecustomize.py").write_text(ONLY_TWINS)
    monkeypatch.syspath_prepend(tmp_path)
    twins, ratios = scores(folder, steps), []
    for name in steps:
        ours, theirs = (np.abs(each[name] - exact[name]).mean() for each in (tuned, twins))
        print(f"{name}: tuned {ours:.4f}, twins {theirs:.4f}, of logprobs that spread by {exact[name].std():.2f}")
        assert theirs < 0.25 * exact[name].std()  # or any path would pass
        assert ours != theirs
        ratios.append(ours / theirs)
    assert max(ratios) <= MAX_ERROR_RATIO, ratios


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = write_trained_v41(tmp_path_factory.mktemp("trained"), settings_of(16), "cuda")
    if (template := MANIFESTS / "deepseek-v4.1-flash/chat_template.jinja").exists():
        shutil.copy(template, folder)
    assert sum(path.stat().st_size for path in folder.iterdir()) > 20e9
    yield folder
    shutil.rmtree(folder)


@LAYOUTS
def test_a_launch_with_default_flags_chats(checkpoint, layout):
    with launch_server(checkpoint, *DSPARK, *layout) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        request = {"model": "default", "temperature": 0, "max_tokens": 24, "extra_body": {"ignore_eos": True}}
        messages = [{"role": "user", "content": "Where does a fin whale spend the winter?"}]
        first = client.chat.completions.create(messages=messages, **request)
        answer = first.choices[0].message.content
        assert first.usage.completion_tokens == 24 and answer
        assert server.http.post("/flush_cache").is_success
        chunks = client.chat.completions.create(messages=messages, stream=True, **request)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == answer

        messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "And the summer? " * 400}]
        schema = {"type": "object", "properties": {"far": {"type": "boolean"}}, "required": ["far"]}
        schema["additionalProperties"] = False
        form = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
        second = client.chat.completions.create(
            model="default", messages=messages, response_format=form, max_tokens=200
        )
        assert json.loads(second.choices[0].message.content).keys() == {"far"}

        states, log = server.http.get("/server_info").json()["internal_states"], server.log()
        print(log)
        assert sum(state["step_counts"].get("draft_graph", 0) for state in states) > 0
        assert not any(state["compilations_since_ready"] for state in states)
        assert not re.search("WARNING|ERROR", log)
        for state in states:
            assert state["self_test"]["outcome"] == "passed" and not state["slow_matrices"]
            assert ("exchange_experts" in state["kernels"]) == bool(layout)
            for op in ("linear", "shared_expert", "sparse_attention", "select_entries", "advance_streams", "route"):
                assert any(kernel.endswith(".cu") for kernel in state["kernels"][op]), op


@LAYOUTS
def test_doctor_passes(checkpoint, layout):
    command = ["doctor", "--model-path", checkpoint, *DSPARK, *layout]
    assert subprocess.run([*FINBACK, *map(str, command)]).returncode == 0


if __name__ == "__main__":
    run_tests(__file__)
