"""Prefill and decode servers for tests, and the real routers to put in front. All of it stays on loopback."""

import itertools
import os
import random
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from finback import Engine
from support.server import Server, wait_until

LOOPBACK = "127.0.0.1"
# With the node secret set, UCX would listen on every interface.
ON_LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "^sm"}
_rooms = itertools.count(1)
# Below the ports that Linux gives to outgoing connections, which could take one before it is bound.
_ports = iter(random.SystemRandom().sample(range(10_000, 29_000, 2), 9000))


def free_port():
    """The port after it is free too. This process gives out neither again."""
    while True:
        port = next(_ports)
        with suppress(OSError), socket.create_server((LOOPBACK, port)):
            socket.create_server((LOOPBACK, port + 1)).close()
            return port


def new_room(port):
    """The fields that a router adds to both halves of a request."""
    return {"bootstrap_host": LOOPBACK, "bootstrap_port": port, "bootstrap_room": next(_rooms)}


@contextmanager
def launch_router(*flags, package="sglang_router", num_workers):
    """`sglang_router` or `smg`, from when that many workers are healthy until the block ends."""
    port = free_port()
    own = ["--host", LOOPBACK, "--port", port, "--prometheus-host", LOOPBACK, "--prometheus-port", free_port()]
    command = [sys.executable, "-m", f"{package}.launch_router", *map(str, [*own, *flags])]
    url = f"http://{LOOPBACK}:{port}"
    with tempfile.TemporaryDirectory() as folder, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        log_path = Path(folder, "router.log")
        with log_path.open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        router = Server(process, log_path, url, http)

        def is_ready():
            assert process.poll() is None, router.log()
            with suppress(httpx.TransportError):
                return sum(worker["is_healthy"] for worker in http.get("/workers").json()["workers"]) == num_workers

        try:
            wait_until(is_ready, 120)
            yield router
        finally:
            process.kill()
            process.wait()


def is_at_rest(info):
    """Whether a server, by its `/server_info`, holds no request, page or slot."""
    handover = info["disaggregation"]
    return not (handover["num_open"] or handover.get("num_slots_in_use")) and all(
        state["num_running_reqs"] == state["num_waiting_reqs"] == 0
        and all(pool["free"] + pool["evictable"] == pool["size"] for pool in state["pools"].values())
        for state in info["internal_states"]
    )


@dataclass
class EnginePair:
    """Acts as one engine, by sending each request to both as a router does."""

    prefill: Engine
    decode: Engine
    port: int

    def generate(self, *arguments, **fields):
        """A stream is read to its end."""
        fields |= new_room(self.port)
        with ThreadPoolExecutor(1) as thread:
            first_half = thread.submit(self.prefill.generate, *arguments, **fields | {"stream": False})
            reply = self.decode.generate(*arguments, **fields)
            reply = list(reply) if fields.get("stream") else reply
            first_half.result()
        return reply

    def assert_at_rest(self):
        wait_until(lambda: is_at_rest(self.prefill.get_server_info()) and is_at_rest(self.decode.get_server_info()))


@contextmanager
def engine_pair(prefill, decode, **both):
    """The two start side by side."""
    port = free_port()
    prefill = both | {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": port} | prefill
    decode = both | {"disaggregation_mode": "decode"} | decode
    with ExitStack() as stack:
        with ThreadPoolExecutor(2) as threads:
            engines = list(threads.map(lambda flags: stack.enter_context(Engine(**flags)), (prefill, decode)))
        yield EnginePair(*engines, port)
