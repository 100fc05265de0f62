"""DeepSeek-V3.2's prompt format. Its checkpoint has no chat template, and `deepseek-recipe` does not cover it."""

import json
from typing import Any

from msgspec.structs import replace

from finback.errors import RequestError
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import (
    DSML,
    SEPARATOR,
    THINK_END,
    THINK_START,
    Call,
    Chat,
    Prompt,
    Turn,
    parser_config_of,
    split_head,
)
from finback.tokenizer.quoting import Quoter

BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
OPEN_CALLS, CLOSE_CALLS = f"<{DSML}function_calls>", f"</{DSML}function_calls>"

# DeepSeek's wording, which the model was trained on. It must not change by a character.
TOOL_GUIDE = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{OPEN_CALLS}" block like the following as part of your reply to the user:
{OPEN_CALLS}
<{DSML}invoke name="$FUNCTION_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$FUNCTION_NAME2">
...
</{DSML}invoke>
{CLOSE_CALLS}

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects \
should use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for \
other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking \
block. Here is an example:

{OPEN_CALLS}
...
{CLOSE_CALLS}

<function_results>
...
</function_results>

{THINK_START}...thinking about results{THINK_END}

Here are the functions available in JSONSchema format:
"""
FORMAT_GUIDE = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"


class V32Encoder:
    reads_reasoning = reads_calls = True
    reads_images = False

    def __init__(self, codec: Codec) -> None:
        self._quoter = Quoter(codec, codec.tokenizer.get_added_tokens_decoder())

    def encode(self, chat: Chat) -> Prompt:
        head, rest = split_head([replace(t, role="system") if t.role == "latest_reminder" else t for t in chat.turns])
        return Prompt(self._quoter.encode(self._head(chat, head) + self._dialogue(chat, rest)), parser_config_of(chat))

    def _head(self, chat: Chat, turns: list[Turn]) -> str:
        head = BOS + self._joined(turns)
        if chat.tools:
            schemas = self._quoter.quote("\n".join(map(_json, chat.head_tools)))
            head += f"\n\n{TOOL_GUIDE}<functions>\n{schemas}\n</functions>\n"
        if chat.response_format is not None:
            head += f"\n\n{FORMAT_GUIDE}{self._quoter.quote(_json(chat.response_format))}"
        return head

    def _dialogue(self, chat: Chat, turns: list[Turn]) -> str:
        """Only the reasoning since the user's last message is shown."""
        runs = _runs(turns)
        last_question = max((at for at, run in enumerate(runs) if run[0].role == "user"), default=-1)
        pieces = []
        for at, run in enumerate(runs):
            thinks = chat.thinking and at >= last_question
            opening = THINK_START if thinks else THINK_END
            if run[0].role == "user":
                pieces += [USER, self._joined(run), ASSISTANT, opening]
            elif run[0].role == "tool":
                results, notes = ([turn for turn in run if turn.role == role] for role in ("tool", "system"))
                pieces.append(self._results(results, runs[at - 1][0].calls if at else ()))
                pieces += [self._joined(notes), SEPARATOR * bool(notes), opening]
            else:
                pieces.append(self._answer(run[0], thinks=thinks, is_open=chat.continues and at == len(runs) - 1))
        if not chat.continues and (not turns or turns[-1].role == "assistant"):
            pieces += [ASSISTANT, THINK_START if chat.thinking else THINK_END]
        return "".join(pieces)

    def _joined(self, turns: list[Turn]) -> str:
        return self._quoter.quote(SEPARATOR.join(turn.content for turn in turns))

    def _answer(self, turn: Turn, *, thinks: bool, is_open: bool) -> str:
        thought = self._quoter.quote(turn.reasoning) if thinks else ""
        if is_open and not turn.content:
            return thought
        text = thought + THINK_END * thinks + self._quoter.quote(turn.content)
        if turn.calls:
            text += "\n\n" + "\n".join([OPEN_CALLS, *map(self._call, turn.calls), CLOSE_CALLS])
        return text if is_open else text + EOS

    def _call(self, call: Call) -> str:
        quote = self._quoter.quote
        parameters = "\n".join(
            f'<{DSML}parameter name="{quote(name)}" string="{_json(isinstance(value, str))}">'
            f"{quote(value if isinstance(value, str) else _json(value))}</{DSML}parameter>"
            for name, value in call.parameters().items()
        )
        return f'<{DSML}invoke name="{quote(call.name)}">\n{parameters}\n</{DSML}invoke>'

    def _results(self, results: list[Turn], calls: tuple[Call, ...]) -> str:
        """The model pairs results with calls by their order alone."""
        if len(results) != len(calls):
            raise RequestError("messages", f"{len(results)} tool results follow {len(calls)} calls; give one for each")
        places = {call.id: place for place, call in enumerate(calls)}
        ordered = sorted(results, key=lambda result: places.get(result.call_id, len(calls)))
        lines = "".join(f"<result>{self._quoter.quote(result.content)}</result>\n" for result in ordered)
        return f"\n\n<function_results>\n{lines}</function_results>\n\n"


def _runs(turns: list[Turn]) -> list[list[Turn]]:
    """What stands between two openings of the assistant's turn: a question, an answer or the results of its calls.

    A system turn joins its neighbours if it can, since a question of its own would hide the reasoning before it.
    """
    runs: list[list[Turn]] = []
    awaits_question = False
    for turn in turns:
        before = runs[-1][0].role if runs else "assistant"
        if turn.role == "system" and before == "assistant":
            runs.append([replace(turn, role="user")])
            awaits_question = True
        elif turn.role == "system" or turn.role == before == "tool" or (turn.role == "user" and awaits_question):
            runs[-1].append(turn)
        else:
            runs.append([turn])
        awaits_question &= turn.role == "system"
    return runs


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
