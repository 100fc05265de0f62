"""The self-test as a rank runs it, before it joins the others and loads any weight."""

import logging
import time
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from finback.config import Config
from finback.errors import StartupError
from finback.parallel.collectives import share_integers
from finback.parallel.groups import Group
from finback.worker.device import describe_card
from finback.worker.providers import replaceable_providers, without_providers
from finback.worker.self_test import store
from finback.worker.self_test.sample import sample_config
from finback.worker.self_test.supervision import Options, find_verdict, run_child
from finback.worker.self_test.verdicts import Verdict
from finback_kernels.indexer.entries import OWN_TOP_K
from finback_kernels.step.segments import advance_lengths

logger = logging.getLogger(__name__)


def runs_kernels(device: torch.device) -> bool:
    return advance_lengths.runs_kernel((torch.empty(0, device=device),))


def verdict_on(config: Config, options: Options, device: torch.device, since: float) -> tuple[Verdict, bool]:
    """Also returns whether it was stored. One from before the time `since` serves only a launch that it passed."""
    sample, library = sample_config(config), config.dsa_topk_backend
    options = replace(options, checkpoint="" if config.load_format == "dummy" else config.model.folder)

    def find() -> Verdict:
        logger.info("Self-test: comparing the kernels with their twins, once for this GPU and these versions")
        return find_verdict(partial(run_child, sample), options, None if library == OWN_TOP_K else library)

    def serves(stored: Verdict) -> bool:
        return stored.time >= since or (stored.passed and not options.thorough)

    return store.stored_or_found(store.digest(sample, describe_card(device), options.checkpoint), find, serves)


def pass_self_test(config: Config, rank: int, device: torch.device) -> Verdict | None:
    """Takes the kernels that fail out of use on this device, or raises if one has no successor."""
    if config.disable_self_test or not runs_kernels(device):
        return None
    began = time.time()
    verdict, was_stored = verdict_on(config, Options(rank), device, began)
    for failure in verdict.unserved.values():
        if failure.details:
            logger.error("%s", failure.details)
        raise StartupError(
            f"the self-test failed on {device}, and no other kernel serves {failure}; "
            "run `finback doctor` with the same flags, and send us its report"
        )
    if verdict.gaps:
        logger.warning("The self-test did not check every kernel: %s", "; ".join(verdict.gaps))
    elif was_stored:
        logger.info("Self-test passed: a stored verdict, read in %.1f s", time.time() - began)
    else:
        counts = len(verdict.runs[-1].checks), time.time() - began, sum(run.compile_seconds for run in verdict.runs)
        logger.info("Self-test passed: %d checks in %.1f s, of which %.1f s compiled kernels for warm-up", *counts)
    without_providers(config, verdict.withdrawn, device)
    return verdict


def agree_on_providers(config: Config, verdict: Verdict | None, server: Group, device: torch.device) -> Config:
    """All ranks must run the same kernels, or the rows that they each compute would part. One of them warns."""
    names, withdrawn = replaceable_providers(), verdict.withdrawn if verdict else {}
    votes = share_integers([name in withdrawn for name in names], server)
    voters = {name: [rank for rank, vote in enumerate(votes) if vote[index]] for index, name in enumerate(names)}
    own = [name for name in names if voters[name][:1] == [server.rank]]
    for failure in dict.fromkeys(withdrawn[name] for name in own):
        dropped = " and ".join(name for name in own if withdrawn[name] == failure)
        logger.warning("The next provider replaces %s, which failed the self-test on %s: %s", dropped, device, failure)
    return without_providers(config, [name for name in names if voters[name]], device)


def summarize(verdict: Verdict | None) -> dict[str, Any]:
    """For `/server_info`."""
    if verdict is None:
        return {"outcome": "not run", "num_checks": 0, "withdrawn": {}}
    return {
        "outcome": "incomplete" if verdict.gaps else "passed",
        "num_checks": len(verdict.runs[-1].checks),
        "withdrawn": {name: str(failure) for name, failure in verdict.withdrawn.items()},
    }
