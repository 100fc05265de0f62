"""The settings of NCCL, Gloo and torch's symmetric memory, which read them from the environment."""

import os
import socket

import psutil

from finback.config import Config
from finback.config.layout import store_address
from finback.errors import StartupError

LOOPBACK = "lo"


def configure_libraries(config: Config) -> None:
    """Call this before any process group is made. A variable that the user has set wins over a default."""
    defaults = {
        # Both need a working fabric manager, and fail or hang without one. Our kernels use no multicast.
        "NCCL_NVLS_ENABLE": "0",
        "TORCH_SYMM_MEM_DISABLE_MULTICAST": "1",
        # Otherwise NCCL makes an algorithm's buffers when a size first chooses it, after the pools have the memory.
        "NCCL_RUNTIME_CONNECT": "0",
        # Graphs share their temporaries' addresses, and SGLang reports hangs when NCCL registers those.
        "NCCL_GRAPH_REGISTER": "0",
    }
    # Gloo would take the address of the host's name, which is often loopback or on another network.
    if interface := LOOPBACK if config.nnodes == 1 else interface_towards(*store_address(config)):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    if interface == LOOPBACK:
        defaults["NCCL_SOCKET_IFNAME"] = interface
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    if config.enable_nccl_nvls:
        os.environ["NCCL_NVLS_ENABLE"] = "1"


def interface_towards(host: str, port: int) -> str | None:
    """The interface that holds the address from which this machine reaches `host`."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # looks up the route, and sends nothing
            own = probe.getsockname()[0]
    except OSError as error:
        raise StartupError(
            f"this node has no route to {host} ({error.strerror}); give --dist-init-addr an address of node 0"
        ) from None
    names = {entry.address.partition("%")[0]: name for name, held in psutil.net_if_addrs().items() for entry in held}
    return names.get(own)
