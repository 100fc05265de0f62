"""Answers `Engine.chat`, whose `messages` are one conversation or a list of them."""

import asyncio

from tqdm import tqdm

from finback.entrypoints.openai import read_common
from finback.entrypoints.replies import Json
from finback.entrypoints.submission import Submitter
from finback.errors import RequestError
from finback.tokenizer.fields import in_batch
from finback.tokenizer.manager import TokenizerManager


def is_chat_stream(body: Json) -> bool:
    is_stream = read_common(body).stream
    if is_stream and _is_batch(body):
        raise RequestError("stream", "needs one conversation, since a chunk does not say whose it is")
    return is_stream


async def answer_chats(manager: TokenizerManager, body: Json) -> Json | list[Json]:
    """A batch shows its progress, and its first failure ends it."""
    submitter = Submitter(manager)
    if not _is_batch(body):
        return await submitter.reply(await submitter.chat_completion(body))

    async def answer(index: int, messages: list[Json]) -> Json:
        own = {"messages": messages, "rid": body.get("rid") and f"{body['rid']}_{index}"}
        with in_batch(index):
            reply = await submitter.reply(await submitter.chat_completion(body | own))
        bar.update()
        return reply

    with tqdm(total=len(body["messages"]), desc="Chatting", unit="chat", dynamic_ncols=True) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(answer(index, messages)) for index, messages in enumerate(body["messages"])]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


def _is_batch(body: Json) -> bool:
    match body["messages"]:
        case [list() | tuple(), *_]:
            return True
    return False
