"""Settles whose kernels serve the ops, and says so."""

import logging
import re
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec
import torch

import finback_kernels
from finback.config import Config
from finback.worker.trees import named
from finback_kernels.formats import Layout, Matrix
from finback_kernels.gpu import cards
from finback_kernels.indexer.entries import OWN_TOP_K
from finback_kernels.indexer.top_k_providers import MAX_PROPOSED, PACKAGES, propose

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"\b\d+\b")


def with_working_providers(config: Config, device: torch.device) -> Config:
    """Replaces a provider that cannot serve this launch with our own kernel, which gives the same results."""
    asked = config.dsa_topk_backend
    if asked == OWN_TOP_K or not (obstacle := _obstacle(config, device)):
        return config
    logger.warning("--dsa-topk-backend %s is not used: %s", asked, obstacle)
    return msgspec.structs.replace(config, dsa_topk_backend=OWN_TOP_K)


def _obstacle(config: Config, device: torch.device) -> str | None:
    package, count = PACKAGES[config.dsa_topk_backend], _top_k(config)
    if count is None:
        return "the model has no indexer"
    if config.device != "cuda" or config.dtype == "float32":
        return "it needs a GPU and --dtype bfloat16"
    if count > MAX_PROPOSED:
        return f"it finds at most {MAX_PROPOSED} entries, and the model's index_topk is {count}"
    try:
        metadata.version(package)  # a bare import would find this repository's `sgl_kernel` folder
    except metadata.PackageNotFoundError:
        return f"{package} is not installed; install finback[cuda]"
    logger.info("Loading %s, which may compile its kernel", package)
    scores = torch.zeros(1, MAX_PROPOSED, device=device)
    try:
        propose(config.dsa_topk_backend, scores, scores.new_ones(1, dtype=torch.int32), MAX_PROPOSED)
    except Exception as error:  # another project's loader or compiler
        logger.debug("%s failed", package, exc_info=True)
        return f"{package} failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def _top_k(config: Config) -> int | None:
    return config.model.settings["index_topk"] if config.model.traits.is_deepseek else None


def replaceable_providers() -> list[str]:
    """The CUDA C++ files, the block-scaled GEMM and the libraries: each has a successor."""
    files = sorted(path.name for path in Path(finback_kernels.__file__).parent.glob("*/*.cu"))
    return [*files, "scaled_gemm", *PACKAGES]


def without_providers(config: Config, names: Collection[str], device: torch.device) -> Config:
    """Takes them out of use on the device, and out of the config."""
    cards.withdraw([name for name in names if name not in PACKAGES], device)
    return msgspec.structs.replace(config, dsa_topk_backend=OWN_TOP_K) if config.dsa_topk_backend in names else config


def slow_matrices(model: Any) -> list[str]:
    """Those that the tiled GEMM does not serve, as in `layers.{0,3}.attention.heads.query`."""
    layers: dict[str, list[str]] = {}
    for path, matrix in named(Matrix, model):
        if matrix.layout is Layout.BLOCKS:
            layers.setdefault(_NUMBER.sub("{}", path, 1), []).extend(_NUMBER.findall(path)[:1])
    return [pattern.replace("{}", f"{{{','.join(numbers)}}}") for pattern, numbers in layers.items()]


def providers_by_op(config: Config, device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {"every op": "PyTorch"}
    if config.dtype == "float32":
        return {"routing, sampling and step building": "finback (Triton)", "every other op": "PyTorch"}
    found = {}
    if package := PACKAGES.get(config.dsa_topk_backend):
        found["indexer top-k"] = f"{package} {metadata.version(package)}"
    elif _top_k(config):
        found["indexer top-k"] = OWN_TOP_K
    found["unquantised linear maps"] = "cuBLAS"
    if config.tp_size > 1:
        found["collectives, except through symmetric memory"] = "NCCL"
    languages = "CUDA C++ and Triton" if cards.Feature.CUDA_CPP in cards.features(device) else "Triton"
    return found | {"every other op": f"finback ({languages})"}
