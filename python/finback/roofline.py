"""The roofline model: the least time that some reads and arithmetic can take at a device's measured rates."""

from dataclasses import dataclass

from msgspec import Struct


class Ceilings(Struct, frozen=True):
    card: str
    copy_bytes_per_second: float  # read plus written
    bf16_flops: float
    fp8_flops: float


@dataclass(frozen=True)
class Cost:
    num_bytes: float = 0
    fp8_flop: float = 0
    bf16_flop: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.num_bytes + other.num_bytes, self.fp8_flop + other.fp8_flop, self.bf16_flop + other.bf16_flop)

    def seconds(self, ceilings: Ceilings) -> float:
        arithmetic = self.fp8_flop / ceilings.fp8_flops + self.bf16_flop / ceilings.bf16_flops
        return max(self.num_bytes / ceilings.copy_bytes_per_second, arithmetic)
