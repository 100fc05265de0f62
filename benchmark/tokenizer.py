"""Measures how many tokens the tokenizer processes can stream in a second. It needs no GPU and no torch.

    python benchmark/tokenizer.py [--tokenizer-worker-num N]

It starts a real server on a free loopback port, with a core for each tokenizer process if there are enough. Its
scheduler is simulated, on the same cores: each step gives every request one random token. Clients only count the
events. Each route is measured twice:

- Paced: steps come at a fixed rate, whatever the server does, and the figure is what the clients get by the clock.
  It needs an idle core for the clients too. A server that falls behind writes several events at a time, which makes
  each cheaper.
- In lockstep: a step waits until the clients have the last one's events, so each token takes a write of its own.
  The figure is all tokens for each second of the busiest tokenizer process's CPU time.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from array import array
from pathlib import Path

import numpy as np
import psutil
import uvloop
import zmq
from scheduler import cpu_seconds

from finback.messages import requests
from finback.messages.child import start_child
from finback.messages.frontends import Frontends
from finback.tokenizer.peers import MODULE as PEER_MODULE

HERE = Path(__file__).resolve().parent
TARGET_TOKENS_PER_SECOND = 40_000
PACE_VARIABLE = "BENCHMARK_PACE_FIFO"  # a byte written there asks the simulated scheduler for a step
TIMEOUT_SECONDS = 300
BODIES = {
    "/v1/chat/completions": lambda count: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": count},
    "/v1/completions": lambda count: {"prompt": "Hello", "max_tokens": count},
    "/generate": lambda count: {"text": "Hello", "sampling_params": {"max_new_tokens": count}},
    "/v1/messages": lambda count: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": count},
    "/v1/responses": lambda count: {"input": "Hello", "max_output_tokens": count},
}


def simulate_scheduler() -> None:
    config, folder = start_child("scheduler")
    link = Frontends(zmq.Context(), folder)
    link.send(requests.Ready(2**20, config.context_length, 4096))
    token_ids, random = _word_ids(Path(config.tokenizer_folder)), np.random.default_rng(0)
    pace, poller, running = os.open(os.environ[PACE_VARIABLE], os.O_RDWR), zmq.Poller(), {}
    link.register(poller)
    poller.register(pace, zmq.POLLIN)
    while ready := dict(poller.poll()):
        for message in link.drain():
            if isinstance(message, requests.Generate):
                running[message.key] = None
                link.send(requests.Outputs([requests.Output(message.key, [int(random.choice(token_ids))], 0, 0)]))
            elif isinstance(message, requests.Abort):
                running = {key: None for key in running if key not in message.keys}
            elif isinstance(message, requests.GetState):
                link.send(requests.Reply(message.key, {"internal_states": [], "state_age_seconds": 0.0}))
        if pace in ready and os.read(pace, 1):
            drawn = random.choice(token_ids, len(running)).tolist()
            decoded = requests.Decoded(array("q", running).tobytes(), array("i", drawn).tobytes())
            link.send(requests.Outputs([decoded]))


def _word_ids(folder: Path) -> np.ndarray:
    """Tokens of plain letters, which no detokenizer or parser holds back."""
    vocabulary = json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"]
    return np.array([token_id for token, token_id in vocabulary.items() if re.fullmatch("Ġ?[A-Za-z]+", token)])


def serve(argv: list[str]) -> None:
    num_cores = int(argv[argv.index("--tokenizer-worker-num") + 1])
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-num_cores:])
    from finback.entrypoints import cli
    from finback.tokenizer import children

    children.MODULES = {"scheduler": Path(__file__).stem}
    sys.exit(cli.serve(argv))


class Client(asyncio.Protocol):
    def __init__(self, request: bytes, progress: asyncio.Event) -> None:
        self.num_events = 0
        self._request, self._progress, self._last_byte = request, progress, b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        if data.startswith(b"HTTP/1.1") and not data.startswith(b"HTTP/1.1 200"):
            raise SystemExit(f"the server refused a request: {data.decode()}")
        self.num_events += (self._last_byte + data).count(b"\n\n")
        self._last_byte = data[-1:]
        self._progress.set()


async def measure(
    port: int, pids: list[int], pace: int, path: str, given: argparse.Namespace, *, paced: bool
) -> list[float]:
    """Returns the seconds that the run took: of the clock if `paced`, else of each process's CPU time."""
    num_clients, num_steps = given.clients, given.steps
    body = json.dumps(BODIES[path](num_steps + 2) | {"stream": True})
    request = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    loop, progress = asyncio.get_running_loop(), asyncio.Event()
    connections = [
        await loop.create_connection(lambda: Client(request, progress), "127.0.0.1", port) for _ in range(num_clients)
    ]

    async def await_events(count: int) -> None:
        for _, client in connections:
            while client.num_events < count:
                progress.clear()
                await progress.wait()
            client.num_events = 0

    await await_events(1)

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter()] if paced else list(map(cpu_seconds, pids)))

    began = clocks()
    for step in range(1, num_steps + 1):
        if paced:
            await asyncio.sleep(began[0] + step * num_clients / given.rate - time.perf_counter())
        os.write(pace, b".")
        if not paced:
            await await_events(1)
    if paced:
        await await_events(num_steps)
    seconds = clocks() - began
    for transport, _ in connections:
        transport.abort()
    await asyncio.sleep(0.5)  # for the server to drop them
    return seconds.tolist()


def measure_route(port: int, pids: list[int], pace: int, path: str, given: argparse.Namespace) -> float:
    """Prints both figures, and returns the paced one."""
    runs = (measure(port, pids, pace, path, given, paced=paced) for paced in (True, False))
    on_clock, of_processes = (uvloop.run(asyncio.wait_for(run, TIMEOUT_SECONDS)) for run in runs)
    rate, alone = (given.clients * given.steps / max(seconds) for seconds in (on_clock, of_processes))
    shares = ", ".join(f"{seconds:.2f}" for seconds in of_processes)
    print(f"{path:<22}{rate:>8,.0f} tokens/s paced;{alone:>8,.0f} for each CPU second in lockstep ({shares} s)")
    return rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model-path", default=str(HERE.parent / "test/data/v41-tiny/model"), help="for its tokenizer")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--steps", type=int, default=256, help="tokens for each client")
    parser.add_argument("--rate", type=float, default=44_000, help="tokens a second that a paced run offers")
    parser.add_argument("--routes", nargs="+", choices=BODIES, default=list(BODIES))
    parser.add_argument("--tokenizer-worker-num", default="1")
    given, flags = parser.parse_known_args()
    flags = ["--model-path", given.model_path, "--load-format", "dummy", *flags, "--host", "127.0.0.1", "--port", "0"]
    flags += ["--tokenizer-worker-num", given.tokenizer_worker_num]
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(fifo := f"{folder}/pace")
        pace, environment = os.open(fifo, os.O_RDWR), os.environ | {PACE_VARIABLE: fifo}
        command = [sys.executable, __file__, "serve", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
            try:
                port = _await_port(server)
                threading.Thread(target=server.stderr.read, daemon=True).start()  # a full pipe would stop the server
                children = psutil.Process(server.pid).children()
                pids = [server.pid, *(child.pid for child in children if PEER_MODULE in child.cmdline())]
                rates = [measure_route(port, pids, pace, path, given) for path in given.routes]
            finally:
                server.terminate()
    return int(min(rates) < TARGET_TOKENS_PER_SECOND)


def _await_port(server: subprocess.Popen[str]) -> int:
    log = ""
    for line in server.stderr:
        log += line
        if address := re.search(r"Serving .* at http://127\.0\.0\.1:(\d+)", line):
            return int(address[1])
    raise SystemExit(f"the server did not start:\n{log}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve", *arguments]:
            serve(arguments)
        case [folder] if PACE_VARIABLE in os.environ:
            simulate_scheduler()
        case _:
            sys.exit(main())
