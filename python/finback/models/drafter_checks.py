"""Refuses a drafter that the checkpoint lacks, before its layers are allocated."""

from finback.config.speculation import SpeculativeConfig
from finback.errors import StartupError
from finback.models.weights import Catalog

_NAMES = {"dspark": ("DSpark", "DSPARK"), "mtp": ("MTP", "EAGLE")}  # the drafter's own, and the flag's value for it


def require_drafter(speculation: SpeculativeConfig, catalog: Catalog, **telltales: str) -> None:
    """`telltales` names, for each kind of drafter that the family may have, a tensor that only that kind has."""
    wanted, held = speculation.drafter, [kind for kind, name in telltales.items() if name in catalog]
    if wanted not in held:
        missing = f" (tensor {telltales[wanted]} is missing)" if wanted in telltales else ""
        remedy = f"use --speculative-algorithm {_NAMES[held[0]][1]}" if held else "leave out --speculative-algorithm"
        raise StartupError(f"the checkpoint has no {_NAMES[wanted][0]} drafter{missing}; {remedy}")
