"""The command line of `finback doctor`. Only its ranks use the GPUs."""

import argparse
import json
import logging
import os
import platform
import tempfile
import time
from pathlib import Path

import msgspec

from finback.bench.presets import PRESETS
from finback.config import Config
from finback.config.parsing import parse_flags
from finback.config.resolution import resolve_flags
from finback.doctor.findings import Request
from finback.doctor.report import Report
from finback.doctor.supervision import examine_node
from finback.entrypoints.command_line import read_command_line
from finback.errors import StartupError
from finback.messages.child import set_up_logging
from finback.worker.self_test.store import versions

DEFAULT_MODEL = "v41-slice"
PROMPT = """The fin whale is the second longest animal alive. It spends the summer in cold water, where it may eat two \
tonnes of krill in a day, and most populations swim towards the equator in autumn. Its song lies near 20 Hz, at the \
edge of human hearing, and carries for hundreds of kilometres.

Question: a whale swims 37 km/h for 45 minutes, and then 12 km/h for 2.5 hours. How far does it go?
Answer: 37 * 0.75 + 12 * 2.5 = 27.75 + 30 = 57.75 km.

```python
def distance(legs: list[tuple[float, float]]) -> float:
    return sum(speed * hours for speed, hours in legs)
```

长须鲸是世界上第二大的动物。它们夏天在寒冷的海域觅食。Le rorqual commun vit dans tous les océans.
{"species": "Balaenoptera physalus", "length_m": 25.9, "threatened": true}
"""


def main(argv: list[str]) -> int:
    options, others = _parser().parse_known_args(argv)
    given = read_command_line(others)
    set_up_logging("doctor", "info")
    request = Request(time.time(), "model_path" in given, options.prompt)
    with tempfile.TemporaryDirectory(prefix="finback-") as folder:
        if not request.compares_layers:
            Path(folder, "config.json").write_text(json.dumps(PRESETS[DEFAULT_MODEL].settings))
            given |= {"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True}
        flags = parse_flags(given)
        logging.getLogger("finback").setLevel(flags.log_level.upper())
        report = Report(_describe_host(), {}, {})
        try:
            config = resolve_flags(flags)
            if config.device == "cpu" and flags.device != "cpu":
                raise StartupError("no CUDA device is found, so `finback serve` would run on the CPU")
            report.launch = _describe_launch(config, request)
            report.ranks = examine_node(config, request)
        except StartupError as error:
            report.refusal = str(error)
    print(report, flush=True)
    if options.json:
        options.json.write_bytes(msgspec.json.encode(report))
    return 1 if report.problems() else 0


def _describe_host() -> dict[str, str]:
    system = f"{platform.system()} {platform.release()} on {platform.machine()}, {os.cpu_count()} CPUs"
    return versions() | {"Python": platform.python_version(), "system": system}


def _describe_launch(config: Config, request: Request) -> dict[str, str]:
    """It holds no path, address or key, so that the report can be made public."""
    has_weights = request.compares_layers and config.load_format != "dummy"
    sizes = f"TP {config.tp_size}, attention DP {config.attn_dp_size}, EP {config.ep_size}, replicas {config.dp_size}"
    sizes += f", PP {config.pp_size}" if config.pp_size > 1 else ""
    return {
        "model": f"{config.model.architecture} in {config.dtype}, {'its own' if has_weights else 'random'} weights",
        "layout": f"{sizes}, nodes {config.nnodes}, --moe-a2a-backend {config.moe_a2a_backend}",
        "drafter": config.speculation.drafter if config.speculation else "none",
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finback doctor",
        description="Checks this machine's kernels and links, and prints a report. With --model-path it also compares "
        "the kernels with their twins on that model's weights, layer by layer.",
        epilog="Every other flag is one of `finback serve`. The exit status is 1 if the report lists a problem.",
        allow_abbrev=False,
    )
    parser.add_argument("--prompt", default=PROMPT, metavar="TEXT", help="what to run through the model's weights")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every single check to this file")
    return parser
