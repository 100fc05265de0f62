"""Builds a request's grammar, and walks texts through the worker's masks."""

from queue import SimpleQueue

import numpy as np

from finback.entrypoints.chat import to_chat
from finback.tokenizer.conversation import parser_config_of
from finback.tokenizer.grammars import read_constraint
from finback.tokenizer.reply_grammar import constrain_reply
from support.chats import CODEC, EOS, ids_of
from support.runner import tiny_config

CONFIG = tiny_config()
STOP = ids_of(EOS)
SHELL = {"properties": {"command": {"type": "string"}, "env": {"$ref": "#/$defs/Env"}}, "required": ["command"]}
SHELL |= {"type": "object", "$defs": {"Env": {"type": "object", "additionalProperties": {"type": "array"}}}}


def tools(parameters=SHELL, **fields):
    return [{"type": "function", "function": {"name": "shell", "parameters": parameters, **fields}}]


def grammar_of(body, config=CONFIG, start=None):
    chat = to_chat({"messages": [{"role": "user", "content": "hi"}], **body}, {})
    return constrain_reply(read_constraint(body), chat, parser_config_of(chat, start), config, CODEC).encode()


def problem(grammars, grammar):
    answers = SimpleQueue()
    grammars.prepare(grammar, answers.put)
    return answers.get(timeout=60)


def admits(grammars, grammar, text):
    """Walks the whole text as drafts, twice, since masks must leave the matcher where it was."""
    assert not problem(grammars, grammar)
    matcher, ids = grammars.start(grammar, STOP, []), (ids_of(text) if isinstance(text, str) else text) + STOP
    (masks, indices), again = (grammars.masks([(matcher, 0, ids[:-1])], len(ids)) for _ in range(2))
    assert np.array_equal(masks, again[0])
    bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
    return all(index >= 0 and bits[index, token] for index, token in zip(indices, ids, strict=True))
