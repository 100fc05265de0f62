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
from finback.config.mega_buffer import suits_deep_gemm
from finback.parallel.collectives import share_integers
from finback.parallel.groups import Group
from finback.worker.trees import named
from finback_kernels.formats import Layout, Matrix
from finback_kernels.gpu import cards
from finback_kernels.indexer.entries import OWN_TOP_K
from finback_kernels.indexer.top_k_providers import MAX_PROPOSED, PACKAGES, propose
from finback_kernels.libraries import entries

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"\b\d+\b")
_LIBRARY_JOBS = {
    entries.FLASH_MLA: "DeepSeek's attention",
    entries.HC_GEMM: "hyper-connection projections of many rows",
    entries.MEGA_MOE: "MegaMoE of FP4 experts",
    entries.MQA_LOGITS: "a prefill's indexer scores",
    entries.MXFP8: "FP8 linear maps of many rows",
}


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
        return f"{package} is not installed; install finback's `cuda` extra"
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
    """The CUDA C++ files, the block-scaled kernels and the libraries: each has a successor."""
    files = sorted(path.name for path in Path(finback_kernels.__file__).parent.glob("*/*.cu"))
    return [*files, "scaled_gemm", "scaled_scores", *PACKAGES, *entries.ENTRIES]


def without_providers(config: Config, names: Collection[str], device: torch.device) -> Config:
    """Takes them out of use on the device, and out of the config."""
    cards.withdraw([name for name in names if name not in PACKAGES], device)
    return msgspec.structs.replace(config, dsa_topk_backend=OWN_TOP_K) if config.dsa_topk_backend in names else config


def agree_on_libraries(server: Group, device: torch.device) -> None:
    """A library that one node lacks serves none, or the rows that every rank computes would part."""
    if cards.Feature.TCGEN05 in cards.features(device):
        votes = zip(*share_integers(list(map(entries.is_installed, entries.ENTRIES)), server), strict=True)
        cards.withdraw([entry for entry, has in zip(entries.ENTRIES, votes, strict=True) if not all(has)], device)


def slow_matrices(model: Any) -> list[str]:
    """Those that the card's fastest GEMM does not serve, as in `layers.{0,3}.attention.heads.query`."""
    layers: dict[str, list[str]] = {}
    for path, matrix in named(Matrix, model):
        if matrix.layout is Layout.BLOCKS and not _has_best_kernel_in_blocks(matrix):
            layers.setdefault(_NUMBER.sub("{}", path, 1), []).extend(_NUMBER.findall(path)[:1])
    return [pattern.replace("{}", f"{{{','.join(numbers)}}}") for pattern, numbers in layers.items()]


def _has_best_kernel_in_blocks(matrix: Matrix) -> bool:
    """Only Hopper has tiles."""
    device = matrix.data.device
    if cards.capability(device) in (cards.HOPPER, cards.NO_CARD):
        return False
    from finback_kernels import providers  # needs CUDA's bindings

    return providers.choose("linear_in_blocks", device, matrix, 1, None, None) != providers.TRITON


def _release(entry: str) -> tuple[str, str]:
    return entries.RELEASES[entries.module_of(entry)]


def _libraries_in_use(device: torch.device) -> list[str]:
    from finback_kernels import providers  # needs CUDA's bindings

    usable = providers.usable(device)
    return [entry for entry in entries.ENTRIES if entry in usable]


def _warn_of_absent_libraries(config: Config, device: torch.device) -> None:
    absent = dict.fromkeys("==".join(_release(entry)) for entry in entries.ENTRIES if not entries.is_installed(entry))
    is_served = config.model.traits.is_deepseek and config.dtype != "float32"
    if absent and is_served and cards.Feature.TCGEN05 in cards.features(device):
        names = ", ".join(absent)
        logger.warning("Slower kernels serve this GPU for want of %s; install finback's `blackwell` extra", names)


def providers_by_op(config: Config, device: torch.device) -> dict[str, str]:
    if device.type != "cuda":
        return {"every op": "PyTorch"}
    if config.dtype == "float32":
        return {"routing, sampling and step building": "finback (Triton)", "every other op": "PyTorch"}
    _warn_of_absent_libraries(config, device)
    found = {}
    if package := PACKAGES.get(config.dsa_topk_backend):
        found["indexer top-k"] = f"{package} {metadata.version(package)}"
    elif _top_k(config):
        found["indexer top-k"] = OWN_TOP_K
    libraries = [entry for entry in _libraries_in_use(device) if entry != entries.MEGA_MOE or suits_deep_gemm(config)]
    found |= {_LIBRARY_JOBS[entry]: " ".join(_release(entry)) for entry in libraries}
    if not config.enable_deterministic_inference:
        found["unquantised linear maps"] = "cuBLAS"
    if config.tp_size > 1:
        found["collectives, except through symmetric memory"] = "NCCL"
    languages = "CUDA C++ and Triton" if cards.Feature.CUDA_CPP in cards.features(device) else "Triton"
    return found | {"every other op": f"finback ({languages})"}
