"""Gives a request's sequences their `priority`."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from finback.config import Config
from finback.errors import ServingError
from finback.tokenizer.fields import read_value
from finback.tokenizer.input_processor import GenerateRequest
from finback.tokenizer.sequence import TokenizedRequest

Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


def with_priorities(config: Config, request: GenerateRequest, reqs: list[TokenizedRequest]) -> list[TokenizedRequest]:
    """A server that does not schedule by it does not read it."""
    if not config.enable_priority_scheduling:
        if config.abort_on_priority_when_disabled and request.priority is not None:
            raise ServingError("this server has no --enable-priority-scheduling; send the request without a priority")
        return reqs
    given = read_value("priority", request.priority, Priority | list[Priority | None] | None)
    num_prompts, ranked = (reqs[-1].batch_index or 0) + 1, []
    for req in reqs:
        own = request.of_prompt("priority", given, req.batch_index or 0, num_prompts)
        priority = config.default_priority_value if own is None else own
        ranked.append(replace(req, message=replace(req.message, priority=priority)))
    return ranked
