"""The command line of `finback bench`."""

import argparse
import json
import tempfile
from pathlib import Path

from finback.bench.model import Benchmark, drafter_flags, engine_flags, image_flags
from finback.bench.presets import DEFAULT_WORKLOADS, LONG_WORKLOADS, PRESETS, Workload
from finback.bench.remote import positive
from finback.entrypoints.command_line import read_command_line
from finback.errors import StartupError


def main(argv: list[str]) -> int:
    options, others = _parser().parse_known_args(argv)
    preset = PRESETS[options.preset]
    workloads = list(dict.fromkeys([*options.workloads, *(LONG_WORKLOADS if options.long_context else ())]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(preset.settings))
        flags, config = engine_flags(folder, read_command_line(others))
        if config.num_ranks == 1 and config.load_format == "dummy":
            flags.setdefault("loopback_ranks", preset.loopback_ranks)
        if options.profile and config.device != "cuda":
            raise StartupError("--profile reports GPU kernels, and this run has no GPU; leave it out")
        verifying = [workload for workload in workloads if workload.verifies]
        with_drafter = drafter_flags(flags, config, verifying) if verifying else None
        flags["speculative_algorithm"] = None
        seeing = [workload for workload in workloads if workload.image]
        with_tower, vision = image_flags(flags, config) if seeing else (None, None)
        benchmark = Benchmark(options.preset, config, options.samples, options.json, profile=options.profile)
        if plain := [workload for workload in workloads if not (workload.verifies or workload.image)]:
            benchmark.run("default", flags, plain)
        if with_drafter:
            benchmark.run("drafter", with_drafter, verifying)
        if with_tower:
            benchmark.run("images", with_tower, seeing, vision)
        compared = [workload for workload in workloads if workload in preset.comparison.workloads]
        if compared and not options.no_comparison:
            benchmark.run(preset.comparison.name, flags | preset.comparison.flags, compared)
    return int(benchmark.failed)


def _parser() -> argparse.ArgumentParser:
    epilog = "`finback bench traffic`, `serve`, `speculation` and `sampling` each have their own --help."
    parser = argparse.ArgumentParser(prog="finback bench", epilog=epilog, allow_abbrev=False)
    model = parser.add_subparsers(required=True).add_parser(
        "model",
        help="time a DeepSeek preset against its floors",
        description="Times a preset with dummy weights through Engine, and prints each workload beside its floor.",
        epilog="Any flag of `finback serve` goes to the engine.",
        allow_abbrev=False,
    )
    model.add_argument("--preset", choices=PRESETS, required=True)
    model.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    model.add_argument(
        "--workloads",
        type=_workload,
        nargs="+",
        default=DEFAULT_WORKLOADS,
        metavar="NAME",
        help="prefill-TOKENS, decode-REQUESTS[@CONTEXT], verify-REQUESTS[@CONTEXT] for a step with the drafter, "
        "image-new or image-repeated "
        f"(default: {' '.join(workload.name for workload in DEFAULT_WORKLOADS)})",
    )
    long_names = " and ".join(workload.name for workload in LONG_WORKLOADS)
    model.add_argument("--long-context", action="store_true", help=f"add {long_names}")
    model.add_argument("--profile", action="store_true", help="also say where the time of the GPU goes")
    model.add_argument("--no-comparison", action="store_true", help="skip the second engine, which has a feature off")
    model.add_argument("--samples", type=positive, default=5, metavar="N", help="timings to a median (default: 5)")
    return parser


def _workload(name: str) -> Workload:
    try:
        return Workload.parse(name)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{name} is not like prefill-512, decode-8, decode-8@4096, verify-1 or image-new"
        ) from None
