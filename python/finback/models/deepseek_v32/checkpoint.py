"""V3.2's own formats: FP8 weights under float32 block scales, and float32 norms."""

from torch import Tensor

from finback.models.allocator import Allocator
from finback.models.deepseek_v32.config import DeepseekV32Config
from finback.models.weights import Encoding, Stored
from finback_kernels.formats import Format


def encoding_of(hf_config: DeepseekV32Config) -> Encoding:
    return Encoding(Format.Q8, hf_config.quantization_config.weight_block_size, Stored.SCALES, "weight_scale_inv")


def allocate_gain(allocator: Allocator, name: str, width: int) -> Tensor:
    """A norm's weight, which stays float32 whatever the activations are."""
    return allocator.float32(f"{name}.weight", width, stored=Stored.GAIN)
