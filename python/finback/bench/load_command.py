"""`finback bench traffic`: runs the workloads of `loads.py` through HTTP, on a preset or on a running server."""

import argparse
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import uvloop

from finback import __version__
from finback.bench.loads import Loads, Shape
from finback.bench.presets import PRESETS
from finback.bench.remote import Json, ServerError, add_address, connect, positive

DEFAULT_WORKLOADS = ["traffic-64", "traffic-256", "cached-131072", "beside-131072"]
COLUMNS = f"{'workload':<16}{'output tok/s':>13}{'TTFT ms':>10}{'p99':>9}{'ITL ms':>10}{'p99':>9}"


def main(argv: list[str]) -> int:
    parser = _parser()
    options, flags = parser.parse_known_args(argv)
    if flags and not options.preset:
        parser.error(f"unrecognized arguments: {' '.join(flags)}; a server's flags need --preset")
    if options.json:
        options.json.touch()  # a path that cannot be written must not cost the run
    if options.api_key:
        flags += ["--api-key", options.api_key]
    with serve_preset(options.preset, flags) if options.preset else nullcontext(options.base_url) as url:
        return uvloop.run(_run(url, options))


@contextmanager
def serve_preset(name: str, flags: list[str]) -> Iterator[str]:
    """Runs `finback serve` on the preset's dummy weights, and gives its address once it is ready."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS[name].settings))
        command = [sys.executable, "-m", "launch_server", "--model-path", folder, "--load-format", "dummy"]
        with run_server([*command, "--skip-tokenizer-init", *flags], Path(folder, "server.log")) as url:
            yield url


@contextmanager
def run_server(command: list[str], log_path: Path) -> Iterator[str]:
    """Runs a finback or SGLang server on a free port, and gives its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--log-level", "info"]
    with log_path.open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while b"ready to roll" not in log_path.read_bytes():
                if server.poll() is not None:
                    cause = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise ServerError(f"the server did not start: {cause.removeprefix('finback: error: ')}")
                time.sleep(0.1)
            scheme = "https" if b"https://127.0.0.1:%d" % port in log_path.read_bytes() else "http"
            yield f"{scheme}://127.0.0.1:{port}"
        finally:
            server.terminate()


async def _run(url: str, options: argparse.Namespace) -> int:
    """Prints each result and rewrites the file as soon as it has it. Returns 1 if a workload failed."""
    shape = Shape(options.input_len, options.output_len, options.vocab_size, options.streams)
    rows: dict[str, Json] = {}
    async with connect(url, options.api_key) as server:
        loads, model = Loads(server, shape), options.preset or await server.model_name()
        print(f"{model}: {shape.input_len} tokens in, {shape.output_len} out", COLUMNS, sep="\n", flush=True)
        for name in options.workloads:
            kind, _, size = name.partition("-")
            try:
                rows[name] = await loads.run(kind, int(size))
            except ServerError as error:
                rows[name] = {"error": str(error)}
            print(_describe(name, rows[name]), flush=True)
            if options.json:
                report = {"version": __version__, "model": model, **vars(shape), "workloads": rows}
                options.json.write_text(json.dumps(report, indent=2) + "\n")
    return int(any("error" in row for row in rows.values()))


def _describe(name: str, row: Json) -> str:
    if "error" in row:
        return f"{name:<16}failed: {row['error']}"
    throughput = f"{row['output_tokens_per_second']:.0f}" if "output_tokens_per_second" in row else "-"
    line = f"{name:<16}{throughput:>13}"
    for spread in (row["ttft_ms"], row.get("itl_ms")):
        line += f"{spread['median']:>10.1f}{spread['p99']:>9.1f}" if spread else f"{'-':>10}{'-':>9}"
    if "slowdown" in row:
        line += f"  the prefill took {row['slowdown']:.2f}x its time alone"
    if "cached_tokens" in row:
        line += f"  {row['cached_tokens']} tokens were cached"
    return line


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finback bench traffic",
        description="Times what streaming clients see while prompts arrive, on a preset or on a running finback or "
        "SGLang server.",
        epilog="With --preset, any flag of `finback serve` goes to the server.",
        allow_abbrev=False,
    )
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--preset", choices=PRESETS, help="start a server with this model, in place of --base-url")
    add_address(parser)
    add(
        "--workloads",
        type=_workload,
        nargs="+",
        default=DEFAULT_WORKLOADS,
        metavar="NAME",
        help=f"traffic-CLIENTS, burst-CLIENTS, cached-TOKENS or beside-TOKENS (default: {' '.join(DEFAULT_WORKLOADS)})",
    )
    add("--input-len", type=positive, default=2048, metavar="N", help="a client's prompt tokens" + default)
    add("--output-len", type=positive, default=256, metavar="N", help="a client's output tokens" + default)
    add("--streams", type=positive, default=8, metavar="N", help="that decode beside a long prompt" + default)
    add("--vocab-size", type=positive, default=10_000, metavar="N", help="prompts have ids below this" + default)
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def _workload(name: str) -> str:
    if not re.fullmatch(r"(traffic|burst|cached|beside)-[1-9][0-9]*", name):
        raise argparse.ArgumentTypeError(f"{name} is not like traffic-64, burst-64, cached-131072 or beside-131072")
    return name
