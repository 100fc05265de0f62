"""`finback.Engine`: the server without HTTP, in the caller's process."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

from tqdm import tqdm

from finback.config import resolve_config
from finback.config.values import to_plain
from finback.entrypoints.engine_chat import answer_chats, is_chat_stream
from finback.entrypoints.engine_control import EngineControl
from finback.entrypoints.manager_thread import ManagerThread
from finback.entrypoints.replies import GenerateRenderer, Json, Renderer
from finback.entrypoints.submission import Submission, Submitter
from finback.errors import RequestError, StartupError
from finback.messages.log import log_unless_configured
from finback.tokenizer.client import Job
from finback.tokenizer.field_table import ROWS, Api
from finback.tokenizer.fields import refuse_unknown
from finback.tokenizer.input_processor import GenerateRequest, read_request
from finback.tokenizer.profiling import start_profile, stop_profile
from finback.tokenizer.sequence import RequestOutput

CHAT_FIELDS = {name.partition(".")[0] for name in ROWS[Api.CHAT]}  # the table lists some by their parts


@dataclass(frozen=True)
class FlushResult:
    success: bool

    def __bool__(self) -> bool:
        return self.success


class Engine(EngineControl):
    """Takes the launch flags in snake case. Its methods may be called from any thread or event loop.

    A bad request raises `ValueError`; a failure to start or to serve raises `RuntimeError`.
    """

    def __init__(self, **flags: Any) -> None:
        log_unless_configured("engine")
        config = resolve_config(**{"log_level": "error", **flags})
        if config.node_rank:
            raise StartupError("an Engine is node 0; start the other nodes with `finback serve --node-rank N`")
        super().__init__(ManagerThread(config))
        self._finalizer = weakref.finalize(self, self._thread.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def shutdown(self) -> None:
        """Ends the child processes. Open requests raise."""
        self._finalizer()

    def generate(self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **fields: Any) -> Any:
        """Takes the fields of `/generate` and returns its reply, or with `stream=True` an iterator of its events."""
        request = _read(prompt, sampling_params, input_ids, fields)
        with self._submitting(self._submit(request)) as submission:
            job, renderer, is_stream = submission.result()
        if is_stream:
            return self._events(job, renderer)
        with self._cancelling(job):
            return renderer.reply(self._thread.run(_collect(job)).result())

    async def async_generate(
        self, prompt: Any = None, sampling_params: Any = None, input_ids: Any = None, **fields: Any
    ) -> Any:
        """The same as `generate`, with an asynchronous iterator for a stream. Cancelling it aborts the request."""
        request = _read(prompt, sampling_params, input_ids, fields)
        with self._submitting(self._submit(request)) as submission:
            job, renderer, is_stream = await asyncio.shield(asyncio.wrap_future(submission))
        if is_stream:
            return self._async_events(job, renderer)
        with self._cancelling(job):
            return renderer.reply(await asyncio.wrap_future(self._thread.run(_collect(job))))

    def chat(self, messages: Any, tools: Any = None, **fields: Any) -> Any:
        """Takes the fields of `/v1/chat/completions` and returns its reply, or with `stream=True` its chunks.

        A list of conversations gives a list of replies.
        """
        body = _read_chat(messages, tools, fields)
        if is_chat_stream(body):
            with self._submitting(Submitter(self._manager).chat_completion(body)) as submission:
                job, renderer, _ = submission.result()
            return self._events(job, renderer)
        replying = self._thread.run(answer_chats(self._manager, body))
        try:
            return replying.result()
        finally:
            replying.cancel()  # if the caller was interrupted

    async def async_chat(self, messages: Any, tools: Any = None, **fields: Any) -> Any:
        """The same as `chat`, with an asynchronous iterator for a stream. Cancelling it aborts the requests."""
        body = _read_chat(messages, tools, fields)
        if is_chat_stream(body):
            with self._submitting(Submitter(self._manager).chat_completion(body)) as submission:
                job, renderer, _ = await asyncio.shield(asyncio.wrap_future(submission))
            return self._async_events(job, renderer)
        return await asyncio.wrap_future(self._thread.run(answer_chats(self._manager, body)))

    def flush_cache(self) -> FlushResult:
        """Empties the prefix cache. The result is false if requests are running."""
        return FlushResult(self._thread.run(self._manager.flush_cache()).result())

    def get_server_info(self) -> Json:
        return self._thread.run(self._manager.server_info()).result()

    def get_model_info(self) -> Json:
        return self._manager.model_info()

    def start_profile(self, output_dir: str | PathLike[str] | None = None, **fields: Any) -> None:
        """Has every rank record its steps. Takes the fields of `/start_profile`."""
        fields = _plain({"output_dir": output_dir, **fields})
        self._thread.run(start_profile(self._manager.client, fields)).result()

    def stop_profile(self) -> list[str]:
        """Returns the path of each rank's Chrome trace."""
        return self._thread.run(stop_profile(self._manager.client)).result()

    def _events(self, job: Job, renderer: Renderer) -> Iterator[Json]:
        with self._cancelling(job):
            while updates := self._thread.run(job.take()).result():
                for update in updates:
                    yield from renderer.events(update)
            yield from renderer.closing_events()

    async def _async_events(self, job: Job, renderer: Renderer) -> AsyncIterator[Json]:
        with self._cancelling(job):
            while updates := await asyncio.wrap_future(self._thread.run(job.take())):
                for update in updates:
                    for event in renderer.events(update):
                        yield event
            for event in renderer.closing_events():
                yield event

    async def _submit(self, request: GenerateRequest) -> Submission:
        job = await self._manager.submit(request)
        return Submission(job, GenerateRenderer(self._manager, job.reqs, is_batch=request.is_batch), request.stream)

    @contextmanager
    def _submitting(self, work: Coroutine[Any, Any, Submission]) -> Iterator[Future[Submission]]:
        """A caller that is interrupted while its prompts are being encoded must not leave them running."""
        submission = self._thread.run(work)
        try:
            yield submission
        except BaseException:
            submission.add_done_callback(self._cancel_submitted)
            raise

    def _cancel_submitted(self, submission: Future[Submission]) -> None:
        if submission.exception() is None:
            self._thread.cancel(submission.result().job)

    @contextmanager
    def _cancelling(self, job: Job) -> Iterator[None]:
        try:
            yield
        finally:
            self._thread.cancel(job)


def _read(prompt: Any, sampling_params: Any, input_ids: Any, fields: Json) -> GenerateRequest:
    refuse_unknown(fields, ROWS[Api.GENERATE], "field of generate")
    given = {"text": prompt, "sampling_params": sampling_params, "input_ids": input_ids, **fields, "image_data": None}
    return read_request(_plain(given) | {"image_data": fields.get("image_data")})


def _read_chat(messages: Any, tools: Any, fields: Json) -> Json:
    refuse_unknown(fields, CHAT_FIELDS, "field of chat")
    return _plain({"messages": messages, "tools": tools, **fields})


def _plain(fields: Json) -> Json:
    plain = {}
    for name, value in fields.items():
        try:
            plain[name] = to_plain(value)
        except TypeError as error:
            raise RequestError(name, str(error)) from None
    return plain


async def _collect(job: Job) -> list[RequestOutput]:
    """Each sequence's only update, in order. A batch shows its progress."""
    if len(job.reqs) == 1:
        return await job.take()
    finals: list[RequestOutput] = []
    with tqdm(total=len(job.reqs), desc="Generating", unit="seq", dynamic_ncols=True) as bar:
        while updates := await job.take():
            finals += updates
            bar.update(len(updates))
    return sorted(finals, key=lambda update: update.index)
