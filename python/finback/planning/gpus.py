"""The GPUs that `finback plan` knows by name."""

from typing import NamedTuple


class Gpu(NamedTuple):
    memory_bytes: int
    capability: tuple[int, int]
    num_sms: int
    shared_bytes: int  # the most for one block
    has_nvlink: bool = True

    @property
    def has_megamoe(self) -> bool:
        return self.has_nvlink and self.capability >= (9, 0)


KIB, MIB = 2**10, 2**20
# Memory is as nvidia-smi reports it. The number of SMs only moves the sizes at which a launch changes kernels.
GPUS = {
    "h100": Gpu(81_559 * MIB, (9, 0), 132, 227 * KIB),
    "h200": Gpu(143_771 * MIB, (9, 0), 132, 227 * KIB),
    "h20": Gpu(97_871 * MIB, (9, 0), 78, 227 * KIB),
    "b200": Gpu(183_359 * MIB, (10, 0), 148, 227 * KIB),
    "gb200": Gpu(189_471 * MIB, (10, 0), 152, 227 * KIB),
    "b300": Gpu(275_040 * MIB, (10, 3), 148, 227 * KIB),
    "gb300": Gpu(284_208 * MIB, (10, 3), 152, 227 * KIB),
    "a100": Gpu(81_920 * MIB, (8, 0), 108, 163 * KIB),
    "rtx-pro-6000": Gpu(97_887 * MIB, (12, 0), 188, 99 * KIB, has_nvlink=False),
}
