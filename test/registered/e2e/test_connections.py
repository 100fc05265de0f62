"""Origins, idle connections, heartbeats, request ids and the log, on a server with optional HTTP packages in reach."""

import asyncio
import json
import os
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest

import finback
from finback.config import resolve_config
from finback.config.parsing import parse_flags
from finback.entrypoints.dispatcher import Dispatcher
from finback.entrypoints.routes import make_app
from finback.tokenizer import children
from finback.tokenizer.ledger import Ledger
from support import chats, parrot
from support.processes import children_of, frozen
from support.register import register_cpu_ci, run_tests
from support.routes import ASK, PROMPTS, connect, posted, request_to
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=12)

OPTIONAL_PACKAGES = ("httptools", "websockets", "wsproto", "opentelemetry", "fastapi")
HEARTBEATS = {
    "/generate": b"\n\n",
    "/v1/completions": b": keep-alive\n\n",
    "/v1/chat/completions": b": keep-alive\n\n",
    "/v1/messages": b'event: ping\ndata: {"type":"ping"}\n\n',
    "/v1/responses": b"event: response.in_progress\n",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    for name in OPTIONAL_PACKAGES:
        (folder / f"{name}.py").write_text(f"raise SystemExit('the server has imported {name}')")
    env = parrot.ENV | {"PYTHONPATH": os.pathsep.join([str(folder), parrot.ENV["PYTHONPATH"]])}
    flags = "--heartbeat-interval 0.1 --timeout-keep-alive 2 --log-requests --log-requests-format json"
    origins = "--allowed-origins", "https://App.example:443/", "vscode-webview://abc"
    command = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *parrot.COMMAND)
    with launch_server(TINY_V41, *flags.split(), *origins, command=command, env=env) as server:
        yield server


def stalled(server):
    return frozen(children_of(server.process)[0]["support.parrot"])


def test_the_soft_limit_on_open_files_is_raised(server):
    soft, hard = psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft == hard > 256


def test_an_offer_to_upgrade_is_passed_over(server):
    """Java's client offers HTTP/2 with its first request, whose body httptools would drop."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert (
        server.http.post("/generate", json=request_to("/generate", 2), headers=headers).json()["output_ids"] == [50] * 2
    )


def test_idle_connections_last_as_the_flag_says(server):
    assert parse_flags({}).timeout_keep_alive >= 120
    with connect(server) as connection:
        started = time.monotonic()
        connection.request("GET", "/ready")
        connection.getresponse().read()
        assert connection.sock.recv(1) == b"" and 1.9 < time.monotonic() - started < 4.9  # uvicorn's own is 5 s


@pytest.mark.parametrize(
    "origin",
    [
        *("http://localhost:3000", "https://localhost", "http://127.0.0.1:8080", "http://[::1]:5173"),
        *("http://ui.localhost:80", "https://app.example", "vscode-webview://abc"),
    ],
)
def test_pages_that_may_call(server, origin):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    preflight = server.http.options("/v1/chat/completions", headers={"origin": origin, **asking})
    assert preflight.status_code == 200 and "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    bodies = request_to("/generate", 1), request_to("/generate", 1, {"stream": True}), {}
    replies = [server.http.post("/generate", json=body, headers={"origin": origin}) for body in bodies]
    assert [reply.status_code for reply in replies] == [200, 200, 400]
    assert {reply.headers["access-control-allow-origin"] for reply in (preflight, *replies)} == {origin}
    assert "x-request-id" in replies[0].headers["access-control-expose-headers"]


@pytest.mark.parametrize(
    "origin", ["https://other.example", "http://localhost.other.example", "http://127.0.0.1.example", "null"]
)
def test_other_pages_start_nothing(server, origin):
    before = server.state()["tokens"]
    for method in ("OPTIONS", "POST"):
        reply = server.http.request(method, "/generate", json=request_to("/generate", 1), headers={"origin": origin})
        assert reply.status_code == 403 and "--allowed-origins" in reply.text
        assert "access-control-allow-origin" not in reply.headers
    assert server.state()["tokens"] == before


def test_a_page_behind_the_same_proxy_may_call(server):
    headers = {"origin": "https://llm.example", "host": "llm.example"}
    assert server.http.get("/v1/models", headers=headers).status_code == 200


@pytest.mark.parametrize("path", PROMPTS)
def test_a_silent_stream_gets_its_heartbeat(server, path):
    with stalled(server), posted(server, path, request_to(path, 2, {"stream": True})) as connection:
        reply, content = connection.getresponse(), b""
        while content.count(HEARTBEATS[path]) < 2:
            content += reply.read1()
    assert path == "/v1/responses" or not content.replace(HEARTBEATS[path], b"")


@contextmanager
def stuttering(server):
    """Silences the streams before their first token, and again and again after it."""

    def stutter():
        while not is_done:
            with frozen(process):
                time.sleep(0.3)
            time.sleep(0.03)

    process, is_done = children_of(server.process)[0]["support.parrot"], False
    with ThreadPoolExecutor() as pool:
        pool.submit(stutter)
        try:
            yield
        finally:
            is_done = True


def test_the_sdks_read_through_heartbeats(server):
    openai, anthropic = pytest.importorskip("openai"), pytest.importorskip("anthropic")
    text = "one two three four five six"
    fields = {"model": "m", "extra_body": chats.saying(text + chats.EOS)}
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def chat():
        with client.chat.completions.stream(messages=ASK, **fields) as stream:
            return stream.get_final_completion().choices[0].message.content

    def respond():
        with ExitStack() as stack:
            with stalled(server):  # until a heartbeat has come, however slow this client is
                stream = stack.enter_context(client.responses.stream(input=ASK, **fields))
                events = [next(stream) for _ in range(3)]
            with stuttering(server):
                events += stream
            assert [event.sequence_number for event in events] == list(range(len(events)))
            kinds = [event.type for event in events]
            assert kinds.count("response.created") == 1 and kinds.count("response.in_progress") > 1
            return stream.get_final_response().output_text

    def message():
        messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
        with messages.stream(messages=ASK, max_tokens=99, **fields) as stream:
            return stream.get_final_text()

    assert respond() == text
    for ask in (chat, message):
        with stuttering(server):
            assert ask() == text


def test_every_reply_has_a_request_id(server):
    stream = request_to("/generate", 1, {"stream": True})
    replies = server.http.get("/ready"), server.http.get("/nowhere"), server.http.post("/generate", json=stream)
    assert len({reply.headers["x-request-id"] for reply in replies}) == 3
    for given, is_kept in (("trace-7", True), ("a b", False), ("x" * 300, False)):
        headers = server.http.get("/ready", headers={"x-request-id": given}).headers
        assert (headers["x-request-id"] == given) == is_kept and headers["request-id"] == headers["x-request-id"]


@pytest.mark.parametrize(
    ("path", "body", "code"),
    [
        ("/generate", {"input_ids": [5], "sampling_params": {"top_p": 7}}, 400),
        ("/no%0Awhere", {}, 404),
        ("/generate", {"input_ids": [[5]] * (parrot.MAX_REQUESTS + 1), "stream": True}, 503),
    ],
)
def test_each_error_has_one_line_in_the_log(server, path, body, code):
    request_id = server.http.post(path, json=body).headers["x-request-id"]
    server.await_log(
        rf"(?m)^\[.* server\] WARNING POST /\S+ from 127.0.0.1 failed with {code} \(request {request_id}\): .+"
    )
    assert server.log().count(f"(request {request_id})") == 1


def test_a_crash_in_a_route_is_an_error_with_an_id(caplog, tmp_path):
    config = resolve_config(model_path=TINY_V41)
    dispatcher = Dispatcher(SimpleNamespace(lane=0, ledger=Ledger(tmp_path, 0, 1)))
    dispatcher.manager = SimpleNamespace(config=config)  # which lacks what the route needs

    async def ask():
        transport = httpx.ASGITransport(make_app(config, dispatcher), raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            return await http.get("/model_info", headers={"x-request-id": "crash"})

    reply = asyncio.run(ask())
    assert (reply.status_code, reply.json()["error"]["code"], reply.headers["x-request-id"]) == (500, 500, "crash")
    assert re.search(r"ERROR .*failed with 500 \(request crash\): AttributeError", caplog.text)


def test_the_request_log(server):
    def entries(request_id):
        lines = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
        return [line for line in lines if line["request_id"] == request_id]

    body = {"text": "Hello\n" + "a b " * 600 + "Bye", "sampling_params": {"max_new_tokens": 3, "top_k": 7}, "rid": "r1"}
    reply = server.http.post("/generate", json=body, headers={"x-request-id": "whole"}).json()
    begun, ended = entries("whole")
    assert (begun["event"], begun["rid"], begun["sampling_params"]["top_k"]) == ("request.received", "r1", 7)
    assert re.fullmatch(r"(?s).*Hello\n.* \.\.\. .*Bye", begun["prompt"]) and len(begun["prompt"]) < len(body["text"])
    assert (ended["event"], ended["finish_reason"], ended["completion_tokens"]) == ("request.finished", "length", 3)
    assert ended["output"].endswith(reply["text"])

    with server.http.stream("POST", "/generate", json=request_to("/generate", 2900, {"stream": True})) as left:
        request_id = left.headers["x-request-id"]
    wait_until(lambda: [entry.get("finish_reason") for entry in entries(request_id)] == [None, "abort"])
    assert server.http.get("/health").status_code == 200 and not entries(None)


@pytest.mark.parametrize(("level", "shown"), [(0, ()), (1, ("temperature",)), (3, ("temperature", "middle"))])
def test_the_request_logs_levels(monkeypatch, caplog, level, shown):
    monkeypatch.setattr(children, "MODULES", parrot.MODULES)
    with finback.Engine(model_path=TINY_V41, log_requests=True, log_requests_level=level) as engine:
        engine.generate("a b " * 300 + "middle" + " a b" * 300, {"max_new_tokens": 2}, rid="r2")
    assert re.search(r"Receive: rid='r2'.*\n.*Finish: rid='r2'", caplog.text)
    assert tuple(word for word in ("temperature", "middle") if word in caplog.text) == shown


if __name__ == "__main__":
    run_tests(__file__)
