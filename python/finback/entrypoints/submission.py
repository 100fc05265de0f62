"""Turns the body of an OpenAI or Anthropic request into a running job, for the routes, `Engine` and batches alike."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from finback.entrypoints import anthropic, anthropic_input, chat, completions, responses, responses_input
from finback.entrypoints.chat_choices import ChatChoices
from finback.entrypoints.openai import OpenAiRenderer, named, read_common
from finback.entrypoints.replies import Json, Renderer
from finback.entrypoints.serving_base import Result, run_by_size
from finback.errors import ContextOverflowError, RequestError
from finback.tokenizer.client import Job
from finback.tokenizer.field_table import Api, check_fields
from finback.tokenizer.grammars import read_constraint
from finback.tokenizer.input_processor import read_request
from finback.tokenizer.manager import Sender, TokenizerManager


class Submission(NamedTuple):
    """Whoever gets one must cancel its job when done with it."""

    job: Job
    renderer: Renderer
    is_stream: bool


@dataclass(frozen=True)
class Submitter:
    """For one request, whose body has `num_bytes`."""

    manager: TokenizerManager
    num_bytes: int = 0
    sender: Sender | None = None
    is_limited: bool = False  # as a request with a sender always is

    async def completion(self, given: Json) -> Submission:
        manager, body = self.manager, named(await self._run(check_fields, given, Api.COMPLETIONS), "cmpl-")
        codec, common = manager.processor.need_codec("prompt"), read_common(body)
        with renaming(completions.FIELD_NAMES), completions.wording_overflow():
            fields, translated = await self._run(completions.read_completion, body)
            request = await self._run(read_request, translated)
            constraint = await asyncio.to_thread(read_constraint, body) if body.get("response_format") else None
            job = await manager.submit(request, self.sender, constraint=constraint, is_limited=self.is_limited)
        choices = completions.CompletionChoices(fields, common, job.reqs, codec)
        return Submission(job, OpenAiRenderer(manager, common, job.reqs, choices), request.stream)

    async def chat_completion(self, given: Json) -> Submission:
        body = named(await self._run(check_fields, given, Api.CHAT), "chatcmpl-")
        common = read_common(body)
        fields, job = await self._submit_chat(body, chat.overflow)
        choices = ChatChoices(self.manager, job.reqs, fields)
        return Submission(job, OpenAiRenderer(self.manager, common, job.reqs, choices), common.stream)

    async def message(self, given: Json) -> Submission:
        body = await self.message_as_chat(given)
        with renaming(anthropic_input.FIELD_NAMES):
            common = read_common(body)
            _, job = await self._submit_chat(body, anthropic.overflow)
        model = common.model or self.manager.config.served_model_name
        return Submission(job, anthropic.MessagesRenderer(self.manager, model, job.reqs[0]), common.stream)

    async def message_as_chat(self, given: Json) -> Json:
        checked = await self._run(check_fields, given, Api.MESSAGES)
        return await self._run(anthropic_input.read_messages, checked, self.manager.config.model.family)

    async def response(self, given: Json) -> Submission:
        manager, checked = self.manager, await self._run(check_fields, given, Api.RESPONSES)
        body, toolbox = await self._run(responses_input.read_responses, checked, manager.config.model.family)
        common, echo = read_common(body), responses.echo(checked)
        model = common.model or manager.config.served_model_name
        with renaming(responses_input.FIELD_NAMES):
            _, job = await self._submit_chat(body, responses.overflow)
        return Submission(job, responses.ResponsesRenderer(manager, model, job.reqs[0], echo, toolbox), common.stream)

    async def reply(self, submission: Submission) -> Any:
        """Waits for the whole reply to a request that is not streamed."""
        finals = []
        try:
            while updates := await submission.job.take():
                finals += updates
        finally:
            self.manager.client.cancel(submission.job)
        return submission.renderer.reply(sorted(finals, key=lambda update: update.index))

    async def _submit_chat(
        self, body: Json, reword: Callable[[ContextOverflowError], RequestError]
    ) -> tuple[chat.ReplyFields, Job]:
        with renaming(chat.field_names(body)):
            fields, translated, parser_config, constraint = await chat.read_chat(body, self.manager)
            request = await self._run(read_request, translated)
            try:
                job = await self.manager.submit(
                    request, self.sender, parser_config, constraint, is_limited=self.is_limited
                )
            except ContextOverflowError as error:
                raise reword(error) from None
        return fields, job

    async def _run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        return await run_by_size(self.num_bytes, work, *arguments)


@contextmanager
def renaming(names: dict[str, str]) -> Iterator[None]:
    """Makes a refusal name the field as the client spelled it, not as `/generate` does."""
    try:
        yield
    except RequestError as error:
        name = names.get(error.field, error.field)
        error.field, error.problem = name, error.problem.replace(f" at {error.field}[", f" at {name}[")
        raise
