"""Times SGLang and finback on `v41-slice`, one after the other on one card, with the same requests through HTTP.

    python benchmark/peer/compare.py RESULTS_FOLDER --sglang-python SGLANG_VENV/bin/python

The folder gets each server's log and figures. The table at the end has every engine whose figures are in the folder.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sglang_setup
import uvloop
from steps import time_step, warm_up
from table import describe

from finback.bench.load_command import run_server
from finback.bench.loads import Loads, Shape
from finback.bench.presets import PRESETS, Workload
from finback.bench.remote import Json, Remote, ServerError, connect

ENGINES = ("sglang", "finback")
DEFAULT_WORKLOADS = ["decode-1", "decode-8", "decode-64", "prefill-512", "prefill-8192", "traffic-64", "traffic-256"]
SETTINGS = PRESETS["v41-slice"].settings
SHAPE = Shape(input_len=2048, output_len=256, vocab_size=128_000, num_streams=8)  # below the special tokens
CHUNK_TOKENS = 8192
SPARE_TOKENS = 512  # of context, after the longest prompt
COMMON_FLAGS = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-total-tokens", "1000000"]


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    paths = {engine: options.folder / f"{engine}.json" for engine in ENGINES}
    has_failed = False
    for engine in options.engines:
        print(f"Starting {engine}; its log is {options.folder / engine}.log", flush=True)
        paths[engine].unlink(missing_ok=True)
        try:
            with serve(engine, options) as url:
                rows = uvloop.run(measure(url, options.workloads, paths[engine]))
            has_failed |= any("error" in row for row in rows.values())
        except (ServerError, OSError) as error:
            print(f"{engine}: {error}", file=sys.stderr)
            has_failed = True
    print(describe({engine: json.loads(path.read_text()) for engine, path in paths.items() if path.exists()}))
    return int(has_failed)


@contextmanager
def serve(engine: str, options: argparse.Namespace) -> Iterator[str]:
    """finback keeps its defaults."""
    with tempfile.TemporaryDirectory() as model:
        if engine == "sglang":
            sglang_setup.write_model(SETTINGS, Path(model))
            command = [options.sglang_python, str(sglang_setup.SERVER), *COMMON_FLAGS, *sglang_setup.FLAGS]
            command += ["--context-length", str(context_length(options.workloads)), *options.sglang_flags]
        else:
            Path(model, "config.json").write_text(json.dumps(SETTINGS))
            command = [sys.executable, "-m", "launch_server", *COMMON_FLAGS, *options.finback_flags]
        with run_server([*command, "--model-path", model], options.folder / f"{engine}.log") as url:
            yield url


def context_length(workloads: list[str]) -> int:
    """No more than is needed: on Hopper, SGLang's decode graphs are built for the whole context."""
    longest = CHUNK_TOKENS
    for kind, size in (name.split("-") for name in workloads):
        if kind in ("prefill", "cached", "beside"):
            longest = max(longest, int(size))
    return longest + SPARE_TOKENS


async def measure(url: str, workloads: list[str], path: Path) -> dict[str, Json]:
    """Rewrites the file after each workload, so that an interrupted run leaves it."""
    rows: dict[str, Json] = {}
    async with connect(url) as server:
        info = await server.call("/server_info")
        report = {"card": _card(), "version": info["version"], "workloads": rows}
        loads = Loads(server, SHAPE)
        await warm_up(server, CHUNK_TOKENS, SHAPE)
        for name in workloads:
            try:
                rows[name] = await _run(server, loads, name)
            except ServerError as error:
                rows[name] = {"error": str(error)}
            print(name, json.dumps(rows[name]), flush=True)
            path.write_text(json.dumps(report, indent=2) + "\n")
    return rows


async def _run(server: Remote, loads: Loads, name: str) -> Json:
    kind, size = name.split("-")
    if kind in ("decode", "prefill"):
        return await time_step(server, Workload.parse(name), SHAPE.vocab_size)
    return await loads.run(kind, int(size))


def _card() -> str:
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).strip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="for the logs and the figures")
    add("--sglang-python", default=sys.executable, metavar="PATH", help="a Python that has SGLang (default: this one)")
    add("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    add("--workloads", type=_workload, nargs="+", default=DEFAULT_WORKLOADS, metavar="NAME")
    for engine in ENGINES:
        add(f"--{engine}-flags", type=shlex.split, default=[], metavar="FLAGS", help=f"as in --{engine}-flags='--a 1'")
    return parser


def _workload(name: str) -> str:
    if not re.fullmatch(r"(decode|prefill|traffic|burst|cached|beside)-[1-9][0-9]*", name):
        raise argparse.ArgumentTypeError(f"{name} is not like decode-8, prefill-512, traffic-64 or cached-131072")
    return name


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
