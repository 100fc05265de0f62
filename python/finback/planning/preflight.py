"""`python -m finback.planning.preflight`: builds the model without weights, before a launch fetches or loads any.

It reads a `PreflightRequest` on its input and prints the `PreflightResult`; see `finback.config.preflight`.
"""

import sys
from pathlib import Path

import msgspec
import torch

from finback.config import Config
from finback.config.files import read_index
from finback.config.memory import GIB
from finback.config.preflight import PreflightRequest, PreflightResult
from finback.errors import StartupError
from finback.planning.budget import draw_up, fit, fullest
from finback.planning.outline import outline_stages
from finback.worker.device import open_device
from finback_kernels.gpu import cards


def examine(
    choices: list[Config], gpu_bytes: int | None, *, places_engram: bool, capability: tuple[int, int] = cards.HOPPER
) -> Config:
    """`gpu_bytes` is one rank's, or `None` on the CPU."""
    config = choices[0]
    names = None if config.load_format == "dummy" else read_index(Path(config.model.folder))
    # Without an index every name is held, as by dummy weights.
    held = config if names else msgspec.structs.replace(config, load_format="dummy")
    outlines = outline_stages(held, capability, names)
    if gpu_bytes is None:
        return config
    if (weight_bytes := max(outline.weight_bytes for outline in outlines)) >= gpu_bytes:
        raise StartupError(
            f"a rank's weights take {weight_bytes / GIB:.1f} GiB, and it has {gpu_bytes / GIB:.1f} GiB of GPU "
            "memory; `finback plan` with the same flags says what would fit"
        )
    return fit(choices, lambda choice: fullest(draw_up(choice, outlines, gpu_bytes)), places_engram=places_engram)


def _gpu_bytes(config: Config, device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_properties(device).total_memory // (1 if config.gpu_id_step else config.ranks_per_node)


def main() -> None:
    question = msgspec.json.decode(sys.stdin.buffer.read(), type=PreflightRequest)
    try:
        first = question.choices[0]
        device = open_device(first, first.node_rank * first.ranks_per_node)
        gpu_bytes, capability = _gpu_bytes(first, device), cards.capability(device)
        config = examine(question.choices, gpu_bytes, places_engram=question.places_engram, capability=capability)
        answer = PreflightResult(config.engram_placement, config.chunked_prefill_size)
    except StartupError as error:
        answer = PreflightResult(problem=str(error))
    print(msgspec.json.encode(answer).decode())


if __name__ == "__main__":
    main()
