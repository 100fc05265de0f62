"""Images over HTTP: on each route, in tool results, from URLs, and bad ones beside a stream."""

import copy
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.oracle import assert_exact, output_logprobs
from support.register import register_cpu_ci, run_tests
from support.server import launch_server, wait_until
from support.vision import CASES, IMAGES, data_url, image_host, in_base64, png_that_declares, write_model

register_cpu_ci(est_time=12)

ONE_TOKEN = {"temperature": 0, "max_new_tokens": 1}
PLAIN = {"model": "m", "temperature": 0, "chat_template_kwargs": {"thinking": False}}
CHATS = ["chat", "chat_quoting", "chat_tools"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = """--device cpu --dtype float32 --page-size 16 --context-length 512 --chunked-prefill-size 64
        --enable-cache-report --allowed-media-domains 127.0.0.1 --media-url-timeout 60 --enable-multimodal
        --max-total-tokens 4096"""
    with launch_server(write_model(tmp_path_factory.mktemp("model")), *flags.split()) as server:
        yield server
        assert not server.remarks()


@pytest.fixture(scope="module")
def host():
    with image_host() as host:
        yield host


def chat_messages(name):
    messages = copy.deepcopy(CASES[name]["messages"])
    for part in (part for message in messages if isinstance(message["content"], list) for part in message["content"]):
        if "image_url" in part:
            part["image_url"] = {"url": data_url(part["image_url"]["url"]), "detail": "low"}
    return messages


def translated(content, text_type, image):
    parts = [{"text": content}] if isinstance(content, str) else content
    return [{"type": text_type, "text": p["text"]} if "text" in p else image(p["image_url"]["url"]) for p in parts]


def as_anthropic(name, host):
    def image(file):
        by_url = {"type": "url", "url": f"{host.url}/file/{file}"}
        inline = {"type": "base64", "media_type": "image/png", "data": in_base64(file)}
        return {"type": "image", "source": by_url if file == "small.png" else inline}

    body = {"messages": [], "max_tokens": 2}
    for message in CASES[name]["messages"]:
        blocks, role = translated(message["content"], "text", image), message["role"]
        if role == "assistant":
            blocks = [{"type": "tool_use", "id": c["id"], "name": "look", "input": {}} for c in message["tool_calls"]]
        elif role == "tool":
            role, blocks = "user", [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
        if role == "system":
            body["system"] = blocks
        else:
            body["messages"].append({"role": role, "content": blocks})
    return body


def as_responses(name):
    items = []
    for message in CASES[name]["messages"]:
        parts = translated(
            message["content"], "input_text", lambda f: {"type": "input_image", "image_url": data_url(f)}
        )
        if message["role"] == "assistant":
            items += [{"type": "function_call", "call_id": c["id"], **c["function"]} for c in message["tool_calls"]]
        elif message["role"] == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": parts})
        else:
            items.append({"role": message["role"], "content": parts})
    return {"input": items, "max_output_tokens": 2}


@pytest.mark.parametrize("name", CHATS)
def test_the_three_chat_routes_give_the_golden_prompt(server, host, name):
    """The other two report no logprobs, but hit the first one's pages only if the ids and the images are the same."""
    case, asked = CASES[name], {"max_tokens": 2, "logprobs": True, "return_prompt_token_ids": True}
    reply = server.post("/v1/chat/completions", messages=chat_messages(name), **asked, **PLAIN)
    (choice,), length = reply["choices"], len(case["input_ids"])
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert choice["prompt_token_ids"] == case["input_ids"]
    assert_exact(logprobs, case["replay_sglang"]["greedy_logprobs"][:2], name)
    assert reply["usage"]["prompt_tokens"] == length
    assert reply["usage"]["prompt_tokens_details"]["image_tokens"] == sum(size for _, size in case["spans"])

    hit = (length - 16) // 16 * 16
    usage = server.post("/v1/messages", **as_anthropic(name, host), **PLAIN)["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (length - hit, hit)
    usage = server.post("/v1/responses", **as_responses(name), **PLAIN)["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (length, hit)
    assert server.post("/v1/messages/count_tokens", **as_anthropic(name, host), **PLAIN) == {"input_tokens": length}
    assert server.post("/tokenize", messages=chat_messages(name), **PLAIN)["tokens"] == case["input_ids"]


def test_a_chat_that_brings_its_ids_keeps_its_images(server):
    case, asked = CASES["chat_tools"], {"max_tokens": 1, "logprobs": True, "messages": chat_messages("chat_tools")}
    (choice,) = server.post("/v1/chat/completions", input_ids=case["prompt_ids"], **asked, **PLAIN)["choices"]
    assert_exact(choice["logprobs"]["content"][0]["logprob"], case["replay_sglang"]["greedy_logprobs"][0], "ids")


def test_a_placeholder_in_text(server):
    reply = server.generate(text="<｜deepseek_image｜>", image_data=in_base64("grey.jpg"), sampling_params=ONE_TOKEN)
    assert reply["meta_info"]["prompt_tokens"] == 20


@pytest.mark.slow
def test_a_large_file_is_served_by_a_bulk_process(server):
    padded = data_url((IMAGES / "small.png").read_bytes() + bytes(2**21))
    body = {"input_ids": CASES["one"]["prompt_ids"], "sampling_params": ONE_TOKEN, "return_logprob": True}
    reply = server.generate(image_data=padded, **body)
    assert_exact(output_logprobs(reply), CASES["one"]["replay_sglang"]["greedy_logprobs"][:1], "padded")


@pytest.mark.slow
def test_a_request_for_the_last_lane_downloads_its_image_once(server, host):
    before, params = host.num_connections, {"max_new_tokens": 1, "n": 513, "ignore_eos": True}
    body = {"input_ids": [1014], "image_data": f"{host.url}/file/grey.jpg", "sampling_params": params}
    with closing(server.stream(**body)) as events:
        next(events)
    assert host.num_connections == before + 1


def test_one_url_whose_content_changes(server, host):
    for name in ("twin_a", "twin_b"):
        host.current, body = f"{name}.png", {"image_data": f"{host.url}/changing", "mm_hashes": ["the same"]}
        reply = server.generate(
            input_ids=CASES[name]["prompt_ids"], sampling_params=ONE_TOKEN, return_logprob=True, **body
        )
        assert_exact(output_logprobs(reply), CASES[name]["replay_sglang"]["greedy_logprobs"][:1], name)


def chat_with(*urls, role="user"):
    return {"messages": [{"role": role, "content": [{"type": "image_url", "image_url": {"url": u}} for u in urls]}]}


def test_bad_images_get_400_while_a_stream_goes_on(server, host):
    good, cut = data_url("wide.png"), data_url((IMAGES / "large.jpg").read_bytes()[:9000])
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(b"text")}}
    huge = {"type": "input_image", "image_url": data_url(png_that_declares(20_000, 20_000))}
    refused = [
        ("/v1/chat/completions", chat_with(good, cut), "messages: image 2 cannot be decoded"),
        ("/v1/chat/completions", chat_with(str(IMAGES / "small.png")), "outside --allowed-local-media-paths"),
        ("/v1/chat/completions", chat_with(*[good] * 7), "maximum context length"),
        ("/v1/chat/completions", chat_with(good, role="assistant"), "an assistant's message"),
        ("/v1/messages", {"messages": [{"role": "user", "content": [block]}]}, "messages: image 1 is not a PNG"),
        ("/v1/messages", {"messages": [{"role": "assistant", "content": [block]}]}, "an assistant's message"),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": [block]}]}, "messages: image 1 is"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a"}], "system": [block]},
            "system: an image cannot",
        ),
        ("/v1/responses", {"input": [{"role": "user", "content": [huge]}]}, "input: image 1 has too many pixels"),
        ("/v1/responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "needs an image_url"),
        ("/generate", {"input_ids": [0], "image_data": good}, "one placeholder"),
        ("/generate", {"input_ids": [0], "image_data": 7}, "image_data: an image is a URL"),
    ]
    params = {"max_new_tokens": 500, "ignore_eos": True}
    with closing(server.stream(input_ids=[0], sampling_params=params)) as events:
        for path, body, problem in refused:
            reply = server.http.post(path, json=body | {"max_tokens": 1})
            assert reply.status_code == 400 and problem in reply.json()["error"]["message"], reply.text
            assert not next(events)["meta_info"]["finish_reason"]


def post_and_stay(server, body):
    data = json.dumps(body).encode()
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    connection.sendall(
        b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
    )
    return connection


def test_a_download_holds_up_nobody_and_ends_with_its_client(server, host):
    with post_and_stay(server, {"input_ids": CASES["one"]["prompt_ids"], "image_data": f"{host.url}/slow"}):
        wait_until(lambda: host.sending)
        server.generate(
            input_ids=CASES["one"]["prompt_ids"], image_data=data_url("small.png"), sampling_params=ONE_TOKEN
        )
        assert host.sending
    wait_until(lambda: not host.sending)


def test_an_abort_among_the_spans_leaves_nothing_held(server):
    body = {"input_ids": [1014] * 6, "image_data": [data_url("tall.png")] * 6, "rid": "spans"}
    wait_until(lambda: not server.state()["num_running_reqs"])
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.generate, **body, sampling_params={"max_new_tokens": 30, "ignore_eos": True})
        wait_until(lambda: server.http.post("/abort_request", json={"rid": "spans"}) and reply.done())
    assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"
    wait_until(
        lambda: all(pool["free"] + pool["evictable"] == pool["size"] for pool in server.state()["pools"].values())
    )


if __name__ == "__main__":
    run_tests(__file__)
