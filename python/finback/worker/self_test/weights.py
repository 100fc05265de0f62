"""The sample's random weights.

The tiled GEMM has a second loop for FP8 rows whose scales lie far apart. So that the sample reaches the loops
that the launch will, each kind of matrix gets such rows if the checkpoint's have them. Likewise its experts
and Engram tables take the checkpoint's formats, which `config.json` may not tell.
"""

import os
import re
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from finback.models.weights import Part, Stored, part_shape
from finback.worker.checkpoint import open_checkpoint
from finback.worker.dummy import DummyWeights
from finback.worker.shards import Entry, open_shards
from finback_kernels.gemm.tiles import MAX_FOLDED_SHIFT, block_shifts, needs_rescaling

Spreads = dict[str, set[bool]]  # by kind of matrix: True if some have far-apart scales, and False if some have none

_SCALES = re.compile(r"(.*)\.(scale|weight_scale_inv)")
_LAYER = re.compile(r"(model\.)?(layers|mtp)\.\d+\.")
_EXPERT = re.compile(r"(?<=experts\.)\d+")
_CODES = re.compile(r".*\.(experts\.0\.w[123]|engram\.embed)\.weight")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_MAX_EXPERTS, _MAX_SCALE_BYTES = 4, 2**20  # that are read of a layer. Larger scales are an Engram table's
_LEAST_EXPONENT = 127 - 22  # of the scale that DeepSeek's quantiser gives a block of zeros


def survey_scales(folder: str) -> Spreads:
    spreads: Spreads = defaultdict(set)
    with ExitStack() as stack:
        entries = open_shards(Path(folder), stack)
        for name, entry in entries.items():
            codes = entries.get(f"{found[1]}.weight") if (found := _SCALES.fullmatch(name)) else None
            is_wanted = entry.num_bytes <= _MAX_SCALE_BYTES and all(
                int(n) < _MAX_EXPERTS for n in _EXPERT.findall(name)
            )
            if codes and codes.dtype == Stored.E4M3.value and len(entry.shape) == 2 and is_wanted:
                spreads[_kind_of(name)].add(_needs_rescaling(entry))
    return dict(spreads)


def survey_types(folder: str) -> dict[str, str]:
    """By name, with N for its numbers. NVFP4 is listed only if a layer's first expert does not fold to MXFP4."""
    types = {}
    with open_checkpoint(Path(folder)) as checkpoint:
        for name in filter(_CODES.fullmatch, checkpoint.entries):
            types[_NUMBER.sub("N", name)] = checkpoint.entries[name].dtype
            if checkpoint.lists(f"{name}_scale") and checkpoint.lists(f"{name}_scale_2"):
                scales = Part(f"{name}_scale", checkpoint.entries[f"{name}_scale"].shape, Stored.E4M3)
                if not checkpoint.fold([(scales, Part(f"{name}_scale_2", (), Stored.SCALES))]):
                    types[_NUMBER.sub("N", f"{name.rsplit('.', 2)[0]}.w1.weight_scale_2")] = "F32"
    return types


def _kind_of(name: str) -> str:
    return _EXPERT.sub("N", _LAYER.sub("", name))


def _needs_rescaling(entry: Entry) -> bool:
    """The codes are not read, so a block counts as zeros by its scale."""
    if entry.dtype not in (Stored.E8M0.value, "F32") or not entry.num_bytes:
        return False
    stored = torch.frombuffer(
        bytearray(os.pread(entry.file.fileno(), entry.num_bytes, entry.offset)), dtype=torch.uint8
    )
    exponents = (stored.view(torch.int32) >> 23 if entry.dtype == "F32" else stored).view(entry.shape)
    return bool(needs_rescaling(block_shifts(exponents, exponents > _LEAST_EXPONENT)[1]).any())


class SampleWeights(DummyWeights):
    """Gains and biases vary too, or a kernel could leave them out. A rank's part is drawn without the rest."""

    def __init__(self, spreads: Spreads, types: dict[str, str] | None = None) -> None:
        super().__init__(seed=0)
        self._spreads, self._types = spreads, types or {}
        self._layers: dict[str, dict[str, int]] = defaultdict(dict)  # by kind, numbered as they come

    def lists(self, name: str) -> bool:
        return self.type_of(name) is not None

    def type_of(self, name: str) -> str | None:
        return self._types.get(_NUMBER.sub("N", name))

    def read(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: Stored,
        device: torch.device,
        *,
        typical: float = 1.0,
        part: tuple[slice, ...] = (),
    ) -> Tensor:
        shape = part_shape(shape, part)
        if stored in (Stored.GAIN, Stored.BIAS):
            return super().read(name, shape, Stored.VALUES, device, typical=0.1) + (stored is Stored.GAIN)
        values = super().read(name, shape, stored, device, typical=typical)
        if stored is Stored.E8M0 and self._is_spread(name):
            values[::7, 1::2] -= MAX_FOLDED_SHIFT + 4
        return values

    def _is_spread(self, name: str) -> bool:
        """If the checkpoint has both sorts, the layers take turns."""
        layers, sorts = self._layers[_kind_of(name)], sorted(self._spreads.get(_kind_of(name), [False]), reverse=True)
        return sorts[layers.setdefault(_EXPERT.sub("N", name), len(layers)) % len(sorts)]
