"""Grammars through a server with DSpark, whose random weights would never meet one by chance."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.chats import ids_of
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41, launch_server

register_cpu_ci(est_time=25)
register_cuda_ci(est_time=120)

FLAGS = ("--dtype", "float32", "--page-size", 16, "--speculative-algorithm", "DSPARK")
HELLO = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
BRIEF = {ids_of(text)[0]: 20 for text in ("</think>", '"', ":", "}", "1")}
WHOLE_WORDS = dict.fromkeys(ids_of(' calls invoke parameter name="string">\n'), 10)


@pytest.fixture(scope="module")
def server():
    with launch_server(TINY_V41, *FLAGS, "--max-total-tokens", 4096) as started:
        yield started


def test_each_prompt_of_a_batch_has_its_own_grammar(server):
    params = [{"regex": "[0-9]{3}"}, {"ebnf": 'root ::= "yes" | "no"'}, {"json_schema": '{"enum": [null]}'}]
    replies = server.generate(text=["a"] * 3, sampling_params=params)
    assert re.fullmatch("[0-9]{3} (yes|no) null", " ".join(reply["text"] for reply in replies))
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"stop"}


def assert_schema_after_thinking(server, count):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    body = {"messages": HELLO, "response_format": form, "thinking": True, "logit_bias": BRIEF, "n": count}
    choices = server.post("/v1/chat/completions", **body)["choices"]
    endings = [(json.loads(choice["message"]["content"]), choice["finish_reason"]) for choice in choices]
    assert endings == [({"a": 1}, "stop")] * count


def test_response_format_holds_after_thinking(server):
    assert_schema_after_thinking(server, 2)


def test_a_named_tool_is_called(server):
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}
    (choice,) = server.post("/v1/chat/completions", **body, logit_bias=WHOLE_WORDS | BRIEF)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("g", {"a": 1})
    assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"]


@pytest.mark.parametrize(
    ("path", "field", "wrap"),
    [
        ("/generate", "json_schema", lambda form: {"text": "a", "sampling_params": {"json_schema": form["schema"]}}),
        ("/v1/completions", "response_format", lambda form: {"prompt": "a", "response_format": form}),
        ("/v1/messages", "output_config", lambda form: {"messages": HELLO, "output_config": {"format": form}}),
        ("/v1/responses", "text", lambda form: {"input": "a", "text": {"format": form}}),
    ],
)
def test_every_route_enforces_a_schema_or_refuses_it(server, path, field, wrap):
    def post(schema):
        form = {"type": "json_schema", "schema": schema, "json_schema": {"schema": schema}}
        return server.http.post(path, json=wrap(form))

    refusal = post({"type": "nothing"})
    assert refusal.status_code == 400 and refusal.json()["error"]["param"] == field
    assert '"text":"7301"' in post({"const": 7301}).text


def test_a_grammar_that_fails_on_the_way_ends_only_its_request(server):
    """Its second step needs more parser items than the library allows."""
    branches = " | ".join(f'nest "{number}"' for number in range(2100))
    stream = server.stream(text="a", sampling_params={"regex": "[0-9]{8}"})
    next(stream)
    params = {"ebnf": f'root ::= [xy] "q"? tail\ntail ::= {branches}\nnest ::= "b" nest?'}
    reply = server.http.post("/generate", json={"text": "a", "sampling_params": params})
    assert reply.status_code == 400 and "too complex to follow" in reply.text, reply.text
    assert re.fullmatch("[0-9]{8}", list(stream)[-1]["text"])


def test_a_schema_that_overflows_the_compilers_stack_is_refused(server):
    chain = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(15_000)}
    params = {"json_schema": {"$ref": "#/$defs/d0", "$defs": chain | {"d15000": {}}}}
    reply = server.http.post("/generate", json={"text": "a", "sampling_params": params})
    assert reply.status_code == 400 and reply.json()["error"]["param"] == "json_schema"
    assert server.generate(text="a", sampling_params={"regex": "b"})["text"] == "b"


@pytest.mark.slow
def test_requests_are_served_while_a_schema_compiles(server):
    """It is compiled twice, in a trial and in the worker, so either would stall a request for half of the time."""
    patterns = {f"k{number}": {"type": "string", "pattern": f"^a{{{number % 30}}}b+$"} for number in range(2500)}
    params, waits = {"json_schema": {"type": "object", "properties": patterns}, "max_new_tokens": 1}, []
    with ThreadPoolExecutor() as pool:
        compiling = pool.submit(server.generate, text="a", sampling_params=params)
        while not compiling.done():
            began = time.perf_counter()
            server.generate(text="a", sampling_params={"max_new_tokens": 1})
            waits.append(time.perf_counter() - began)
    assert compiling.result()["text"].startswith("{") and max(waits) < sum(waits) / 4, waits


@pytest.mark.parametrize("ranks", [1, 2], ids=["one", "tp2"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_production_path_keeps_to_grammars(device, ranks):
    """In bfloat16, with the drafter and the model in graphs. The bias makes drafts that the pattern accepts."""
    line = f"""--device {device} --tp {ranks} --gpu-id-step 0 --speculative-algorithm DSPARK --page-size 16
        --context-length 1024 --max-total-tokens 4096 --max-running-requests 4 --chunked-prefill-size 64
        --cuda-graph-bs-decode 4 --cuda-graph-bs-prefill 64 --cuda-graph-bs-tail 64"""
    pattern, sevens = "7{14}-[a-c]{4}", {"logit_bias": {ids_of("7")[0]: 30}}
    params = [{"regex": pattern, **sevens}, {"regex": pattern}, {"max_new_tokens": 20, "ignore_eos": True, **sevens}]
    with launch_server(TINY_V41, *line.split(), "--enable-metrics") as server:
        metrics = server.http.get("/metrics").text  # of a real worker with every kind of graph
        for phase in ("prefill", "target_verify", "draft_decode"):
            assert float(re.search(f'graph_time_seconds.*phase="{phase}"}} (.*)', metrics)[1]) > 0
        biased, unbiased, free = server.generate(text=["a"] * 3, sampling_params=params)
        assert re.fullmatch(pattern, biased["text"]) and re.fullmatch(pattern, unbiased["text"])
        assert biased["meta_info"]["spec_num_correct_drafts"] >= 10 and free["text"] == "7" * 20
        assert_schema_after_thinking(server, 3)
        state = server.state()
    assert not any(count for kind, count in state["step_counts"].items() if kind.endswith("eager")), state
    assert state["step_counts"]["draft_graph"] and state["compilations_since_ready"] == 0, state


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [(), ("--tp-size", 4, "--dp-size", 2, "--enable-dp-attention")], ids=["one", "ranks"]
)
def test_a_retracted_request_resumes_its_grammar(layout):
    pattern, count = "([0-9][x-z]){20}", 8 if layout else 4
    params = [{"regex": pattern, "sampling_seed": seed % 2} for seed in range(count)]
    with launch_server(TINY_V41, *FLAGS, *layout, "--max-total-tokens", 160, "--max-running-requests", count) as server:
        replies = server.generate(input_ids=[[5] * 8] * count, sampling_params=params)
    assert any(reply["meta_info"]["num_retractions"] for reply in replies)
    assert all(re.fullmatch(pattern, reply["text"]) for reply in replies)
    assert len({reply["text"] for reply in replies}) == 2


if __name__ == "__main__":
    run_tests(__file__)
