"""What an output costs the event loop grows no faster than its length."""

import gc
import itertools
import time
from types import SimpleNamespace

import orjson
import pytest
from msgspec.structs import replace

from finback.config import resolve_config
from finback.entrypoints.anthropic import MessagesRenderer
from finback.entrypoints.chat import ReplyFields
from finback.entrypoints.chat_choices import ChatChoices
from finback.entrypoints.completions import CompletionChoices, CompletionFields
from finback.entrypoints.openai import CommonFields, OpenAiRenderer
from finback.entrypoints.replies import MAX_REPEATED_VALUES, GenerateRenderer
from finback.entrypoints.responses import ResponsesRenderer
from finback.entrypoints.responses_tools import Toolbox
from finback.errors import RequestError
from finback.messages.requests import Finish, Logprobs, Output
from finback.tokenizer import stops
from finback.tokenizer.conversation import ParserConfig
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.tokenizer.sequence import Sequence
from support.chats import CODEC, calls, ids_of
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41

register_cpu_ci(est_time=5)

CONFIG = resolve_config(model_path=TINY_V41)
MANAGER = SimpleNamespace(config=CONFIG, codec=CODEC, processor=InputProcessor(CONFIG, CODEC, 4096))
RENDERERS = {
    "generate": lambda req: GenerateRenderer(MANAGER, [req], is_batch=False, is_for_http=True),
    "completions": lambda req: OpenAiRenderer(
        MANAGER,
        CommonFields(),
        [req],
        CompletionChoices(CompletionFields(prompt="a", logprobs=0), CommonFields(), [req], CODEC),
    ),
    "chat": lambda req: OpenAiRenderer(MANAGER, CommonFields(), [req], ChatChoices(MANAGER, [req], ReplyFields())),
    "messages": lambda req: MessagesRenderer(MANAGER, "m", req),
    "responses": lambda req: ResponsesRenderer(MANAGER, "m", req, {}, Toolbox(CONFIG.model.family)),
}
CALL = '</think><｜DSML｜ calls>\n<｜DSML｜ invoke name="shell">\n<｜DSML｜ parameter name="command" string='


def events(route, length, opening="", repeated="a few words ", num_top=None, **params):
    """Streams `opening` and then `repeated` over and over, a token a step."""
    fields = {"return_logprob": num_top is not None, "top_logprobs_num": num_top, "sampling_params": params}
    (req,) = MANAGER.processor.process(read_request({"input_ids": [5], "stream": True, **fields}))
    if route not in ("generate", "completions"):
        req = replace(req, parser_config=ParserConfig(start="reasoning", has_tools=True, single_call=False))
    sequence, renderer = Sequence(req, 0, CODEC), RENDERERS[route](req)
    entries = None if num_top is None else [Logprobs(-1.0, [5] * num_top, [-1.0] * num_top, [])]
    token_ids = itertools.chain(ids_of(opening), itertools.cycle(ids_of(repeated)))
    for count, token_id in enumerate(itertools.islice(token_ids, length), 1):
        finish = Finish("length") if count == length else None
        yield from renderer.events(sequence.absorb(Output(0, [token_id], 0, 0, entries, None, finish)))


def test_long_cumulative_stream_spaces_out_its_events():
    num_top, num_values, length = 41, 127, 1000
    lengths = []
    for encoded in map(orjson.dumps, events("generate", length, repeated="a", num_top=num_top)):
        event = orjson.loads(encoded)
        lengths.append(len(event["output_ids"]))
        assert event["text"] == "a" * lengths[-1] and len(event["meta_info"]["output_top_logprobs"]) == lengths[-1]
    assert lengths[:64] == list(range(1, 65)) and lengths[-1] == length
    assert sum(lengths[:-1]) * num_values <= length * MAX_REPEATED_VALUES


def test_a_cumulative_event_is_the_same_encoded_or_not(monkeypatch):
    def stream():
        return list(map(orjson.dumps, events("generate", 60, repeated='a "漢字" \\ \n🙂\x01')))

    encoded = stream()
    monkeypatch.setitem(RENDERERS, "generate", lambda req: GenerateRenderer(MANAGER, [req], is_batch=False))
    assert [line.partition(b"meta_info")[0] for line in encoded] == [
        line.partition(b"meta_info")[0] for line in stream()
    ]


def test_pattern_that_is_slow_but_never_times_out_is_ended(monkeypatch):
    clock = itertools.count(step=stops.SEARCH_SECONDS / 10)
    monkeypatch.setattr(stops, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    with pytest.raises(RequestError, match="stop_regex: a pattern took too long"):
        list(events("generate", 40, stop_regex="never"))
    clock = itertools.count(step=stops.SECONDS_PER_TOKEN * 0.9)
    assert len(list(events("generate", 1000, stop_regex="never"))) == 1000


CASES = {
    "cumulative": ("generate", {}),
    "cumulative logprobs": ("generate", {"num_top": 5}),
    "held stops": ("completions", {"repeated": "a", "stop": ["a" * 1000 + f"{n}" for n in range(32)], "num_top": 0}),
    "stop pattern": ("completions", {"stop_regex": r"\bwords\s+\d+", "num_top": 0}),
    "thought": ("chat", {}),
    "white space": ("chat", {"opening": "</think>a", "repeated": "\n"}),
    "near tags": ("chat", {"opening": "</think>", "repeated": "\n\n<"}),
    "text argument": ("chat", {"opening": CALL + '"true">'}),
    "JSON argument": ("messages", {"opening": CALL + '"false">[', "repeated": "[1, "}),
    "endless name": ("chat", {"opening": CALL.partition("shell")[0]}),
    "many calls": ("responses", {"opening": "</think>", "repeated": calls(block="")}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_time_is_linear_in_the_output(case):
    """With 4 times the tokens, quadratic work would cost 4 times more for each."""
    pytest.importorskip("deepseek_recipe")
    route, options = CASES[case]

    def microseconds_per_token(length):
        gc.collect()
        began = time.thread_time()
        for event in events(route, length, **options):
            orjson.dumps(event)
        return (time.thread_time() - began) / length * 1e6

    short, long = microseconds_per_token(2**14), microseconds_per_token(2**16)
    print(f"\n{case}: {short:.0f} and {long:.0f} us a token")
    assert long < 2 * short


if __name__ == "__main__":
    run_tests(__file__)
