"""Has every rank record a `torch.profiler` trace."""

import os
from datetime import datetime
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from finback.errors import ServingError
from finback.messages.requests import StartProfile, StopProfile
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.fields import read_fields, refuse_unsupported

# A trace stays in the worker's memory until it is written, so one that is forgotten has to end.
DEFAULT_STEPS = 1000
UNSUPPORTED = {"start_step": "delaying a profile", "profile_by_stage": "a profile for each stage"}


class ProfileFields(Struct, frozen=True):
    output_dir: Annotated[str, Meta(min_length=1, max_length=4096)] = "profiles"
    profile_prefix: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{0,64}\Z")] = ""
    num_steps: Annotated[int, Meta(ge=1, le=2**31)] = DEFAULT_STEPS
    with_stack: bool = False
    record_shapes: bool = False


async def start_profile(client: SchedulerClient, given: dict[str, Any]) -> None:
    """Returns once every rank records. `given` holds `ProfileFields`; other fields are passed over."""
    refuse_unsupported(given, UNSUPPORTED)
    fields = read_fields(given, ProfileFields)
    req = partial(
        StartProfile,
        folder=os.path.abspath(fields.output_dir),
        name=f"{fields.profile_prefix or 'finback'}-{datetime.now():%Y%m%d-%H%M%S-%f}",
        num_steps=fields.num_steps,
        with_stack=fields.with_stack,
        record_shapes=fields.record_shapes,
    )
    answers = (await client.call(req))["ranks"]
    if len({bool(answer["problem"]) for answer in answers}) > 1:  # all ranks record, or none
        await client.call(StopProfile)
    _check(answers)


async def stop_profile(client: SchedulerClient) -> list[str]:
    """Returns each rank's trace, as a path on its node, once all are written."""
    answers = (await client.call(StopProfile))["ranks"]
    _check(answers)
    return [answer["path"] for answer in answers]


def _check(answers: list[dict[str, str]]) -> None:
    if problem := max(answer["problem"] for answer in answers):
        raise ServingError(problem, 400)
