"""Which of their formats the weights of V4 or V4.1 are in.

The tensors decide, layer by layer, since converters do not keep `config.json` true. It speaks only where there are no
tensors to ask: in a plan, before a download, and for dummy weights.
"""

from fnmatch import fnmatch

from finback.models.allocator import Allocator
from finback.models.hyper.config import HyperConfig
from finback.models.quantized import MXFP4, NVFP4
from finback.models.weights import Encoding, Stored

SKIPPED = {"for FP4 activations": r".*\.experts\.\d+\.w[123]\.input_scale$"}


def fp8_as_stored(allocator: Allocator, name: str) -> Encoding:
    """The allocator's FP8 blocks, with the type of scales that weight `name` has."""
    has_floats = allocator.type_of(f"{name}.scale") == "F32"
    return allocator.encoding._replace(scales=Stored.SCALES if has_floats else Stored.E8M0)


def routed_encoding(allocator: Allocator, hf_config: HyperConfig) -> Encoding:
    """Of the experts below `allocator`."""
    first, catalog, formats = "experts.0.w1", allocator.catalog, hf_config.quantization_config
    if catalog.lists(f"{allocator.prefix}{first}.weight_scale_2"):
        return NVFP4
    is_converted = formats.moe_quant_algo and not any(
        fnmatch(allocator.prefix + first, each) for each in formats.ignore
    )
    if is_converted and not catalog.lists(f"{allocator.prefix}{first}.weight"):
        return NVFP4
    if stored := allocator.type_of(f"{first}.weight"):
        is_fp8 = stored == Stored.E4M3.value
    else:
        is_fp8 = "fp8" in (hf_config.expert_dtype, formats.expert_dtype)
    return fp8_as_stored(allocator, first) if is_fp8 else MXFP4
