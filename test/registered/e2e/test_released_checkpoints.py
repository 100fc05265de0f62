"""The released checkpoints with every feature on, held to the bars of SGLang's tests of them.

No checkpoint is downloaded here: one that is not in Hugging Face's cache is skipped. The questions are fetched.
"""

from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from finback.bench.accuracy import evaluate
from finback.bench.questions import GSM8K, MMLU, load_questions
from finback_kernels.libraries.entries import FLASH_MLA, MQA_LOGITS, MXFP8
from support.register import register_cuda_ci, run_tests
from support.server import launch_server

register_cuda_ci(est_time=2000, stage="base-c", runner_config="4-gpu")
register_cuda_ci(est_time=1100, stage="base-c", runner_config="8-gpu")

START_UP_SECONDS = 3600
GRAPHS = "--cuda-graph-backend-prefill breakable --cuda-graph-max-seq-len-prefill 16384"
MTP = "--speculative-algorithm EAGLE --speculative-eagle-topk 1"


class Release(NamedTuple):
    name: str
    num_gpus: int
    gpu_gigabytes: int
    flags: str
    accept_length: float
    gsm8k: float
    mmlu: float | None = None


DSPARK = "--speculative-algorithm DSPARK --speculative-dspark-block-size 5 --enable-decoder-swa-bounded-replay"
V41 = Release("DeepSeek-V4.1-Flash", 4, gpu_gigabytes=280, flags=DSPARK, accept_length=3, gsm8k=0.95, mmlu=0.90)
RELEASES = [
    V41._replace(num_gpus=8, gpu_gigabytes=80, flags=DSPARK + ' --engram-config {"placement":"cpu"}'),
    V41,  # on B300 or GB300, as is the next
    V41._replace(num_gpus=2),
    Release(
        "DeepSeek-V4-Flash",
        num_gpus=4,
        gpu_gigabytes=80,  # Hopper or B200
        flags=f"{MTP} --speculative-num-steps 3 --speculative-num-draft-tokens 4",
        accept_length=2.4,
        gsm8k=0.94,
    ),
    Release(
        "DeepSeek-V3.2",
        num_gpus=8,
        gpu_gigabytes=140,
        flags=f"{MTP} --speculative-num-steps 1 --speculative-num-draft-tokens 2",
        accept_length=1.85,
        gsm8k=0.94,
    ),
]


def cached_folder(model_id):
    index = try_to_load_from_cache(model_id, "model.safetensors.index.json")
    if not (isinstance(index, str) and any(Path(index).parent.glob("*.safetensors"))):
        pytest.skip(f"needs {model_id} in Hugging Face's cache: run `hf download {model_id}`")
    return Path(index).parent


def assert_nothing_fell_back(state):
    """A kernel that failed its check is replaced, and the figures would then be its successor's."""
    assert state["self_test"]["outcome"] == "passed" and not state["self_test"]["withdrawn"], state["self_test"]
    assert "NCCL" not in state["links"]["exchange"]["served_by"], state["links"]
    if torch.cuda.get_device_capability()[0] == 10:
        assert {name for own in state["kernels"].values() for name in own} >= {FLASH_MLA, MQA_LOGITS, MXFP8}


def measure(release, folder):
    """The accept length is that of the GSM8K answers."""
    ranks = f"--tp {release.num_gpus} --attn-dp-size {release.num_gpus} --moe-a2a-backend megamoe"
    flags = f"{ranks} {GRAPHS} {release.flags}".split()
    with launch_server(folder, *flags, timeout=START_UP_SECONDS) as server:
        figures = {"gsm8k": evaluate(server.url, GSM8K, load_questions(GSM8K)[:200]).score}
        states = server.http.get("/server_info").json()["internal_states"]
        figures["accept_length"] = fmean(state["avg_spec_accept_length"] for state in states)
        assert all(
            state["step_counts"][f"{stage}_graph"] for state in states for stage in ("prefill", "draft", "decode")
        )
        for state in states:
            assert_nothing_fell_back(state)
        if release.mmlu:
            figures["mmlu"] = evaluate(server.url, MMLU, load_questions(MMLU)[:500]).score
    return figures


@pytest.mark.parametrize(
    "release",
    [
        pytest.param(release, id=f"{release.name}-{release.num_gpus}", marks=pytest.mark.gpu(release.num_gpus))
        for release in RELEASES
    ],
)
def test_accuracy_and_accept_length(release):
    if (found := torch.cuda.get_device_properties(0).total_memory / 1e9) < release.gpu_gigabytes:
        pytest.skip(f"needs GPUs of {release.gpu_gigabytes} GB and found {found:.0f} GB")
    figures = measure(release, cached_folder(f"deepseek-ai/{release.name}"))
    print(release.name, figures)
    assert all(figure >= release._asdict()[name] for name, figure in figures.items()), (figures, release)


if __name__ == "__main__":
    run_tests(__file__)
