"""Plans a launch, and searches for the flags that would make it fit."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import msgspec

from finback.config import Config
from finback.config.flags import ServerArgs
from finback.config.parsing import parse_flags
from finback.config.resolution import chunk_choices, chunk_note, leaves_engram_open, settle_flags
from finback.config.weight_formats import has_nvfp4_experts
from finback.errors import StartupError
from finback.planning.budget import Budget, draw_up, fit, fullest, has_room
from finback.planning.gpus import Gpu
from finback.planning.outline import Outline, outline_stages

Change = dict[str, Any]  # flags by name; `None` removes one

GPUS_PER_NODE, MAX_RANKS = 8, 64
SMALL_CHUNK, FEW_REQUESTS = 2048, 32  # for each attention group


class Planner:
    def __init__(self, flags: ServerArgs, gpu: Gpu) -> None:
        if flags.device == "cpu":
            raise StartupError("finback plan is for GPUs; remove --device cpu")
        if flags.gpu_id_step == 0:
            raise StartupError("finback plan gives each rank a GPU of its own; remove --gpu-id-step 0")
        # Dummy weights have the real ones' sizes, and need no download. Nodes make no difference to a rank.
        self._flags = msgspec.structs.replace(flags, device="cuda", load_format="dummy", nnodes=1, node_rank=0)
        self._gpu = gpu
        self._outlines: dict[tuple[object, ...], list[Outline]] = {}
        default = settle_flags(self._flags)
        self.config = self._fit(self._flags, default)
        self.notes = [note] if (note := chunk_note(default, self.config)) else []
        if default.moe_a2a_backend == "megamoe" and default.tp_size > 1 and not gpu.has_megamoe:
            self.notes.append("MegaMoE needs Hopper or Blackwell, with NVLink, so NCCL will carry the experts' tokens")

        if has_nvfp4_experts(default.model.settings):
            self.notes.append("NVFP4 is counted at its own size; experts that fold to MXFP4 take 6% less")

    def budget(self, config: Config) -> Budget:
        return fullest(self.stage_budgets(config))

    def stage_budgets(self, config: Config) -> list[Budget]:
        key = (config.tp_size, config.attn_dp_size, config.ep_size, config.pp_layer_partition, config.engram_placement)
        if key not in self._outlines:
            self._outlines[key] = outline_stages(config, self._gpu.capability)
        return draw_up(config, self._outlines[key], self._gpu.memory_bytes)

    def remedy(self) -> tuple[Change, Budget] | None:
        """The fewest changes that fit, on the fewest GPUs."""
        savings = self._savings()
        for layout in self._layouts():
            for count in range(len(savings) + 1):
                for chosen in combinations(savings, count):
                    change = layout | {name: value for saving in chosen for name, value in saving.items()}
                    if budget := self._fitting(change):
                        return change, budget
        return None

    def _fit(self, flags: ServerArgs, config: Config) -> Config:
        """Places Engram and sizes the chunk as a launch would."""
        return fit(chunk_choices(flags, config), self.budget, places_engram=leaves_engram_open(flags, config))

    def _fitting(self, change: Change) -> Budget | None:
        parsed = msgspec.structs.asdict(parse_flags(change))
        flags = msgspec.structs.replace(self._flags, **{name: parsed[name] for name in change})
        try:
            config = self._fit(flags, settle_flags(flags))
            budget = self.budget(config)
        except StartupError:  # a layout that does not divide the model
            return None
        return budget if not budget.problem and has_room(config, budget) else None

    def _savings(self) -> list[Change]:
        """From the cheapest to the dearest in speed."""
        config, groups = self.config, self.config.attn_dp_size
        has_tables = any(budget.engram_bytes for budget in self.stage_budgets(config))
        applicable: list[tuple[object, Change]] = [
            (config.mem_fraction_static, {"mem_fraction_static": None}),
            (has_tables, {"engram_config": {"placement": "cpu"}}),
            (config.chunked_prefill_size > SMALL_CHUNK, {"chunked_prefill_size": SMALL_CHUNK * groups}),
            (config.max_running_requests > FEW_REQUESTS, {"max_running_requests": FEW_REQUESTS * groups}),
            (config.swa_prefix_tails, {"swa_prefix_tails": None}),
            (config.max_total_tokens, {"max_total_tokens": None}),
        ]
        return [change for applies, change in applicable if applies]

    def _layouts(self) -> Iterator[Change]:
        """The given one, then ever more ranks, with a group for each node in case the heads do not divide further.

        A pipeline first gets the default partition, and then up to twice its stages.
        """
        config = self.config
        yield {}
        repartition: Change = {"pp_layer_partition": None} if self._flags.pp_layer_partition else {}
        if repartition:
            yield repartition
        if config.pp_size > 1:
            yield from (repartition | {"pp_size": size} for size in range(config.pp_size + 1, 2 * config.pp_size + 1))
        size = config.tp_size
        while (size := 2 * size) <= MAX_RANKS:
            change: Change = {"tp_size": size}
            if config.ep_size > 1 or size > GPUS_PER_NODE:
                change["ep_size"] = size
            yield change
            if not self._flags.enable_dp_attention and (groups := size // GPUS_PER_NODE) > config.attn_dp_size:
                yield change | {"attn_dp_size": groups}
