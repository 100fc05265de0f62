"""Bad values, limits and lost clients, on every route, against a scheduler that repeats."""

import asyncio
import json
from contextlib import closing

import pytest

from finback.config import resolve_config
from finback.entrypoints import body as body_limits
from finback.entrypoints import serving_base
from finback.entrypoints.dispatcher import Dispatcher
from finback.entrypoints.routes import make_app
from finback.errors import RequestError
from finback.tokenizer import children, limits, manager
from finback.tokenizer.client import SchedulerClient
from finback.tokenizer.peers import Primary
from support import parrot
from support.chats import CODEC
from support.register import register_cpu_ci, run_tests
from support.routes import ONE_REPLY, PROMPTS, connect, events_of, posted, request_to
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=10)

pytest.importorskip("deepseek_recipe")

ENDLESS = 2**19
every_route = pytest.mark.parametrize("path", PROMPTS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    with launch_server(TINY_V41, *parrot.LONG_CONTEXT, command=parrot.COMMAND, env=parrot.ENV) as server:
        yield server
        assert server.remarks() == []


@pytest.fixture(autouse=True)
def ends_clean(server):
    yield
    await_running(server, 0)


def await_running(server, count):
    wait_until(lambda: server.state()["running"] == count, 120)


def post(server, path, body):
    return server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))


def assert_refused(reply, field, words=""):
    assert reply.status_code == 400, reply.text[:300]
    error = reply.json()["error"]
    assert error["param"] == field and error["message"].startswith(field + ":") and words in error["message"]


@every_route
@streamed_or_not
def test_bad_values_are_named_and_harm_no_stream(server, path, stream):
    seed = "sampling_seed" if path == "/generate" else "seed"
    params = [("temperature", float("nan")), (seed, 10**20), ("n", 5_000_000), ("logit_bias", {"1024": 1})]
    params += [("json_schema", '{"type": "no such type"}'), ("regex", "a" * (2**20 + 1))]
    params += [("stop_sequences" if path == "/v1/messages" else "stop", stop) for stop in (["x"] * 33, "x" * 1025)]
    fields = {
        "/generate": [("input_ids", [-1]), ("input_ids", [1024]), ("top_logprobs_num", 10**6)],
        "/v1/completions": [("prompt", [-1]), ("prompt", [[1024]]), ("logprobs", 10**6)],
        "/v1/messages": [],
    }.get(path, [("top_logprobs", 10**6)])
    with closing(server.stream(**request_to("/generate", ENDLESS))) as healthy:
        next(healthy)
        for name, value in params:
            assert_refused(post(server, path, request_to(path, 2, {"stream": stream}, **{name: value})), name)
        for name, value in [*fields, ("rid", "r" * 1025), ("cache_salt", "s" * 16_385)]:
            assert_refused(post(server, path, request_to(path, 2, {"stream": stream, name: value})), name)
        assert post(server, path, request_to(path, 2, top_k=2**31)).status_code == 200
        state = server.state()
        assert "top_k" not in state["last"]["sampling"] and state["running"] == 1
        assert [next(healthy)["output_ids"] for _ in range(5)] == [[50] * count for count in range(2, 7)]


def test_lone_surrogate_in_a_response_format(server):
    for path in ("/v1/completions", "/v1/chat/completions"):
        for form in ("\ud800", {"\ud800": 1}, {"type": "\ud800"}):
            assert_refused(post(server, path, request_to(path, 1, response_format=form)), "response_format")


def test_detokenize_names_bad_ids(server):
    for tokens in ([-1], [[1024]], [10**20]):
        assert_refused(post(server, "/detokenize", {"tokens": tokens}), "tokens")


@every_route
@streamed_or_not
def test_disconnect_aborts_every_sample(server, path, stream):
    n = 1 if path in ONE_REPLY else 4
    with posted(server, path, request_to(path, ENDLESS, {"stream": stream}, n=n)):
        await_running(server, n)
    await_running(server, 0)


def endings(path, reply):
    """What a client was told of each ending: a finish reason, or an error's status."""
    content, found = reply.read(), []
    if reply.getheader("content-type").startswith("text/event-stream"):
        assert content.count(b"data: [DONE]") == (path not in ONE_REPLY)
    for item in events_of(content) or [json.loads(content)]:
        for part in item if isinstance(item, list) else item.get("choices", [item]):
            reason = part.get("meta_info", part).get("finish_reason")
            found.append(reason["type"] if isinstance(reason, dict) else reason)
            found.append(part["error"]["message"] if part.get("error") else None)
    return list(filter(None, found))


@every_route
@streamed_or_not
def test_abort_gives_each_sample_one_ending(server, path, stream):
    n = 1 if path in ONE_REPLY else 4
    with posted(server, path, request_to(path, ENDLESS, {"stream": stream, "rid": "r"}, n=n)) as connection:
        await_running(server, n)
        assert post(server, "/abort_request", {"rid": "r"}).status_code == 200
        expected = ["the request was aborted"] if path in ONE_REPLY else ["abort"] * n
        assert endings(path, connection.getresponse()) == expected


def test_full_queue_gives_one_ending(server):
    with posted(server, "/generate", request_to("/generate", ENDLESS, n=parrot.MAX_REQUESTS)):
        await_running(server, parrot.MAX_REQUESTS)
        for path in PROMPTS:
            for stream in (False, True):
                with posted(server, path, request_to(path, 2, {"stream": stream})) as connection:
                    reply = connection.getresponse()
                    assert (reply.status, endings(path, reply)) == (200 if stream else 503, ["the queue is full"])


def test_client_that_leaves_in_mid_body_or_while_it_is_checked(server):
    with connect(server) as connection:
        connection.request("POST", "/generate", b'{"text": ', {"content-length": "100"})
    with posted(server, "/generate", {"text": "a b " * 5000, "sampling_params": {"max_new_tokens": ENDLESS}}):
        pass
    wait_until(lambda: len((server.state()["last"] or {}).get("input_ids", ())) >= 5000)


def test_large_body_is_refused_before_it_is_sent(server):
    with connect(server) as connection:
        connection.request("POST", "/generate", headers={"content-length": str(body_limits.MAX_BYTES + 1)})
        assert connection.getresponse().status == 413
    unannounced = server.http.post("/v1/messages", content=(b" " * 2**20 for _ in range(33)))
    assert (unannounced.status_code, unannounced.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_depth_is_counted_outside_strings(server, encoding):
    def nested(depth):
        text = json.dumps('\\"' + "[{" * 200 + "\\")
        return f'{{"prompt": {text}, "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'.encode(encoding)

    assert post(server, "/tokenize", nested(body_limits.MAX_DEPTH)).status_code == 200
    assert_refused(post(server, "/tokenize", nested(body_limits.MAX_DEPTH + 1)), "body", "128 levels")


def test_too_many_values(server):
    for item, count in ((b"0,", 2**22), (b"[],", 2**20), (b'"",', 2**20)):
        reply = post(server, "/generate", b'{"text": "a", "x": [' + item * count + b"0]}")
        assert reply.status_code == 413 and str(count) in reply.text


def test_what_a_batch_or_n_multiplies_is_limited(server):
    wide = {"return_logprob": True, "top_logprobs_num": 1000}
    distinct = [{"regex": f"a{number}"} for number in range(257)]
    patterns = [{"stop_regex": f"{number}x{{9999}}"} for number in range(20)]
    for field, words, body in [
        ("input_ids", "65536 sequences", {"input_ids": [[5]] * 65_537}),
        ("n", "4096", {"input_ids": [5], "sampling_params": {"n": 4097}}),
        ("n", "token ids", {"input_ids": [5] * 4097, "sampling_params": {"n": 4096}}),
        (
            "token_ids_logprob",
            "token ids",
            request_to("/generate", 0, wide | {"token_ids_logprob": [5] * 4097}, n=4096),
        ),
        ("top_logprobs_num", "logprobs", request_to("/generate", 100, wide, n=400)),
        ("regex", "characters", request_to("/generate", 1, n=4096, regex="a" * 2**16, ignore_eos=False)),
        ("regex", "different grammars", {"input_ids": [[5]] * 257, "sampling_params": distinct}),
        ("stop_regex", "repeat counts", {"input_ids": [[5]] * 20, "sampling_params": patterns}),
    ]:
        assert_refused(post(server, "/generate", body), field, words)
    assert_refused(post(server, "/tokenize", {"prompt": [""] * 65_537}), "prompt", "65536")


def test_text_is_counted_in_tokens_before_it_is_encoded_whole(monkeypatch):
    monkeypatch.setattr(limits, "TEXT_TOKENS", limits.Limit(100, "tokens of text"))
    monkeypatch.setattr(limits, "SLICE_CHARACTERS", 70)
    limits.Quota(is_limited=True).check_texts("text", ["<think>" * 50] * 2, CODEC)
    limits.Quota(is_limited=False).check_texts("text", ["<think>" * 101], CODEC)
    with pytest.raises(RequestError, match="text: a request may hold 100 tokens"):
        limits.Quota(is_limited=True).check_texts("text", ["<think>" * 50, "<think>" * 51], CODEC)


def test_reader_that_falls_behind_loses_only_its_request(server):
    path = "/v1/completions"
    with posted(server, path, request_to(path, ENDLESS, {"stream": True}, n=60)) as connection:
        await_running(server, 60)
        assert post(server, path, request_to(path, 2)).status_code == 200
        await_running(server, 0)
        *earlier, last = events_of(connection.getresponse().read())
    assert last["error"]["code"] == 408 and "65536 events behind" in last["error"]["message"]
    assert not any("error" in event for event in earlier)


class Caller:
    """Calls the application directly, and takes nothing of a reply's body until `reads` is set."""

    def __init__(self, app, body):
        self.messages, self.reads, self._inbox = [], asyncio.Event(), asyncio.Queue()
        self._inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        scope = {"type": "http", "method": "POST", "path": "/generate", "headers": [], "query_string": b""}
        self._task = asyncio.create_task(app(scope, self._inbox.get, self._send))

    async def _send(self, message):
        self.messages.append(message)
        if "body" in message:
            await self.reads.wait()

    async def read(self):
        self.reads.set()
        await self._task
        return self.messages[0]["status"], b"".join(message["body"] for message in self.messages[1:])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("module", "name", "size"),
    [(manager, "SERVER_SEQUENCES", 1), (manager, "SERVER_TOKENS", 1), (body_limits, "SERVER_BYTES", 200)],
)
def test_stalled_reader_keeps_its_place_but_not_its_work(monkeypatch, module, name, size):
    """The limits are scaled down, so that one request fills the server."""
    monkeypatch.setattr(children, "MODULES", parrot.MODULES)
    monkeypatch.setattr(module, name, getattr(limits, name)._replace(size=size))
    monkeypatch.setattr(serving_base, "MAX_STALL_SECONDS", 0.05)
    monkeypatch.setattr(serving_base, "READER_CHECK_SECONDS", 0.01)
    config = resolve_config(model_path=TINY_V41)

    async def run():
        processes = children.ChildProcesses(config)
        with (
            closing(SchedulerClient(processes, 300)) as client,
            closing(Primary(config, processes.folder, client, None)) as primary,
        ):
            dispatcher = Dispatcher(primary)
            app = make_app(config, dispatcher)
            dispatcher.manager = await manager.TokenizerManager.start(config, client)
            stalled = Caller(app, request_to("/generate", 2900, {"stream": True}))
            await until(lambda: len(stalled.messages) == 2 and not client.is_busy)
            status, content = await Caller(app, request_to("/generate", 1)).read()
            assert status == 503 and f"may hold {size} ".encode() in content
            assert "did not read" in events_of((await stalled.read())[1])[-1]["error"]["message"]
            for _ in range(2):
                assert (await Caller(app, request_to("/generate", 1)).read())[0] == 200

    asyncio.run(run())


if __name__ == "__main__":
    run_tests(__file__)
