"""Turns SGLang's speculation flags into a `SpeculativeConfig`, and back."""

import logging
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from finback.config.flags import ServerArgs
from finback.config.model import ModelConfig
from finback.config.names import spelling
from finback.config.speculation import SpeculativeConfig
from finback.errors import StartupError

logger = logging.getLogger(__name__)

MAX_DRAFTS = 15
DEFAULT_MTP_STEPS = 3
# The CPU is for checking results, which is easier if a small batch's accept lengths do not depend on a clock.
DEFAULT_FULL_VERIFY_ROWS = {"cuda": 1, "cpu": 128}
SHAPE_FLAGS = (
    "speculative_num_steps",
    "speculative_eagle_topk",
    "speculative_num_draft_tokens",
    "speculative_dspark_block_size",
    "speculative_full_verify_rows",
    "speculative_draft_model_path",
)


def resolve_speculation(flags: ServerArgs, model: ModelConfig, device: str) -> SpeculativeConfig | None:
    if flags.speculative_algorithm is None:
        if given := [spelling(name) for name, value in _shape(flags).items() if value is not None]:
            logger.warning("without --speculative-algorithm nothing is drafted, despite %s", ", ".join(given))
        return None
    _check_supported(flags, model)
    is_dspark, rows = flags.speculative_algorithm == "dspark", flags.speculative_full_verify_rows
    return SpeculativeConfig(
        drafter="dspark" if is_dspark else "mtp",
        num_drafts=_dspark_drafts(flags, model) if is_dspark else _mtp_drafts(flags, model),
        graphed=not flags.disable_draft_cuda_graph,
        full_verify_rows=DEFAULT_FULL_VERIFY_ROWS[device] if rows is None else rows or None,
    )


def speculation_flags(speculation: SpeculativeConfig | None, model_path: str) -> dict[str, Any]:
    """The resolved flags, as `/server_info` reports them."""
    if speculation is None:
        return dict.fromkeys(("speculative_algorithm", *SHAPE_FLAGS)) | {"disable_draft_cuda_graph": False}
    is_dspark = speculation.drafter == "dspark"
    return {
        "speculative_algorithm": "DSPARK" if is_dspark else "EAGLE",
        "speculative_num_steps": 1 if is_dspark else speculation.num_drafts,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": speculation.num_drafts + 1,
        "speculative_dspark_block_size": speculation.num_drafts if is_dspark else None,
        "speculative_full_verify_rows": speculation.full_verify_rows or 0,
        "speculative_draft_model_path": model_path,
        "disable_draft_cuda_graph": not speculation.graphed,
    }


def _shape(flags: ServerArgs) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if name in SHAPE_FLAGS}


def _check_supported(flags: ServerArgs, model: ModelConfig) -> None:
    algorithm = str(flags.speculative_algorithm).upper()
    if model.drafter != ("dspark" if algorithm == "DSPARK" else "mtp"):
        has, advice = {
            "dspark": ("a DSpark drafter", "use DSPARK"),
            "mtp": ("an MTP layer", "use EAGLE"),
            None: ("no drafter that finback can run", "remove the flag"),
        }[model.drafter]
        raise StartupError(
            f"--speculative-algorithm {algorithm} does not fit this {model.architecture}, whose config.json "
            f"describes {has}; {advice}"
        )
    path = flags.speculative_draft_model_path
    if path and path != flags.model_path and Path(path).resolve() != Path(model.folder).resolve():
        raise StartupError(
            f"finback does not support --speculative-draft-model-path {path}: it runs the drafter inside "
            "--model-path; remove the flag"
        )


def _dspark_drafts(flags: ServerArgs, model: ModelConfig) -> int:
    if flags.speculative_num_steps not in (None, 1):
        raise StartupError(
            f"--speculative-num-steps cannot be {flags.speculative_num_steps} with DSPARK, which drafts a block in one "
            "step; remove the flag, and set --speculative-dspark-block-size"
        )
    given = flags.speculative_dspark_block_size
    return _num_drafts(flags, model, "--speculative-dspark-block-size", given, model.dspark_block_size)


def _mtp_drafts(flags: ServerArgs, model: ModelConfig) -> int:
    for name, value in _shape(flags).items():
        if "dspark" in name and value is not None:
            raise StartupError(f"{spelling(name)} needs --speculative-algorithm DSPARK; remove the flag")
    return _num_drafts(flags, model, "--speculative-num-steps", flags.speculative_num_steps, DEFAULT_MTP_STEPS)


def _num_drafts(flags: ServerArgs, model: ModelConfig, flag: str, given: int | None, default: int) -> int:
    num_tokens = flags.speculative_num_draft_tokens  # counts the token before the drafts too
    num_drafts = given or (num_tokens - 1 if num_tokens else default)
    if num_tokens and num_tokens != num_drafts + 1:
        raise StartupError(
            f"--speculative-num-draft-tokens {num_tokens} must be one more than {flag} {num_drafts}; "
            f"use {num_drafts + 1}, or remove it"
        )
    # The token before the drafts may be run again too.
    most = min(MAX_DRAFTS, model.max_rewind - 1) if model.max_rewind else MAX_DRAFTS
    if num_drafts > most:
        raise StartupError(
            f"{num_drafts} drafts a step are more than finback can withdraw from {model.architecture}; "
            f"use {flag} {most} or less"
        )
    return num_drafts
