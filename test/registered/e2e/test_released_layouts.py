"""The self-test of one rank of each release's launch lines. It needs one GPU, and no weights."""

import time

import pytest
import torch

from finback.config.resolution import resolve_config
from finback.worker.self_test.start_up import verdict_on
from finback.worker.self_test.supervision import Options
from support.register import register_cuda_ci, run_tests
from support.releases import MANIFESTS

register_cuda_ci(est_time=500)

DRAFTERS = {
    "deepseek-v4.1-flash": "DSPARK",
    "deepseek-v4-flash": "EAGLE",
    "deepseek-v4-flash-0731": "DSPARK",
    "deepseek-v3.2": "EAGLE",
}
LAYOUTS = {"tp8": {}, "dp8": {"attn_dp_size": 8, "moe_a2a_backend": "megamoe"}}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("release", DRAFTERS)
def test_every_kernel_passes(release, layout):
    if not (MANIFESTS / release).exists():
        pytest.skip(f"needs the config.json of {release} under FINBACK_TEST_MANIFESTS")
    flags = {"tp_size": 8, "gpu_id_step": 0, "speculative_algorithm": DRAFTERS[release], **LAYOUTS[layout]}
    if "v4.1" in release:
        flags["engram_config"] = {"placement": "cpu"}
    config = resolve_config(model_path=str(MANIFESTS / release), load_format="dummy", skip_tokenizer_init=True, **flags)
    verdict, _ = verdict_on(config, Options(), torch.device("cuda", 0), since=time.time())
    run = verdict.runs[0]
    print(f"{len(run.checks)} checks in {verdict.seconds:.0f} s, {run.compile_seconds:.0f} of them to compile")
    print(*sorted(run.checks, key=lambda check: -check.worst.share if check.worst else 0)[:3], sep="\n")
    assert not run.failures and not run.gaps, [f"{each} {each.details}" for each in run.failures] + run.gaps
    assert run.is_complete and run.checks


if __name__ == "__main__":
    run_tests(__file__)
