"""Times V4.1's image tower at its released size, on dummy weights, and sets its peak memory beside the plan's."""

import json
import statistics
import tempfile
from pathlib import Path

import torch

from finback.bench.costs import tower_cost
from finback.bench.presets import PRESETS, V41_VISION
from finback.config import Config, resolve_config
from finback.config.memory import tower_bytes
from finback.config.vision import Size
from finback.models.allocator import Allocator
from finback.models.deepseek_v41.vision import Tower
from finback.models.slots import Slots
from finback.parallel.groups import ALONE
from finback.worker.checkpoint import open_weights

NUM_SAMPLES = 7
FULL_HD = Size(1920, 1080)


def load_tower(device: torch.device) -> tuple[Config, Tower]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(PRESETS["v41-slice"].settings | V41_VISION))
        config = resolve_config(model_path=folder, load_format="dummy", skip_tokenizer_init=True)
    assert config.vision is not None
    with open_weights(config) as weights:
        root = Allocator(weights, Slots(), device, torch.bfloat16, ALONE, quantize=True)
        tower = Tower.allocate(root, config.vision, config.model.settings["hidden_size"])
        root.slots.fill(weights, device)
    return config, tower


def milliseconds(tower: Tower, canvas: torch.Tensor) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    tower.encode(canvas)
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def main() -> None:
    config, tower = load_tower(torch.device("cuda"))
    vision = tower.vision
    flop = tower_cost(vision, config.model.settings["hidden_size"]).bf16_flop
    print(f"{torch.cuda.get_device_name()}; the largest image takes {flop / 1e12:.1f} TFLOP")
    for size in (vision.largest_canvas, vision.canvas_for(FULL_HD)):
        canvas = torch.randint(256, (size.height, size.width, 3), dtype=torch.uint8, device="cuda")
        milliseconds(tower, canvas)
        torch.cuda.reset_peak_memory_stats()
        median = statistics.median(milliseconds(tower, canvas) for _ in range(NUM_SAMPLES))
        peak = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        memory = f"peak {peak / 1e9:.2f} GB of {tower_bytes(config) / 1e9:.2f} planned"
        print(f"{vision.num_tokens(size)} tokens: {median:.1f} ms, {memory}", flush=True)


if __name__ == "__main__":
    main()
