"""Whole servers of several ranks: the tiny V4.1 model against its goldens, and Granite against one rank."""

import shutil

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

from finback import Engine
from finback.errors import StartupError
from support.oracle import assert_clean, assert_rule_a, assert_rule_b, generate, num_golden_steps, rank_states
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=45)
register_cuda_ci(est_time=400)
register_cuda_ci(est_time=120, stage="base-c", runner_config="2-gpu")
register_cuda_ci(est_time=180, stage="base-c", runner_config="4-gpu")
register_cuda_ci(est_time=120, stage="base-c", runner_config="8-gpu")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYOUTS = {
    "tp2": (2, 1, 1),
    "tp4": (4, 1, 1),
    "tp2-dp2-ep2": (2, 2, 2),
    "tp4-dp2-ep4": (4, 2, 4),
    "tp4-dp4-ep4": (4, 4, 4),
    "tp8-dp2-ep8": (8, 2, 8),
    "tp8-dp8-ep8": (8, 8, 8),
}
MATRIX = [(layout, backend) for layout in LAYOUTS for backend in ("none", "megamoe")]
UP_TO_FOUR = [(layout, backend) for layout, backend in MATRIX if LAYOUTS[layout][0] <= 4]
BY_DEFAULT = {"tp2": "megamoe", "tp4": "none", "tp2-dp2-ep2": "none", "tp4-dp2-ep4": "none", "tp4-dp4-ep4": "megamoe"}
CPU_DEFAULT = [("tp2", "megamoe"), ("tp4-dp2-ep4", "none"), ("tp4-dp4-ep4", "megamoe")]  # test_lockstep.py has others


def start(layout, backend, chunk, **flags):
    tp_size, num_groups, ep_size = LAYOUTS[layout]
    sizes = {"chunked_prefill_size": chunk * num_groups, "max_running_requests": 8 * num_groups, "page_size": 16}
    ranks = {"tp_size": tp_size, "attn_dp_size": num_groups, "ep_size": ep_size, "moe_a2a_backend": backend}
    return Engine(model_path=TINY_V41, context_length=512, max_total_tokens=2048, **sizes, **ranks, **flags)


class Pinned:
    """Sends each prompt of a batch to the given attention group, modulo their number."""

    def __init__(self, engine, groups):
        self.engine, num_groups = engine, len(engine.get_server_info()["internal_states"])
        self.groups = [group % num_groups for group in groups]

    def generate(self, **fields):
        replies = self.engine.generate(**fields, routed_dp_rank=self.groups)
        assert [reply["meta_info"].get("dp_rank", 0) for reply in replies] == self.groups
        return replies


@pytest.mark.parametrize(
    ("layout", "backend"),
    [pytest.param(*case, marks=[] if case in CPU_DEFAULT else pytest.mark.slow) for case in UP_TO_FOUR],
)
def test_rule_a_and_the_replay_goldens(layout, backend):
    buckets = {"cuda_graph_bs_prefill": [64], "cuda_graph_bs_tail": [24], "cuda_graph_bs_decode": [2]}
    with start(layout, backend, 128, device="cpu", dtype="float32", **buckets) as engine:
        # Uneven loads that outgrow the buckets, then ones that fit them, then one request among idle groups.
        assert_rule_a(Pinned(engine, [0, 1, 1, 1]), ["len203", "len46", "len1", "len17"], True, {1}, max_new_tokens=5)
        assert_rule_a(Pinned(engine, [1, 2]), ["len46", "len7"], True, {1}, max_new_tokens=5)
        assert_rule_a(Pinned(engine, [3]), ["chat"], True, max_new_tokens=3)
        assert_clean(engine)
        counts, *others = (state["step_counts"] for state in rank_states(engine))
    assert others == [counts] * (LAYOUTS[layout][0] - 1)
    assert all(counts[f"{stage}_{how}"] for stage in ("decode", "prefill", "tail") for how in ("graph", "eager")), (
        counts
    )


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "backend"), [("tp4", "none"), ("tp4-dp2-ep4", "megamoe")])
def test_rule_b_on_the_cpu(layout, backend):
    with start(layout, backend, 256, device="cpu") as engine:
        assert_rule_b(engine)


def assert_packed_kernels(layout, backend, **flags):
    """Scored prompts outgrow the tail's bucket, so eager and graphed stages both run."""
    buckets = {"cuda_graph_bs_prefill": [128], "cuda_graph_bs_tail": [32], "cuda_graph_bs_decode": [8]}
    with start(layout, backend, 128, device="cuda", watchdog_timeout=120, **buckets, **flags) as engine:
        assert_rule_b(engine)
        names = ["len203", "len17"]
        for name, reply in zip(names, generate(Pinned(engine, [1, 2]), names), strict=True):
            num_golden_steps(name, reply, replay=True)
        for state in rank_states(engine):
            counts = state["step_counts"]
            assert all(counts[kind] for kind in ("decode_graph", "prefill_graph", "tail_graph", "tail_eager")), counts
            assert state["compilations_since_ready"] == 0
            assert state["symmetric_memory"] == expected_symmetric_memory(state["device_name"], layout, backend)


def expected_symmetric_memory(device_name, layout, backend):
    tp_size, num_groups, _ = LAYOUTS[layout]
    hopper = any(name in device_name for name in ("H100", "H200", "H800", "H20"))
    return {"all_reduce": hopper and tp_size > num_groups, "megamoe": hopper and backend == "megamoe"}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layout", "backend"),
    [pytest.param(*case, marks=[] if case in BY_DEFAULT.items() else pytest.mark.slow) for case in UP_TO_FOUR],
)
def test_rule_b_on_a_shared_gpu(layout, backend):
    placement = "cpu" if layout == "tp2" else "gpu"
    assert_packed_kernels(layout, backend, gpu_id_step=0, engram_config={"placement": placement})


@pytest.mark.parametrize(
    ("layout", "backend"), [pytest.param(*case, marks=pytest.mark.gpu(LAYOUTS[case[0]][0])) for case in MATRIX]
)
def test_rule_b_on_a_gpu_for_each_rank(layout, backend):
    assert_packed_kernels(layout, backend)


def test_a_start_up_error_on_one_rank_ends_all_with_its_line(tmp_path, capfd):
    folder, name = shutil.copytree(TINY_V41, tmp_path / "model"), "layers.1.ffn.experts.7.w2.weight"
    for path in folder.glob("*.safetensors"):
        if name in (tensors := load_file(path)):
            kept = {key: tensor.clone() for key, tensor in tensors.items() if key != name}
            path.unlink()
            save_file(kept, path)
    with pytest.raises(StartupError, match=rf"^rank 1: tensor {name} is missing [^\n]*$"):
        Engine(model_path=str(folder), device="cpu", tp_size=2, ep_size=2, max_total_tokens=512)
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_granite_gives_the_greedy_ids_of_one_rank():
    try:
        snapshot_download(GRANITE, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"the hub cannot be reached for {GRANITE}: {error}")
    texts = ["The capital of France is", "def fibonacci(n):\n", "Three primes:"]

    def greedy_ids(**layout):
        with Engine(model_path=GRANITE, device="cpu", dtype="float32", max_total_tokens=512, **layout) as engine:
            replies = engine.generate(texts, {"temperature": 0, "max_new_tokens": 16, "ignore_eos": True})
        return [reply["output_ids"] for reply in replies]

    assert greedy_ids(tp_size=2, attn_dp_size=2, ep_size=2) == greedy_ids()


if __name__ == "__main__":
    run_tests(__file__)
