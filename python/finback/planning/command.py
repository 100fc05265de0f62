"""The command line of `finback plan`. torch is imported once the flags have been read."""

import argparse
import json
import logging
import math
import shlex
from typing import TYPE_CHECKING, Any

import msgspec

from finback.config import Config
from finback.config.environment import report_environment
from finback.config.memory import GIB
from finback.config.parsing import parse_flags, spelling
from finback.entrypoints.command_line import read_command_line
from finback.planning.gpus import GPUS
from finback.planning.kernels import kernels_by_op

if TYPE_CHECKING:
    from finback.planning.budget import Budget

DOES_NOT_FIT = 3  # 1 and 2 are for errors


def main(argv: list[str]) -> int:
    options, others = (parser := _parser()).parse_known_args(argv)
    if not (options.gpu or options.gpu_memory_gib):
        parser.error("one of the arguments --gpu --gpu-memory-gib is required")
    gpu = GPUS[options.gpu or "h100"]
    gpu = gpu._replace(memory_bytes=options.gpu_memory_gib or gpu.memory_bytes)
    flags = parse_flags(read_command_line(others))
    report_environment(flags)
    from finback.planning.planner import GPUS_PER_NODE, Planner

    logging.getLogger("finback.worker.sizing").setLevel(logging.ERROR)  # the verdict says what it would warn of
    planner = Planner(flags, gpu)
    budget = planner.budget(planner.config)
    stages = planner.stage_budgets(planner.config)
    kernels = kernels_by_op(planner.config, gpu) if options.kernels else {}
    if not options.json:
        for op, names in kernels.items():
            print(f"{op:<28}{', '.join(names)}")
        print("\n".join(_describe(planner.config, budget, stages, planner.notes)), flush=True)
    remedy = planner.remedy() if budget.problem else None
    if options.json:
        verdict = {"total_bytes": budget.total_bytes, "fits": not budget.problem, "remedy": remedy and remedy[0]}
        chunk = {"chunked_prefill_size": planner.config.chunked_prefill_size * planner.config.attn_dp_size}
        named = {"kernels": kernels} if options.kernels else {}
        print(
            json.dumps(
                msgspec.structs.asdict(budget) | chunk | verdict | named | _stages(planner.config, stages), indent=2
            )
        )
    elif remedy:
        change, capacity = remedy[0], remedy[1].token_capacity
        num_ranks = change.get("tp_size", planner.config.tp_size) * change.get("pp_size", planner.config.pp_size)
        has_grown = num_ranks > max(GPUS_PER_NODE, planner.config.ranks_per_replica)
        nodes = " Ranks on several machines also need --nnodes." if has_grown else ""
        print(f"It would fit {_spell(change)}, and hold {capacity:,} tokens.{nodes}")
    elif budget.problem:
        print("No change of flags that was tried makes it fit.")
    return DOES_NOT_FIT if budget.problem else 0


def _stages(config: Config, stages: list["Budget"]) -> dict[str, Any]:
    if config.pp_size == 1:
        return {}
    each = [msgspec.structs.asdict(stage) | {"total_bytes": stage.total_bytes} for stage in stages]
    return {"pp_layer_partition": config.pp_layer_partition, "stages": each}


def _rows(budget: "Budget") -> dict[str, int]:
    return {
        "weights": budget.weight_bytes,
        "Engram tables": budget.engram_bytes,
        "cache": budget.cache_bytes,
        "graphs": budget.graph_bytes,
        "eager steps and sampler": budget.working_bytes,
        "driver and communication": budget.system_bytes,
        "total": budget.total_bytes,
        "the GPU has": budget.gpu_bytes,
    }


def _describe(config: Config, budget: "Budget", stages: list["Budget"], notes: list[str]) -> list[str]:
    layout = f"TP {config.tp_size}, attention DP {config.attn_dp_size}, EP {config.ep_size}"
    layout += f", PP {config.pp_size}" if config.pp_size > 1 else ""
    lines = [f"{config.model.architecture} at {layout}; GiB on each GPU, of {config.num_ranks}:"]
    if config.pp_size > 1:
        lines.append(f"  {'layers of each stage':<26}" + "".join(f"{count:>8}" for count in config.pp_layer_partition))
    columns = [_rows(stage) for stage in stages]
    lines += [f"  {name:<26}" + "".join(f"{each[name] / GIB:>8.2f}" for each in columns) for name in columns[0]]
    if budget.host_engram_bytes:
        lines.append(f"Each node also pins {budget.host_engram_bytes / GIB:.1f} GiB of host memory for Engram.")
    if budget.host_cache_bytes:
        lines.append(f"Each node also pins {budget.host_cache_bytes / GIB:.1f} GiB of host memory for the KV cache.")
    lines += [f"{note}." for note in notes]
    if budget.token_capacity:
        lines.append(
            f"Each attention group holds {budget.token_capacity:,} tokens and runs up to "
            f"{budget.max_running_requests} requests, each of up to {budget.max_request_tokens:,} tokens."
        )
    return [*lines, f"It does not fit: {budget.problem}." if budget.problem else "It fits."]


def _spell(change: dict[str, Any]) -> str:
    added = [f"{spelling(name)} {shlex.quote(json.dumps(value))}" for name, value in change.items() if value]
    removed = [spelling(name) for name, value in change.items() if not value]
    clauses = {"with": " ".join(added), "without": " or ".join(removed)}
    return " and ".join(f"{word} {flags}" for word, flags in clauses.items() if flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="finback plan",
        description="Prints a launch's memory on each GPU, and whether it fits. It needs no GPU and no weights.",
        epilog=f"Every other flag is one of `finback serve`. The exit status is {DOES_NOT_FIT} if it does not fit.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, help="it decides the memory and the weights' layout")
    parser.add_argument(
        "--gpu-memory-gib", type=_gibibytes, metavar="GIB", help="another size of that GPU, or of a Hopper GPU"
    )
    parser.add_argument("--kernels", action="store_true", help="also name each op's kernels, from a dry run")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    return parser


def _gibibytes(text: str) -> int:
    try:
        size = float(text)
    except ValueError:
        size = math.nan
    if not 0 < size < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of GiB")
    return round(size * GIB)
