"""Each check of the links finds a planted fault, and all ranks fall back to NCCL together with one warning."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from finback.errors import StartupError
from finback.parallel import fabric
from finback.parallel.groups import ALONE, Group
from finback.parallel.link_choice import choose_links
from finback.parallel.symmetric import CustomAllReduce
from finback_kernels.gpu import cards
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=20)
register_cuda_ci(est_time=60)

faults = pytest.importorskip("support.links")

MEGAMOE = {"dtype": "bfloat16", "moe_a2a_backend": "megamoe"}
# What the warning must say. torch cannot meet again after the last.
FAILURES = {
    faults.all_reduce_reads_a_stale_value: r"our all-reduce differs from NCCL's in 1 values of 64 calls on rank {last}",
    faults.stream_update_receives_a_stale_value: r"our all-reduce differs from NCCL's in \d+ values of 64 calls on .*",
    faults.exchange_loses_a_pair: r"our exchange differs from NCCL's in \d+ values of 16 calls on rank {last}",
    faults.allocation_fails: r"rank {last} could not allocate symmetric memory \(.*operation not permitted\)",
    faults.one_rank_leaves_the_rendezvous: r"the symmetric-memory rendezvous failed on rank {last} \(.*ordinal\)",
}
UNFIT = {
    faults.only_pcie: "GPU 3 has no NVLink with native atomics to GPU ",
    faults.an_a100: "GPU 3 is neither Hopper nor Blackwell",
}
LAYER_CASES = [faults.two_layers_have_float_scales, faults.no_room_for_the_recv_buffers]


@pytest.fixture(scope="module")
def cases():
    others = [faults.flag_given, faults.replica_on_two_nodes, faults.one_clock_runs_ahead, faults.kernel_traps]
    config = tiny_config(tp_size=4, attn_dp_size=2, **MEGAMOE)
    return faults.run_cases(config, [faults.healthy, faults.a_b200, *others, *LAYER_CASES, *UNFIT, *FAILURES])


def agreed(outcomes):
    """The one outcome of all ranks, with all their warnings."""
    verdicts = {
        (*each[1:3], *each.transports, *map(untimed, (each.links.all_reduce, each.links.exchange))) for each in outcomes
    }
    assert len(verdicts) == 1, verdicts
    return outcomes[0]._replace(warnings=[line for each in outcomes for line in each.warnings])


def untimed(link):
    return replace(link, microseconds=None, nccl_microseconds=None)


def assert_healthy(outcomes):
    outcome = agreed(outcomes)
    assert outcome.has_all_reduce and outcome.transports == [True] and not outcome.warnings, outcome
    for link in (outcome.links.all_reduce, outcome.links.exchange):
        assert (link.served_by, link.reason, link.failed) == ("finback", "", False)
        assert link.num_compared >= 16 and link.microseconds > 0 and link.nccl_microseconds > 0


def assert_falls_back(outcomes, pattern):
    outcome, pattern = agreed(outcomes), pattern.format(last=len(outcomes) - 1)
    assert not outcome.has_all_reduce and not outcome.has_megamoe, outcome
    for link in (outcome.links.all_reduce, outcome.links.exchange):
        assert link.served_by == "NCCL" and link.failed and re.fullmatch(pattern, link.reason), link
    assert outcome.warnings == [f"Not using MegaMoE or the custom all-reduce: {link.reason}; NCCL serves instead"]


def test_healthy_links_are_ours(cases):
    assert_healthy(cases[faults.healthy])


@pytest.mark.parametrize("fault", FAILURES)
def test_a_fault_on_one_rank_sends_all_to_nccl(cases, fault):
    assert_falls_back(cases[fault], FAILURES[fault])


@pytest.mark.parametrize("fault", UNFIT)
def test_gpus_without_native_atomics_or_our_kernels_use_nccl(cases, fault):
    outcome = agreed(cases[fault])
    assert not outcome.has_all_reduce and not outcome.has_megamoe
    assert UNFIT[fault] in outcome.links.all_reduce.reason and UNFIT[fault] in outcome.links.exchange.reason
    assert len(outcome.warnings) == 1 and not outcome.links.exchange.failed


def test_both_are_ours_on_blackwell(cases):
    assert_healthy(cases[faults.a_b200])


@pytest.mark.slow
def test_both_cross_the_nodes_of_an_nvlink_fabric_but_not_its_partitions():
    cases = [faults.two_nodes_of_a_rack, faults.two_partitions_of_a_rack]
    joined, parted = faults.run_cases(tiny_config(tp_size=2, **MEGAMOE), cases).values()
    assert_healthy(joined)
    for link in (agreed(parted).links.all_reduce, agreed(parted).links.exchange):
        assert link.served_by == "NCCL" and link.reason.endswith("not on one NVLink fabric")


@pytest.mark.slow
def test_deep_gemm_serves_if_every_rank_has_it_and_it_agrees_with_nccl():
    cases = [faults.with_deep_gemm, faults.one_rank_lacks_deep_gemm, faults.deep_gemm_loses_a_row]
    cases += [faults.deep_gemm_is_broken_and_of_no_use, faults.one_gpu_has_more_sms]
    outcomes = faults.run_cases(tiny_config(tp_size=2, **MEGAMOE), cases)
    working, absent, lossy, needless, unequal = map(agreed, outcomes.values())
    assert needless.links.exchange.served_by == "finback" and not needless.warnings
    assert unequal.links.exchange.served_by == "finback" and "number of SMs" in unequal.warnings[0]
    assert working.transports == [True] and working.links.exchange.served_by == "DeepGEMM" and not working.warnings
    assert absent.links.exchange.served_by == lossy.links.exchange.served_by == "finback" and not absent.warnings
    (warning,) = lossy.warnings
    assert re.fullmatch(
        "Not using DeepGEMM's MegaMoE: .* differs from NCCL's .* on rank 1; ours serves instead", warning
    )


@pytest.mark.parametrize(
    ("state", "uuid", "expected"),
    [(3, 1, (1, 0, 0, 0, 7)), (2, 1, (0,) * 5), (3, 0, (0,) * 5)],
    ids=["rack", "joining", "hgx"],
)
def test_a_gpus_clique_is_read_from_nvmls_own_record(monkeypatch, state, uuid, expected):
    nvml = pytest.importorskip("cuda.bindings.nvml")
    info = nvml.GpuFabricInfo_v3()
    info.state, info.status, info.clique_id, info.cluster_uuid = state, 0, 7, [uuid] + [0] * 15
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid="ab"))
    monkeypatch.setattr(nvml, "init_v2", lambda: None)
    monkeypatch.setattr(nvml, "device_get_handle_by_uuid", {"GPU-ab": 5}.__getitem__)
    monkeypatch.setattr(nvml, "device_get_gpu_fabric_info_v", {5: info}.__getitem__)
    assert fabric.clique_of(0) == expected


def test_the_flag_turns_off_the_all_reduce_alone_and_quietly(cases):
    outcome = agreed(cases[faults.flag_given])
    assert not outcome.has_all_reduce and outcome.has_megamoe and not outcome.warnings
    assert str(outcome.links.all_reduce) == "NCCL, because --disable-custom-all-reduce is given"


def test_a_group_within_a_node_keeps_its_all_reduce(cases):
    outcome = agreed(cases[faults.replica_on_two_nodes])
    assert outcome.has_all_reduce and not outcome.has_megamoe
    reason = "the group spans several nodes, and one has no IMEX channel to an NVLink fabric"
    assert outcome.warnings == [f"Not using MegaMoE: {reason}; NCCL serves instead"]


def test_one_rank_out_of_time_ends_the_comparison_for_all(cases):
    assert agreed(cases[faults.one_clock_runs_ahead]).links.all_reduce.num_compared == 64


def test_a_crash_ends_start_up_with_the_flag_that_avoids_it(cases):
    for message in cases[faults.kernel_traps]:
        assert re.fullmatch("our all-reduce crashed .*launch failure.*; pass --disable-custom-all-reduce", message)


def test_layers_that_it_cannot_serve_are_counted_and_logged_once(cases):
    outcome = agreed(cases[faults.two_layers_have_float_scales])
    assert outcome.transports == [False, True, False] and outcome.links.exchange.served_by == "finback and NCCL"
    assert outcome.links.exchange.reason.startswith("in 2 of 3 layers the experts' scales are not powers of two")
    assert len(outcome.warnings) == 1 and "powers of two" in outcome.warnings[0]


def test_recv_buffers_that_cannot_be_mapped_leave_their_layers_to_nccl(cases):
    outcome = agreed(cases[faults.no_room_for_the_recv_buffers])
    assert outcome.transports == [False, False] and outcome.links.exchange.served_by == "NCCL"
    assert outcome.links.exchange.failed and len(outcome.warnings) == 1 and "out of memory" in outcome.warnings[0]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tp_size": 1}, "one rank holds all the experts"),
        ({"device": "cpu"}, "the ranks are on the CPU; Gloo serves instead"),
        ({"dtype": "float32"}, "our kernels need --dtype bfloat16; NCCL serves instead"),
        ({"family": "gqa"}, "this model has no quantised experts; NCCL serves instead"),
    ],
)
def test_a_launch_that_cannot_have_megamoe_says_why(changes, reason, caplog):
    config = replace(tiny_config(tp_size=2, disable_custom_all_reduce=True, **MEGAMOE), device="cuda")
    changes = {"model": replace(config.model, **changes)} if "family" in changes else changes
    with caplog.at_level(logging.WARNING):
        for backend in ("megamoe", "none"):
            choose_links(ALONE, replace(config, moe_a2a_backend=backend, **changes), Group(), Group(), None)
    assert caplog.messages == [f"Not using MegaMoE: {reason}"]


def test_our_all_reduce_takes_every_decode_step_and_a_short_prefill():
    ours = CustomAllReduce.looped_back(8, torch.device("meta"), max_decode_tokens=1536)
    rows = {count: torch.empty(count, 7168, dtype=torch.bfloat16, device="meta") for count in (1, 54, 1536, 1537)}
    assert [count for count, x in rows.items() if ours.takes(x)] == [1, 54, 1536]
    assert CustomAllReduce(ours.mailboxes, max_decode_tokens=1).takes(rows[1536][:512])


@pytest.mark.parametrize("flags", [{}, {"load_format": "dummy", "tp_size": 2}])
def test_a_loopback_is_refused_where_outputs_matter(flags):
    with pytest.raises(StartupError, match="--loopback-ranks times one rank"):
        tiny_config(loopback_ranks=8, **flags)


@pytest.mark.parametrize(
    ("num_ranks", "step"),
    [pytest.param(2, 0, marks=pytest.mark.gpu, id="shared")]
    + [pytest.param(count, 1, marks=pytest.mark.gpu(count), id=f"{count}-gpus") for count in (2, 8)],
)
def test_on_gpus(num_ranks, step):
    if cards.Feature.CUDA_CPP not in cards.features(torch.device("cuda", 0)):
        pytest.skip("needs Hopper or Blackwell")
    config = tiny_config("cuda", tp_size=num_ranks, gpu_id_step=step, watchdog_timeout=40, **MEGAMOE)
    cases = faults.run_cases(config, [faults.flag_given, faults.healthy, *FAILURES])
    for case, outcomes in cases.items():
        print(case.__name__, outcomes[0], sep=": ")
    assert_healthy(cases[faults.healthy])
    for fault, pattern in FAILURES.items():
        assert_falls_back(cases[fault], pattern)
    assert cases[faults.healthy][0].seconds < 10
    assert cases[faults.healthy][0].late_bytes <= 32 * 2**20  # the code of the kernels that are new


if __name__ == "__main__":
    run_tests(__file__)
