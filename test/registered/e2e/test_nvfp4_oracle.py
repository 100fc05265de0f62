"""NVFP4 checkpoints from the oracle's own converter, through `Engine` and against their goldens.

The converter and the goldens of what it changes are not in this repository: `FINBACK_TEST_ORACLE` names their folder.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from finback import Engine
from support.oracle import assert_exact, assert_rule_a, generate, output_logprobs, prompt_logprobs
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=90)

ORACLE = Path(os.environ.get("FINBACK_TEST_ORACLE") or Path(__file__).parents[4] / "shared" / "oracle")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ORACLE.is_dir(), reason=f"needs the converter in {ORACLE}")]

REQUANTIZED = ("--engram", "--requantize", "--draft")
DSPARK, ON_HOST = {"speculative_algorithm": "DSPARK"}, {"engram_config": {"placement": "cpu"}}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def convert(*options):
        folder = tmp_path_factory.mktemp("nvfp4") / "model"
        subprocess.run([sys.executable, ORACLE / "to_nvfp4.py", TINY_V41, folder, *options], check=True)
        return str(folder)

    return convert


def float32_engine(folder, **flags):
    eager = {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}
    flags |= eager | {"enable_decoder_swa_bounded_replay": False, "max_total_tokens": 1024, "max_running_requests": 4}
    return Engine(model_path=folder, device="cpu", dtype="float32", page_size=16, **flags)


def test_cast_experts_pass_the_source_s_rule_a(converted):
    with float32_engine(converted(), **DSPARK) as engine:
        assert_rule_a(engine, ["len7", "len97"], replay=False, scored={1})


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        (("--engram",), {}),
        (REQUANTIZED, {"tp_size": 2} | DSPARK),
        (REQUANTIZED, {"tp_size": 4, "ep_size": 2} | ON_HOST),
    ],
    ids=["tables", "requantized-tp2-dspark", "requantized-tp4-ep2-host"],
)
def test_changed_values_pass_their_own(converted, options, flags):
    goldens = json.loads((ORACLE / "v41-nvfp4-tiny" / "golden.json").read_text())["cases"]
    cases = [case for case in goldens if tuple(case["options"]) == options]
    with float32_engine(converted(*options), **flags) as engine:
        replies = generate(engine, [case["input_ids"] for case in cases], scored=range(len(cases)))
    assert len(cases) == 3
    for case, reply in zip(cases, replies, strict=True):
        assert reply["output_ids"] == case["exact"]["greedy_ids"], case["name"]
        assert_exact(output_logprobs(reply), case["exact"]["greedy_logprobs"], f"{case['name']}: output")
        assert_exact(prompt_logprobs(reply), case["exact"]["prompt_logprobs"], f"{case['name']}: prompt")


if __name__ == "__main__":
    run_tests(__file__)
