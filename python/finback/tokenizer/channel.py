"""Questions and answers, both ways, between two tokenizer processes."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import zmq

from finback.errors import ServingError, StartupError
from finback.messages.links import Link, encode_checked
from finback.messages.peers import Answer, Question, ToPeer, ToPrimary

logger = logging.getLogger(__name__)

Answerer = Callable[[Any], Awaitable[Any]]


class Channel:
    """Lives on one event loop. `answer` begins on the questions in the order in which they were sent."""

    def __init__(self, context: zmq.Context, address: str, answer: Answerer, *, bind: bool) -> None:
        self._link: Link[Question | Answer] = Link(context, address, Question | Answer, bind=bind)
        self._answer = answer
        self._loop = asyncio.get_running_loop()
        self._keys = itertools.count()
        self._asked: dict[int, asyncio.Future[Answer]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._descriptor = int(self._link.socket.getsockopt(zmq.FD))
        self._loop.add_reader(self._descriptor, self._receive)
        self._loop.call_soon(self._receive)

    @property
    def is_closed(self) -> bool:
        return self._link.socket.closed

    def tell(self, content: ToPeer | ToPrimary) -> None:
        self._send(Question(None, content))

    async def ask(self, content: ToPeer | ToPrimary) -> Any:
        if self.is_closed:
            raise ServingError("the server is stopping")
        key = next(self._keys)
        self._send(Question(key, content))
        self._asked[key] = self._loop.create_future()
        try:
            answer = await self._asked[key]
        finally:
            del self._asked[key]
        if answer.error:
            raise ServingError(answer.error)
        return answer.value

    def close(self) -> None:
        if self.is_closed:
            return
        self._loop.remove_reader(self._descriptor)
        self._link.socket.close(linger=0)
        for key in self._asked:
            self._settle(Answer(key, error="the server is stopping"))

    def _send(self, message: Question | Answer) -> None:
        if not self.is_closed:
            self._link.send_encoded(encode_checked(message))
            self._loop.call_soon(self._receive)  # ZeroMQ's descriptor signals edges, and a send can swallow one

    def _receive(self) -> None:
        for message in () if self.is_closed else self._link.drain():
            if isinstance(message, Answer):
                self._settle(message)
            else:
                task = self._loop.create_task(self._respond(message))
                self._answering.add(task)
                task.add_done_callback(self._answering.remove)

    def _settle(self, answer: Answer) -> None:
        if (future := self._asked.get(answer.key)) and not future.done():
            future.set_result(answer)

    async def _respond(self, question: Question) -> None:
        try:
            self._reply(question, await self._answer(question.content))
        except (ServingError, StartupError) as failure:
            self._reply(question, error=str(failure))
        except Exception as crash:  # the asker must not be left waiting
            logger.exception("Could not answer %s", type(question.content).__name__)
            self._reply(question, error=f"{type(crash).__name__} in finback; its log has more")

    def _reply(self, question: Question, value: Any = None, error: str | None = None) -> None:
        if question.key is not None:
            self._send(Answer(question.key, value, error))
