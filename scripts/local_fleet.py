#!/usr/bin/env python3
"""Runs a router, a prefill server, a decode server and a store on this machine's CPU, until Ctrl-C.

Any other flag goes to both servers, such as --model-path. It needs Linux, the `fleet` extra and sglang-router.
"""

import argparse
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

HOST = "127.0.0.1"
STOP_SECONDS = 20
SERVE = ("-m", "launch_server", "--device", "cpu", "--max-total-tokens", "16384", "--enable-cache-report")


class Fleet(ExitStack):
    """Its processes end when it is left, or as soon as one of them does."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: object) -> None:
        # With the node secret, pages would be served on every interface.
        env = {key: value for key, value in os.environ.items() if key != "FINBACK_NODE_SECRET"}
        with (self.folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=env, process_group=0)
        self._processes[name] = process
        self.callback(stop, process)

    def wait_until(self, condition: Callable[[], object]) -> None:
        while True:
            for name, process in self._processes.items():
                if process.poll() is not None:
                    lines = (self.folder / f"{name}.log").read_text(errors="replace").splitlines()
                    sys.exit("\n".join([f"The {name} has ended with status {process.returncode}:", *lines[-5:]]))
            with suppress(OSError):
                if condition():
                    return
            time.sleep(0.2)


def stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def free_ports(count: int, first: int) -> list[int]:
    """`first`, unless it is 0, and others of the system's choice."""
    with ExitStack() as stack:
        try:
            wanted = [first, *[0] * (count - 1)]
            return [stack.enter_context(socket.create_server((HOST, port))).getsockname()[1] for port in wanted]
        except (OSError, OverflowError) as error:
            sys.exit(f"Cannot listen on port {first} ({error}); choose another --port")


def is_ok(port: int, path: str) -> bool:
    with closing(HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200


def start_mooncake(fleet: Fleet, port: int, metrics_port: int) -> list[object]:
    """Returns the prefill server's flags for it. That server lends the memory."""
    import mooncake

    addresses = (
        f"--rpc_address={HOST}",
        f"--rpc_port={port}",
        f"--metrics_host={HOST}",
        f"--metrics_port={metrics_port}",
    )
    fleet.start("store", Path(mooncake.__path__[0], "mooncake_master"), *addresses)
    fleet.wait_until(lambda: socket.create_connection((HOST, port)).close() is None)
    settings = json.dumps({"master_server_address": f"{HOST}:{port}", "global_segment_size": "512mb"})
    return ["--hicache-storage-backend", "mooncake", "--hicache-storage-backend-extra-config", settings]


def run(fleet: Fleet, options: argparse.Namespace, flags: list[str]) -> None:
    router, prefill, decode, bootstrap, metrics, *store_ports = free_ports(7, options.port)
    print(f"Starting, with the logs in {fleet.folder}", flush=True)
    if options.store == "mooncake":
        store = start_mooncake(fleet, *store_ports)
    else:
        store = ["--hicache-storage-backend", "file", "--file-storage-path", fleet.folder]
    serve = sys.executable, *SERVE, *flags, "--host", HOST
    own = "--disaggregation-bootstrap-port", bootstrap, "--enable-hierarchical-cache", *store
    fleet.start("prefill-server", *serve, "--port", prefill, "--disaggregation-mode", "prefill", *own)
    fleet.start("decode-server", *serve, "--port", decode, "--disaggregation-mode", "decode")
    fleet.wait_until(lambda: is_ok(prefill, "/ready") and is_ok(decode, "/ready"))

    prefill_url, decode_url = f"http://{HOST}:{prefill}", f"http://{HOST}:{decode}"
    workers = "--pd-disaggregation", "--prefill", prefill_url, bootstrap, "--decode", decode_url
    addresses = "--host", HOST, "--port", router, "--prometheus-host", HOST, "--prometheus-port", metrics
    timeouts = "--health-check-timeout-secs", 25, "--shutdown-grace-period-secs", 1
    fleet.start("router", sys.executable, "-m", "sglang_router.launch_router", *workers, *addresses, *timeouts)
    fleet.wait_until(lambda: is_ok(router, "/readiness"))
    print(f"Ready at http://{HOST}:{router}, with prefill at {prefill_url} and decode at {decode_url}", flush=True)
    fleet.wait_until(lambda: False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--port", type=int, default=30000, help="the router's; 0 takes a free one (default: 30000)")
    parser.add_argument("--folder", type=Path, help="for the logs and the file store; by default a new one")
    parser.add_argument(
        "--store",
        choices=("file", "mooncake"),
        default="file",
        help="mooncake runs its master, and makes the prefill server listen on every interface (default: file)",
    )
    options, flags = parser.parse_known_args()
    if not all(map(importlib.util.find_spec, ("finback", "sglang_router", "mooncake"))):
        sys.exit(f'First: {sys.executable} -m pip install ".[fleet]" sglang-router')
    folder = options.folder or Path(tempfile.mkdtemp(prefix="finback_fleet_"))
    folder.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    with Fleet(folder) as fleet:
        run(fleet, options, flags)


if __name__ == "__main__":
    main()
