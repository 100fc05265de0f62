"""The library functions that can serve an op, and the one release of each library whose layouts we follow.

An entry's name is a provider's: the self-test compares it with the op's twin, and withdraws it under that name.
"""

import functools
import importlib
import os
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

FLASH_MLA = "flash_mla.flash_mla_with_kvcache"
HC_GEMM = "deep_gemm.tf32_hc_prenorm_gemm"
MEGA_MOE = "deep_gemm.fp8_fp4_mega_moe"
MQA_LOGITS = "deep_gemm.fp8_fp4_mqa_logits"
MXFP8 = "flashinfer.mm_mxfp8"
ENTRIES = (FLASH_MLA, HC_GEMM, MEGA_MOE, MQA_LOGITS, MXFP8)

# By module: the package and its release, as in the `blackwell` extra.
RELEASES = {
    "flash_mla": ("sgl-flash-mla", "1.0.0"),
    "deep_gemm": ("sgl-deep-gemm", "0.2.5"),
    "flashinfer": ("flashinfer-python", "0.6.18"),
}
_SPARE_SMS = 2  # that DeepGEMM leaves to the side stream, so that all its clusters are resident together


def module_of(entry: str) -> str:
    return entry.partition(".")[0]


@functools.cache
def is_installed(entry: str) -> bool:
    """Another release does not count: these libraries change their layouts and keep their signatures."""
    package, version = RELEASES[module_of(entry)]
    return any(found.version == version for found in metadata.distributions(name=package))


def load(entry: str) -> Any:
    """The module of an entry that is about to be called. Watchers hear of it first, so a failed import is its fault."""
    from finback_kernels.gpu import nvrtc  # needs CUDA's bindings

    for watcher in nvrtc.watchers:
        watcher(entry, entry)
    return _import(module_of(entry))


@functools.cache
def _import(name: str) -> Any:
    if name != "deep_gemm":
        return importlib.import_module(name)
    _offer_packaged_nvcc()
    deep_gemm = importlib.import_module(name)
    deep_gemm.set_num_sms((deep_gemm.get_num_sms() - _SPARE_SMS) // 2 * 2)
    return deep_gemm


def _offer_packaged_nvcc() -> None:
    """DeepGEMM compiles at run time. The extra's nvcc serves unless the user names a toolkit."""
    if "CUDA_HOME" in os.environ or "CUDA_PATH" in os.environ:
        return
    for found in metadata.distributions(name="nvidia-cuda-nvcc"):
        if nvcc := shutil.which(str(found.locate_file("nvidia/cu13/bin/nvcc"))):
            os.environ["CUDA_HOME"] = str(Path(nvcc).parents[1])
