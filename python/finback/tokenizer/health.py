"""Finds out whether requests move, in every attention group that has any."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from finback.messages.requests import GetProgress
from finback.tokenizer.client import Job, SchedulerClient
from finback.tokenizer.input_processor import GenerateRequest
from finback.tokenizer.peers import Peers

logger = logging.getLogger(__name__)

HEALTH_SECONDS = 20.0
POLL_SECONDS = 0.01
PROBE = GenerateRequest(input_ids=[0], sampling_params={"max_new_tokens": 1, "sampling_seed": 0})


async def is_healthy(client: SchedulerClient, submit_probe: Callable[[], Awaitable[Job]]) -> bool:
    """Asks for one token, so that an idle server takes a step.

    Any request's step will do, since the probe may wait behind a full queue or a long prefill. A server that a
    trainer has stopped only has to answer.
    """
    job, stalled = None, None
    try:
        async with asyncio.timeout(HEALTH_SECONDS):
            before = (await client.call(GetProgress))["num_steps"]
            job = None if client.status.is_stopped else await submit_probe()
            while job and not client.status.is_stopped:
                await asyncio.sleep(POLL_SECONDS)
                now = await client.call(GetProgress)
                stalled = [
                    n for n, count in enumerate(now["num_requests"]) if count and now["num_steps"][n] == before[n]
                ]
                if not stalled and now["num_steps"] != before:
                    break
            return True
    except TimeoutError:
        cause = f"dp_rank {', '.join(map(str, stalled))} has requests and" if stalled else "the scheduler"
        logger.warning("Unhealthy: %s finished no step in %g s", cause, HEALTH_SECONDS)
        return False
    finally:
        if job:
            client.cancel(job)


async def do_all_answer(peers: Peers) -> bool:
    """A frozen tokenizer process still gets its share of the connections."""
    try:
        await asyncio.wait_for(peers.is_busy(), HEALTH_SECONDS)
    except TimeoutError:
        logger.warning("Unhealthy: a tokenizer process did not answer in %g s", HEALTH_SECONDS)
        return False
    return True
