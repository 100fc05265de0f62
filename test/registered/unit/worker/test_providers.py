"""Choosing a provider. Parity of the whole op with its twin is in `kernels/test_select_entries.py`."""

import logging
from importlib import metadata

import pytest
import torch

from finback.messages.requests import LogprobParams
from finback.parallel.groups import Group
from finback.worker import providers
from finback_kernels.formats import Format, Layout, Matrix
from finback_kernels.gpu import cards
from finback_kernels.indexer.top_k_providers import PACKAGES, propose
from finback_kernels.libraries import entries
from support.libraries import choose_as_blackwell
from support.providers import PROVIDERS
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.runner import TINY, Driver, tiny_config

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=120)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_launch_that_names_a_provider_starts_on_the_cpu_and_says_who_serves(caplog):
    caplog.set_level(logging.INFO, "finback")
    driver = Driver(tiny_config(dsa_topk_backend="sgl-kernel"))
    assert warnings_in(caplog) == ["--dsa-topk-backend sgl-kernel is not used: it needs a GPU and --dtype bfloat16"]
    assert "Kernels: every op by PyTorch" in caplog.messages
    assert driver.runner.stages.config.dsa_topk_backend == "finback"


def test_a_library_that_one_node_lacks_serves_none_and_blackwell_warns_of_it(monkeypatch, caplog):
    cpu, others = torch.device("cpu"), [entry != entries.MXFP8 for entry in entries.ENTRIES]
    choose_as_blackwell(monkeypatch, cpu)
    monkeypatch.setattr(entries, "is_installed", lambda entry: entry != entries.FLASH_MLA)
    monkeypatch.setattr(providers, "share_integers", lambda own, group: [own, others])
    providers.agree_on_libraries(Group(), cpu)
    assert providers._libraries_in_use(cpu) == [entries.HC_GEMM, entries.MEGA_MOE, entries.MQA_LOGITS]
    providers._warn_of_absent_libraries(tiny_config(dtype="bfloat16"), cpu)
    (warning,) = warnings_in(caplog)
    assert warning.endswith("serve this GPU for want of sgl-flash-mla==1.0.0; install finback's `blackwell` extra")


def test_blackwell_calls_only_those_matrices_slow_that_its_own_gemm_does_not_serve(monkeypatch):
    monkeypatch.setattr(cards, "capability", lambda device: (10, 0))
    choose_as_blackwell(monkeypatch, cpu := torch.device("cpu"))
    released = Matrix(torch.empty(1, 0), torch.empty(0, dtype=torch.uint8), Layout.BLOCKS, Format.Q8, 32, 32)
    model = {"released": released, "requantised": released._replace(scales=torch.empty(0))}
    assert providers.slow_matrices(model) == ["requantised"]
    cards.withdraw(["scaled_gemm"], cpu)
    assert providers.slow_matrices(model) == ["released", "requantised"]


def absent(package):
    raise metadata.PackageNotFoundError(package)


def broken(*_):
    raise OSError("undefined symbol:\n at::x")


@pytest.mark.parametrize(
    ("version", "kernel", "top_k", "obstacle"),
    [
        (absent, None, 8, "flashinfer-python is not installed; install finback's `cuda` extra"),
        (str, broken, 8, "flashinfer-python failed with OSError: undefined symbol: at::x"),
        (str, None, 4096, "it finds at most 2048 entries, and the model's index_topk is 4096"),
        (str, slice, 8, None),
    ],
    ids=["absent", "broken", "too-many", "working"],
)
def test_a_provider_that_cannot_serve_is_replaced_with_one_line(caplog, monkeypatch, version, kernel, top_k, obstacle):
    monkeypatch.setattr(providers.metadata, "version", version)
    monkeypatch.setattr(providers, "propose", lambda provider, *arguments: kernel(*arguments))
    config = tiny_config("cuda", dsa_topk_backend="flashinfer", json_model_override_args={"index_topk": top_k})
    chosen = providers.with_working_providers(config, torch.device("cpu")).dsa_topk_backend
    assert chosen == ("finback" if obstacle else "flashinfer")
    assert warnings_in(caplog) == ([f"--dsa-topk-backend flashinfer is not used: {obstacle}"] if obstacle else [])


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("count", [16, 512, 2048])
def test_the_library_itself_finds_the_best_columns(provider, count):
    """The op would mend a wrong proposal, so its parity alone does not show that the library is called rightly."""
    torch.manual_seed(0)
    scores = torch.randn(6, 32_768, device="cuda")
    lengths = [0, 5, count, count + 1, 2049, 30_000]
    proposed = propose(provider, scores, torch.tensor(lengths, dtype=torch.int32, device="cuda"), count)
    assert proposed.shape[1] >= count
    for row, length, columns in zip(scores, lengths, proposed, strict=True):
        expected = row[:length].topk(min(length, len(columns))).values
        assert row[columns[: len(expected)]].sort(descending=True).values.equal(expected)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("model", ["v41-tiny", "v32-tiny"])
def test_a_provider_serves_in_graphs_with_the_same_bits(monkeypatch, model, provider):
    from finback_kernels.indexer import entries_gpu as indexer

    def serve(backend):
        flags = {"cuda_graph_bs_decode": [2], "cuda_graph_bs_prefill": [256], "max_running_requests": 2}
        path = str(TINY.parent / model / "model")
        driver = Driver(tiny_config("cuda", model_path=path, dsa_topk_backend=backend, **flags))
        sequences = driver.generate([driver.random_ids(200), driver.random_ids(30)], 8, LogprobParams())
        return [(sequence.token_ids, sequence.logprobs) for sequence in sequences], driver.worker.state()

    called = set()
    monkeypatch.setattr(indexer, "propose", lambda name, *rest: called.add(name) or propose(name, *rest))
    expected, _ = serve("finback")
    assert not called
    actual, state = serve(provider)
    assert actual == expected and called == {provider}
    assert state["kernel_providers"]["indexer top-k"].startswith(PACKAGES[provider])
    assert state["step_counts"]["decode_graph"] == 7 and state["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
