"""`finback batch`, against a scheduler that repeats the prompt."""

import fcntl
import json
import os
import signal
import subprocess
import sys

import pytest

from finback.batch import command, input_file, runner
from finback.errors import ServingError, StartupError
from support import parrot
from support.chats import ARGUMENTS, CALLING, EOS, TOOLS, saying
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, wait_until

register_cpu_ci(est_time=15)

pytest.importorskip("deepseek_recipe")
pytestmark = pytest.mark.usefixtures("parrots")

ASK = [{"role": "user", "content": "Build it"}]
MAIN = "from finback.entrypoints import cli; from finback.tokenizer import children; from support import parrot"
MAIN += "; children.MODULES = parrot.MODULES; raise SystemExit(cli.main())"


def request(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": [5, 6], "max_tokens": 2}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "requests.jsonl", folder / "results.jsonl"
        self.argv = ["-i", str(self.input), "-o", str(self.output), "--model-path", TINY_V41, "--concurrency", "32"]

    def write(self, lines):
        with self.input.open("w", encoding="utf-8", errors="surrogateescape") as file:
            file.writelines(line + "\n" for line in lines)

    def run(self, *flags):
        return command.main([*self.argv, *flags])

    def start(self):
        return subprocess.Popen([sys.executable, "-c", MAIN, "batch", *self.argv], env=parrot.ENV)

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


def test_each_route_is_answered_and_each_bad_line_gets_its_own_error(batch, capsys, monkeypatch):
    monkeypatch.setattr(input_file, "MAX_BYTES", 20_000)
    good = [
        request("chat", "/v1/chat/completions", messages=ASK, tools=TOOLS, reasoning_effort="high", **saying(CALLING)),
        request("text é", prompt="a", **saying("Hello" + EOS)),
        request(2**70, "/v1/responses", input="Hi", **saying("Bye" + EOS)),
    ]
    bad = {
        '{"custom_id": "cut", "url": ': (None, 400, "request: is not valid JSON"),
        request("latin \udce9"): (None, 400, "request: is not valid JSON"),
        "[]": (None, 400, "request: must be a JSON object"),
        request(None): (None, 400, "custom_id: is required"),
        request("chat"): ("chat", 400, "custom_id: is already that of line 1"),
        request("route", "/v1/embeddings"): ("route", 400, "url: "),
        request("stream", prompt="a", stream=True): ("stream", 400, "stream: must be false"),
        request("heat", prompt="a", temperature=-1): ("heat", 400, "temperature: "),
        request("many", prompt=[[5]] * 1000, n=100): ("many", 400, "65536 sequences"),
        request("large", prompt="a" * 50_000): (None, 413, "the line has more than 20000 bytes"),
        request("long", "/v1/chat/completions", messages=ASK, max_tokens=9999): ("long", 400, "maximum context length"),
    }
    batch.write([*good, "", *bad])
    assert batch.run() == command.SOME_FAILED
    shown = capsys.readouterr().err
    assert "14/14" in shown and shown.endswith("results.jsonl: 3 answered, 11 failed\n")

    bodies = {each["custom_id"]: each["response"]["body"] for each in batch.results() if not each["error"]}
    calls = bodies["chat"]["choices"][0]["message"]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in calls] == ARGUMENTS
    assert bodies["text é"]["choices"][0]["text"] == "Hello"
    assert bodies[2**70]["output"][-1]["content"][0]["text"] == "Bye"
    failures = {each["error"]["line"]: each for each in batch.results() if each["error"]}
    for number, (custom_id, status_code, words) in enumerate(bad.values(), 5):
        failure, response = failures[number], failures[number]["response"]
        assert (failure["custom_id"], response["status_code"]) == (custom_id, status_code)
        assert words in failure["error"]["message"] == response["body"]["error"]["message"]
    assert failures[15]["error"]["code"] == "context_length_exceeded"

    monkeypatch.delattr(command, "ManagerThread")  # a finished batch loads no model
    before = batch.output.read_bytes()
    assert batch.run() == command.SOME_FAILED and batch.output.read_bytes() == before


def test_after_a_kill_and_ctrl_c_no_line_is_lost_or_repeated(batch):
    lengths = [1 + index * 7 % 40 for index in range(600)]  # so that they end out of order
    batch.write(request(index, prompt=[5, 6], max_tokens=length) for index, length in enumerate(lengths))
    batch.output.touch()
    for signal_number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        size = batch.output.stat().st_size
        with batch.start() as process:
            wait_until(lambda size=size: batch.output.stat().st_size > size + 10_000, seconds=120)
            process.send_signal(signal_number)
        assert process.returncode == status
        os.truncate(batch.output, batch.output.stat().st_size - 50)  # as a kill in mid-write leaves it
    kept = batch.output.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 590
    assert batch.run() == 0 and batch.output.read_bytes().startswith(kept)
    counts = [(each["custom_id"], each["response"]["body"]["usage"]["completion_tokens"]) for each in batch.results()]
    assert sorted(counts) == list(enumerate(lengths)) != counts


def test_an_engine_that_stops_fails_no_line_and_a_crash_fails_one(batch, monkeypatch):
    async def submit(submitter, body):
        if body["prompt"] == "stop":
            submitter.manager.client.close("the worker died")
        return await complete(submitter, body) if body["prompt"] != "crash" else {}["key"]

    complete = runner.SUBMITTERS["/v1/completions"]
    monkeypatch.setitem(runner.SUBMITTERS, "/v1/completions", submit)
    batch.write(request(prompt, prompt=prompt) for prompt in ("crash", "fine", "stop", "later"))
    with pytest.raises(ServingError, match="the worker died; the same command resumes"):
        batch.run("--concurrency", "1")
    statuses = [(each["custom_id"], each["response"]["status_code"]) for each in batch.results()]
    assert statuses == [("crash", 500), ("fine", 200)]


def test_only_the_results_of_this_input_and_model_are_resumed(batch):
    def assert_refused(words, *flags):
        before = batch.output.read_bytes()
        with pytest.raises(StartupError, match=words):
            batch.run(*flags)
        assert batch.output.read_bytes() == before

    batch.write([request("a"), request("b")])
    assert batch.run() == 0
    results = batch.output.read_text()
    assert_refused("of another model than other", "--served-model-name", "other")
    with batch.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused("another `finback batch` is writing")
    batch.write([request("a"), request("c")])
    assert_refused("line 2 of another input")
    batch.write([request("a")])
    assert_refused("lines that .* lacks")
    batch.output.write_text(results * 2)
    assert_refused("two results for line")
    batch.output.write_text("notes with no newline")
    assert_refused("line 1 of .* is not a result")
    assert_refused("is not a result", "-o", str(batch.input))
    for text, words in (
        ("", "it is empty"),
        (json.dumps(json.loads(request("a")), indent=2), "line 1: request: is not"),
    ):
        batch.input.write_text(text)
        assert_refused(f"has no valid request \\({words}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_has_the_same_lines(batch, encoding):
    batch.input.write_bytes(f"{request('é')}\r\n\r\n{request('漢')}".encode(encoding))
    assert list(input_file.read_lines(batch.input)) == [(1, request("é").encode()), (3, request("漢").encode())]


@pytest.mark.slow
def test_memory_does_not_grow_with_the_batch(batch):
    def peak_kibibytes(num_lines):
        batch.write(request(f"request-{index:032}", prompt=[5], max_tokens=1) for index in range(num_lines))
        batch.output.unlink(missing_ok=True)
        _, status, usage = os.wait4(batch.start().pid, 0)
        assert status == 0
        return usage.ru_maxrss

    assert peak_kibibytes(60_000) < peak_kibibytes(10_000) + 2048  # a set of the ids would add 6 MiB


if __name__ == "__main__":
    run_tests(__file__)
