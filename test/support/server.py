"""Launches a server for tests."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import orjson

TINY_V41 = str(Path(__file__).parents[1] / "data/v41-tiny/model")
LAUNCH = (sys.executable, "-m", "launch_server")


@dataclass
class Launch:
    process: subprocess.Popen
    log_path: Path

    def log(self):
        return self.log_path.read_text(errors="replace")

    def await_log(self, pattern, timeout=300):
        """Returns the first match in the log of a process that must still run."""
        deadline = time.monotonic() + timeout
        while True:
            exited, log = self.process.poll() is not None, self.log()
            assert not exited and time.monotonic() < deadline, f"the server did not start:\n{log[-8000:]}"
            if match := re.search(pattern, log):
                return match
            time.sleep(0.05)

    @contextmanager
    def when_ready(self, timeout=300):
        url = self.await_log(r"Serving .* at (http://\S+)\n[\s\S]*ready to roll", timeout)[1]
        with httpx.Client(base_url=url, timeout=timeout, trust_env=False) as http:
            yield Server(self.process, self.log_path, url, http)


@dataclass
class Server(Launch):
    url: str
    http: httpx.Client

    def post(self, path, **body):
        """The JSON reply, which must have status 200."""
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, f"{reply.status_code} {reply.text}\n{self.log()[-4000:]}"
        return reply.json()

    def generate(self, **body):
        return self.post("/generate", **body)

    def stream(self, path="/generate", **body):
        """Yields the events. Closing the generator drops the connection."""
        with self.http.stream("POST", path, json={**body, "stream": True}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line == "data: [DONE]":
                    return
                if line and not line.startswith(":"):
                    yield orjson.loads(line.removeprefix("data: "))
        raise AssertionError("the stream ended without [DONE]")

    def remarks(self):
        """The log since start-up, but for throughput and for requests that failed through no fault of the server."""
        lines = self.log().partition("ready to roll!\n")[2].splitlines()
        return [line for line in lines if not re.search(r"tokens/s$|server\] WARNING .* failed with (4..|503) ", line)]

    def state(self):
        """The first attention group's entry of `/server_info`."""
        return self.http.get("/server_info").json()["internal_states"][0]


@contextmanager
def launch(model, *flags, command=LAUNCH, env=None):
    """Runs the command until the block ends, without waiting for it to be ready."""
    with tempfile.TemporaryDirectory() as folder:
        log_path = Path(folder, "server.log")
        with log_path.open("wb") as log:
            arguments = [*command, "--model-path", str(model), "--port", "0", *map(str, flags)]
            process = subprocess.Popen(arguments, stdout=log, stderr=log, env=env)
        try:
            yield Launch(process, log_path)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def launch_server(model, *flags, timeout=300, command=LAUNCH, env=None):
    """Serves `model` on a free port, with command-line `flags`, from when it is ready until the block ends."""
    with launch(model, *flags, command=command, env=env) as started, started.when_ready(timeout) as server:
        yield server


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.02)
