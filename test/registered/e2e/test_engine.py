"""`Engine`, against a scheduler that repeats the prompt."""

import asyncio
import gc
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest

import finback
from finback.tokenizer import children
from support.chats import ARGUMENTS, CALLING, EOS, TOOLS, saying
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, wait_until

register_cpu_ci(est_time=15)

pytestmark = pytest.mark.usefixtures("parrots")

ENDLESS = {"max_new_tokens": 2900}
ASK = [{"role": "user", "content": "Build it"}]
NEEDS_RECIPE = pytest.mark.skipif(not find_spec("deepseek_recipe"), reason="needs deepseek_recipe")


@pytest.fixture(scope="module")
def engine(parrots):
    with finback.Engine(model_path=TINY_V41) as engine:
        yield engine


def state(engine):
    return engine.get_server_info()["internal_states"][0]


def start(**flags):
    """An engine and its child."""
    before = set(psutil.Process().children())
    engine = finback.Engine(model_path=TINY_V41, **flags)
    (child,) = set(psutil.Process().children()) - before
    return engine, child


def test_batch_shows_progress_and_takes_arrays(engine, capsys):
    replies = engine.generate(input_ids=np.array([[5], [6]]), sampling_params={"max_new_tokens": np.int64(2)})
    assert [reply["output_ids"] for reply in replies] == [[5, 5], [6, 6]]
    assert "2/2" in capsys.readouterr().err
    assert engine.flush_cache().success and engine.get_model_info()["is_generation"]


def test_batch_reaches_the_scheduler_at_once(engine):
    for _ in range(5):
        engine.generate(input_ids=[[5] * 2000] * 60, sampling_params={"max_new_tokens": 1})
    assert state(engine)["arrivals"][-5:] == [60] * 5


def test_bad_requests_raise_value_errors(engine):
    for fields, name in [({"return_logprobs": True}, "return_logprobs"), ({"rid": object()}, "rid")]:
        with pytest.raises(ValueError, match=f"^{name}:"):
            engine.generate("a", **fields)
    with pytest.raises(ValueError, match="temperature"):
        engine.generate("a", {"temperature": -1}, stream=True)


def test_stream_events_are_independent_and_leaving_aborts(engine):
    texts, before = [], state(engine)["tokens"]
    for event in engine.generate("a", ENDLESS, stream=True):
        texts.append((event["text"], len(event["output_ids"])))
        event["output_ids"].clear()
        if len(texts) == 3:
            break
    assert texts == [("a", 1), ("aa", 2), ("aaa", 3)]
    wait_until(lambda: state(engine)["running"] == 0)
    assert state(engine)["tokens"] - before < ENDLESS["max_new_tokens"]


def test_works_from_threads_and_inside_running_loops(engine):
    async def cell(letter):
        params = {"max_new_tokens": 3}
        events = [event async for event in await engine.async_generate(letter, params, stream=True)]
        return [events[-1], await engine.async_generate(letter, params), engine.generate(letter, params)]

    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda letter: asyncio.run(cell(letter)), "abc")
    assert [[reply["text"] for reply in replies] for replies in results] == [[letter * 3] * 3 for letter in "abc"]


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_cancelling_aborts(engine, seconds):
    async def cancel():
        task = asyncio.create_task(engine.async_generate(["a"], ENDLESS))
        await asyncio.sleep(seconds)
        task.cancel()
        await asyncio.wait([task, asyncio.create_task(asyncio.sleep(0.1))])

    before = state(engine)["tokens"]
    asyncio.run(cancel())
    wait_until(lambda: state(engine)["running"] == 0)
    assert state(engine)["tokens"] - before < ENDLESS["max_new_tokens"]


@NEEDS_RECIPE
def test_chat_takes_tools_and_returns_their_calls(engine):
    reply = engine.chat(ASK, TOOLS, reasoning_effort="high", **saying(CALLING))
    (choice,) = reply["choices"]
    assert (choice["finish_reason"], choice["message"]["reasoning_content"]) == ("tool_calls", "I should build.")
    assert [json.loads(call["function"]["arguments"]) for call in choice["message"]["tool_calls"]] == ARGUMENTS


@NEEDS_RECIPE
def test_a_list_of_conversations_gives_their_replies_in_order(engine):
    chats = [[{"role": "user", "content": "word " * count}] for count in (30, 1, 10)]
    alone = [engine.chat(each, max_tokens=2)["usage"] for each in chats]
    assert len({usage["prompt_tokens"] for usage in alone}) == 3
    for replies in (
        engine.chat(chats, max_tokens=2, rid="r"),
        asyncio.run(engine.async_chat(chats, max_tokens=2, rid="r")),
    ):
        assert [(reply["id"], reply["usage"]) for reply in replies] == list(
            zip(["r_0", "r_1", "r_2"], alone, strict=True)
        )


@NEEDS_RECIPE
def test_a_streamed_chat_ends_with_its_usage(engine):
    fields = {"stream": True, "stream_options": {"include_usage": True}, **saying("Done now" + EOS)}

    async def read():
        return [chunk async for chunk in await engine.async_chat(ASK, **fields)]

    for *chunks, last in (list(engine.chat(ASK, **fields)), asyncio.run(read())):
        assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == "Done now"
        assert last["usage"]["completion_tokens"] > 1


@NEEDS_RECIPE
def test_a_bad_chat_is_named_and_leaves_nothing_running(engine):
    with pytest.raises(ValueError, match=r"^messages: .*\(at index 1 of the batch\)"):
        engine.chat([ASK, [{"content": "no role"}]], ignore_eos=True, max_tokens=2900)
    wait_until(lambda: state(engine)["running"] == 0, seconds=3)
    with pytest.raises(ValueError, match="did you mean max_tokens"):
        engine.chat(ASK, max_token=2)
    with pytest.raises(ValueError, match="stream: needs one conversation"):
        engine.chat([ASK, ASK], stream=True)


@NEEDS_RECIPE
def test_cancelling_a_chat_aborts_it(engine):
    async def cancel():
        task = asyncio.create_task(engine.async_chat([ASK, ASK], ignore_eos=True, max_tokens=2900))
        await asyncio.to_thread(wait_until, lambda: state(engine)["running"] == 2)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: state(engine)["running"] == 0, 3)

    asyncio.run(cancel())


def test_second_engine_with_other_flags(engine):
    flags = {"skip_tokenizer_init": True, "incremental_streaming_output": True, "stream_interval": 2}
    with finback.Engine(model_path=TINY_V41, allow_auto_truncate=True, context_length=10, **flags) as other:
        fields = {"input_ids": [5, 6, 7, 8, 9], "return_logprob": True, "logprob_start_len": 3}
        events = list(other.generate(sampling_params=ENDLESS, stream=True, **fields))
        assert [event["output_ids"] for event in events] == [[5, 6], [7, 8], [9]]
        assert [len(event["meta_info"]["input_token_logprobs"]) for event in events] == [2, 0, 0]
        assert [len(event["meta_info"]["output_token_logprobs"]) for event in events] == [2, 2, 1]
        assert other.generate(input_ids=[5] * 50)["meta_info"]["prompt_tokens"] == 9
        with pytest.raises(ValueError, match="--skip-tokenizer-init"):
            other.generate("a")
        assert engine.generate("a", {"max_new_tokens": 1})["text"] == "a"


def test_shutdown_fails_open_requests_and_leaves_nothing():
    engine, child = start()
    folder = Path(child.cmdline()[-1])
    assert folder.stat().st_mode & 0o777 == 0o700
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(engine.generate, "a", ENDLESS)
        wait_until(lambda: state(engine)["running"])
        engine.shutdown()
        assert isinstance(waiting.exception(), RuntimeError)
    engine.shutdown()
    assert not child.is_running() and not folder.exists()
    with pytest.raises(RuntimeError, match="shut down"):
        engine.generate("a")


def holdings():
    own = psutil.Process()
    return np.array([own.num_fds(), own.num_threads(), len(own.children())])


def test_engines_that_come_and_go_leave_nothing_in_their_caller():
    def use_two():
        with finback.Engine(model_path=TINY_V41) as first, finback.Engine(model_path=TINY_V41) as second:
            streams = first.generate("a", ENDLESS, stream=True), second.generate(["b"] * 2, ENDLESS, stream=True)
            assert [next(stream)["text"] for stream in streams] == ["a", "b"]
            first.generate("a", {"regex": "a+", "max_new_tokens": 1})  # a grammar takes threads of its own
        with pytest.raises(RuntimeError, match=r"tokenizer\.json"):
            finback.Engine(model_path=TINY_V41, tokenizer_path=Path(__file__).parent)
        return first, second, streams  # closing must be enough, without garbage collection

    kept = [use_two()]  # libraries start their own threads once
    before = holdings()
    kept += [use_two() for _ in range(2)]
    wait_until(lambda: all(holdings() <= before))


def test_forgotten_engine_ends_its_children():
    child = start()[1]
    gc.collect()
    assert not child.is_running()


@pytest.mark.parametrize(("blow", "words"), [(signal.SIGKILL, "scheduler was killed"), (signal.SIGSTOP, "watchdog")])
def test_dead_or_frozen_child_raises(blow, words):
    engine, child = start(watchdog_timeout=0.5)
    with engine:
        events = engine.generate("a", ENDLESS, stream=True)
        os.kill(child.pid, blow)
        with pytest.raises(RuntimeError, match=words):
            list(events)
        with pytest.raises(RuntimeError, match=words):
            engine.generate("a")
        assert not child.is_running()


def test_child_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setattr(children, "MODULES", {"worker": "support.absent"})
    with pytest.raises(RuntimeError, match="the worker exited with status 1"):
        finback.Engine(model_path=TINY_V41)


if __name__ == "__main__":
    run_tests(__file__)
