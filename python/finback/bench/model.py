"""`finback bench model`: times a preset's workloads and sets them beside their floors."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from finback import __version__
from finback.bench.costs import COST_MODELS, tower_cost
from finback.bench.links import MAX_PREFILL_BYTES, link_seconds
from finback.bench.presets import IMAGE_TOKENS, V41_VISION, Workload
from finback.bench.timing import Timer, Timing, is_long_prefill
from finback.bench.trace import read_trace
from finback.config import Config, resolve_config
from finback.config.vision import VisionConfig
from finback.entrypoints.engine import Engine
from finback.errors import StartupError
from finback.roofline import Ceilings

Json = dict[str, Any]
START_UP_KEYS = ("load_seconds", "warm_up_seconds", "capture_seconds", "num_graphs", "graph_segments")
COLUMNS = f"{'workload':<18}{'ms':>10}{'floor ms':>10}{'ratio':>8}{'tokens/s':>10}{'experts hit':>13}  steps"


class Benchmark:
    """Prints each result and rewrites the JSON file as soon as it has it, so that an interrupted run leaves both."""

    def __init__(self, preset: str, config: Config, num_samples: int, json_path: Path | None, *, profile: bool) -> None:
        self._profiles = profile
        self._num_samples = num_samples
        self._json_path = json_path
        self._model = msgspec.convert(config.model.settings, COST_MODELS[config.model.family])
        self._runs: list[Json] = []
        self._report: Json = {"preset": preset, "version": __version__, "runs": self._runs}
        self._publish()
        self._ceilings = ceilings = _measure_ceilings(config)
        self._report |= {"card": ceilings.card, "ceilings": msgspec.structs.asdict(ceilings)}
        self._publish(
            f"{preset} on {ceilings.card}: copy {ceilings.copy_bytes_per_second / 1e12:.3g} TB/s, "
            f"BF16 {ceilings.bf16_flops / 1e12:.4g} TFLOPS, FP8 {ceilings.fp8_flops / 1e12:.4g} TFLOPS"
        )

    @property
    def failed(self) -> bool:
        return any("error" in row for run in self._runs for row in run["workloads"].values())

    def run(self, name: str, flags: Json, workloads: list[Workload], vision: VisionConfig | None = None) -> None:
        """Starts an engine and times the workloads on it. Later runs are compared with the first."""
        began = time.perf_counter()
        with Engine(**flags) as engine:
            seconds = time.perf_counter() - began
            timer = Timer(engine, self._model.vocab_size, self._num_samples, vision)
            info = engine.get_server_info()
            replay, width = info["enable_decoder_swa_bounded_replay"], info["speculative_num_draft_tokens"] or 1
            state = timer.state()
            run = {"name": name, "start_up_seconds": seconds, **{key: state[key] for key in START_UP_KEYS}}
            run |= {"packed_weight_bytes": round(self._model.packed_bytes()), "memory": state["memory_usage"]}
            looped = info["loopback_ranks"] if state["symmetric_memory"]["all_reduce"] else 1
            run |= {"verify_width": width, "loopback_ranks": looped}
            self._runs.append(run | {"workloads": {}})
            run = self._runs[-1]
            self._publish("", *_describe_start(run), COLUMNS)
            for workload in workloads:
                try:
                    row = self._row(workload, timer.time(workload), vision, decoder_replay=replay, verify_width=width)
                except (RuntimeError, ValueError) as error:
                    row = {"error": str(error)}
                run["workloads"][workload.name] = row
                self._publish(_describe_row(workload, row))
            state = timer.state()
            run |= {"memory": state["memory_usage"], "compilations_since_ready": state["compilations_since_ready"]}
            self._publish(
                f"peak memory {_gigabytes(run['memory']['peak_bytes'])}; "
                f"{run['compilations_since_ready']} compilations since ready"
            )
            if self._profiles and (
                len(self._runs) == 1 or vision
            ):  # last, since the profiler stays attached and slows launches
                self._profile(timer, workloads, run["workloads"])

    def _profile(self, timer: Timer, workloads: list[Workload], rows: Json) -> None:
        for workload in workloads:
            if "error" in rows[workload.name] or is_long_prefill(workload):
                continue
            with tempfile.TemporaryDirectory() as folder:
                breakdown = read_trace(timer.trace(workload, folder))
            rows[workload.name]["profile"] = breakdown._asdict()
            self._publish("", f"profile of {workload.name}", *breakdown.describe())

    def _row(
        self,
        workload: Workload,
        timing: Timing,
        vision: VisionConfig | None,
        *,
        decoder_replay: bool,
        verify_width: int,
    ) -> Json:
        if vision:
            workload = replace(workload, num_tokens=vision.max_image_tokens)
        stages = self._model.stages(workload, decoder_replay=decoder_replay, verify_width=verify_width)
        if vision and workload.image == "new":
            stages.append(tower_cost(vision, self._model.hidden_size))
        seconds, floor = statistics.median(timing.seconds), sum(stage.seconds(self._ceilings) for stage in stages)
        row = {
            "ms": seconds * 1e3,
            "floor_ms": floor * 1e3,
            "ratio": seconds / floor,
            "tokens_per_second": (workload.num_decoding * verify_width or workload.num_tokens) / seconds,
            "samples_ms": [sample * 1e3 for sample in timing.seconds],
            "floor_bytes": round(sum(stage.num_bytes for stage in stages)),
            "experts_hit": timing.experts_hit,
            "step_counts": timing.step_counts,
        }
        if workload.num_decoding:
            row["experts_hit_if_uniform"] = self._model.experts_hit(workload.num_decoding * verify_width)
        if (num_ranks := self._runs[-1]["loopback_ranks"]) > 1:
            sizes = self._model.all_reduces(workload, decoder_replay=decoder_replay, verify_width=verify_width)
            ours = [size for size in sizes if workload.num_decoding or size <= MAX_PREFILL_BYTES]
            row["modelled_links_ms"] = link_seconds(ours, num_ranks) * 1e3
            row["all_reduces"] = {"run": len(ours), "left_out": len(sizes) - len(ours)}
        if first_ms := self._runs[0]["workloads"].get(workload.name, {}).get("ms"):
            row["over_default"] = seconds * 1e3 / first_ms
        return row

    def _publish(self, *lines: str) -> None:
        for line in lines:
            print(line, flush=True)
        if self._json_path:
            self._json_path.write_text(json.dumps(self._report, indent=2) + "\n")


def engine_flags(folder: str, given: Json) -> tuple[Json, Config]:
    """The flags of a preset's engine, with those from the command line laid over them."""
    flags = {"model_path": folder, "load_format": "dummy", "skip_tokenizer_init": True, **given}
    flags["incremental_streaming_output"] = True
    config = resolve_config(**flags)
    if config.model.family not in COST_MODELS:
        raise StartupError(f"floors are known for DeepSeek only, not {config.model.architecture}; use a preset")
    return flags, config


def drafter_flags(flags: Json, config: Config, workloads: list[Workload]) -> Json:
    """The flags of an engine with the model's drafter, which captures only the graphs that these workloads use."""
    is_dspark = config.model.drafter == "dspark"
    defaults = {
        "speculative_algorithm": "DSPARK" if is_dspark else "EAGLE",
        "cuda_graph_max_bs_decode": max(workload.num_decoding for workload in workloads),
        "disable_prefill_cuda_graph": True,
    }
    # The floor counts every draft.
    flags = defaults | flags | {"speculative_full_verify_rows": 0}
    resolve_config(**flags)  # refuses now what would otherwise end the run after its first engines
    return flags


def image_flags(flags: Json, config: Config) -> tuple[Json, VisionConfig]:
    """The flags of an engine with V4.1's image tower, which captures only the graphs that one image uses."""
    graphs = {"decode": {"backend": "disabled"}, "prefill": {"bs": [IMAGE_TOKENS]}}
    flags = flags | {
        "json_model_override_args": V41_VISION | (config.json_model_override_args or {}),
        "cuda_graph_config": graphs,
    }
    if (vision := resolve_config(**flags).vision) is None:
        raise StartupError("the image workloads need a preset of V4.1, without --language-model-only")
    return flags, vision


def _measure_ceilings(config: Config) -> Ceilings:
    device = f"cuda:{config.base_gpu_id}" if config.device == "cuda" else "cpu"
    child = subprocess.run([sys.executable, "-m", "finback.worker.ceilings", device], capture_output=True, text=True)
    if child.returncode:
        cause = child.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"measuring the ceilings of {device} failed: {cause}")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=Ceilings)


def _gigabytes(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB"


def _describe_start(run: Json) -> list[str]:
    memory = run["memory"]
    weight_bytes = memory["weight_bytes"] + memory["host_weight_bytes"]
    size = f"{weight_bytes / run['packed_weight_bytes']:.3f}x their packed size"
    size = "with the image tower" if run["name"] == "images" else size
    return [
        f"{run['name']}: start-up {run['start_up_seconds']:.1f} s (load {run['load_seconds']:.1f}, "
        f"warm-up {run['warm_up_seconds']:.1f}, capture {run['capture_seconds']:.1f})",
        f"weights {_gigabytes(weight_bytes)}, {size if run['verify_width'] == 1 else 'with the drafter'}; "
        f"cache {_gigabytes(memory['kvcache_bytes'])}; {run['num_graphs']} graphs {_gigabytes(memory['graph_bytes'])}",
    ]


def _describe_row(workload: Workload, row: Json) -> str:
    if "error" in row:
        return f"{workload.name:<18}failed: {row['error']}"
    experts = f"{row['experts_hit']:.1f}" + (f"/{row['experts_hit_if_uniform']:.1f}" if workload.num_decoding else "")
    return (
        f"{workload.name:<18}{row['ms']:>10.2f}{row['floor_ms']:>10.2f}{row['ratio']:>8.2f}"
        f"{row['tokens_per_second']:>10.0f}{experts:>13}  {' '.join(row['step_counts'])}"
        + (f"  {row['over_default']:.2f}x the default's time" if "over_default" in row else "")
        + (_describe_links(row) if "all_reduces" in row else "")
    )


def _describe_links(row: Json) -> str:
    run, left_out = row["all_reduces"].values()
    text = (
        f"\n{'':<18}with {run} all-reduces on one card; NVLink would add {row['modelled_links_ms']:.2f} ms (modelled)"
    )
    return text + (f". {left_out} more would be NCCL's, and are left out" if left_out else "")
