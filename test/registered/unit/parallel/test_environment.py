"""What a rank sets up around the libraries: their variables, Gloo's interface, its CPUs, and NCCL's errors."""

import os
import socket
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from msgspec.structs import replace

from finback.config.layout import RankInfo
from finback.errors import StartupError
from finback.parallel import collectives, numa
from finback.parallel.environment import configure_libraries
from finback.parallel.groups import Group
from finback.worker import service
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=3)

TWO_NODES = {"nnodes": 2, "dist_init_addr": "127.0.0.1:5000"}


def variables(monkeypatch, given=None, **settings):
    config = replace(tiny_config(tp_size=2), **settings)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", found := dict(given or {}))
        configure_libraries(config)
    return found


def test_nvls_and_multicast_are_off_unless_asked_for(monkeypatch):
    found = variables(monkeypatch)
    assert (found["NCCL_NVLS_ENABLE"], found["TORCH_SYMM_MEM_DISABLE_MULTICAST"]) == ("0", "1")
    assert found["NCCL_RUNTIME_CONNECT"] == found["NCCL_GRAPH_REGISTER"] == "0"
    assert variables(monkeypatch, {"NCCL_NVLS_ENABLE": "2"})["NCCL_NVLS_ENABLE"] == "2"
    assert variables(monkeypatch, {"NCCL_NVLS_ENABLE": "0"}, enable_nccl_nvls=True)["NCCL_NVLS_ENABLE"] == "1"


@pytest.mark.parametrize("settings", [{}, TWO_NODES])
def test_ranks_of_one_machine_stay_on_loopback(monkeypatch, settings):
    found = variables(monkeypatch, **settings)
    assert found["GLOO_SOCKET_IFNAME"] == found["NCCL_SOCKET_IFNAME"] == "lo"


def test_gloo_takes_the_interface_of_the_route_to_node_0(monkeypatch):
    addresses = {"docker0": "172.17.0.1", "bond1": "127.0.0.1", "eth9": "fe80::1%eth9"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    found = variables(monkeypatch, **TWO_NODES)
    assert found["GLOO_SOCKET_IFNAME"] == "bond1" and "NCCL_SOCKET_IFNAME" not in found
    assert variables(monkeypatch, {"GLOO_SOCKET_IFNAME": "eth9"}, **TWO_NODES)["GLOO_SOCKET_IFNAME"] == "eth9"


def test_a_name_that_does_not_resolve_is_named(monkeypatch):
    def refuse(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    with pytest.raises(StartupError, match=r"no route to head \(Name or service not known\); give --dist-init-addr"):
        variables(monkeypatch, nnodes=2, dist_init_addr="head:5000")


SOCKETS = ["0-7,16-23\n"] * 2 + ["8-15,24-31\n"] * 2


@pytest.mark.parametrize(
    ("cpu_lists", "allowed", "expected"),
    [
        (SOCKETS, range(32), {*range(8, 16), *range(24, 32)}),
        (SOCKETS, range(12), {8, 9, 10, 11}),
        (SOCKETS, range(10), None),  # two ranks would share two CPUs
        (SOCKETS, range(8), None),
        (["0-31\n"] * 4, range(32), None),
        (["\n"] * 4, range(32), None),
        ([], range(32), None),
    ],
)
def test_every_thread_is_bound_to_the_cpus_next_to_the_gpu(monkeypatch, tmp_path, cpu_lists, allowed, expected):
    for gpu, text in enumerate(cpu_lists):
        (folder := tmp_path / f"0000:a{gpu}:00.0").mkdir()
        (folder / "local_cpulist").write_text(text)

    def card(gpu):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=0xA0 + gpu, pci_device_id=0)

    config, bound = tiny_config(tp_size=4), {}
    monkeypatch.setattr(numa, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_properties", card)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)
    binder = threading.Thread(target=numa.bind_to_numa_node, args=(config, RankInfo.of(config, 3)))
    binder.start()
    binder.join()
    assert bound.get(binder.native_id) == bound.get(os.getpid()) == expected


def test_an_nccl_error_keeps_its_cause(monkeypatch):
    def fail(*arguments, **options):
        raise dist.DistBackendError(
            "NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with NCCL_DEBUG=INFO for details)\n"
            "ncclSystemError: System call failed.\nLast error:\nError while creating shared memory segment /dev/shm/a\n"
            "Exception raised from create at NCCLUtils.cpp:94 (most recent call first):\nframe #0: c10::Error"
        )

    monkeypatch.setattr(dist, "all_reduce", fail)
    monkeypatch.setattr(service, "PEER_FAILURE_SECONDS", 0)
    with pytest.raises(collectives.CollectiveError) as caught:
        collectives.all_reduce(torch.zeros(1), Group(0, 2))
    for error in (caught.value, caught.value.__cause__):  # the second as from making a group
        assert service.describe_crash(error).endswith("Error while creating shared memory segment /dev/shm/a")


if __name__ == "__main__":
    run_tests(__file__)
