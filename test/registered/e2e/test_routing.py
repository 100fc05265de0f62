"""Routing as a client sees it, on two replicas of two attention groups whose workers answer with their rank."""

import pytest

from support import counter, parrot
from support.fleet import launch_router
from support.processes import assert_nothing_left, children_of
from support.register import register_cpu_ci, run_tests
from support.routes import ASK
from support.server import TINY_V41, launch, launch_server, wait_until

register_cpu_ci(est_time=10)

FEW = {"max_new_tokens": 3}


@pytest.fixture(scope="module")
def server():
    flags = "--tp", 2, "--attn-dp-size", 2, "--dp", 2, "--page-size", 16, "--device", "cpu"
    with launch_server(TINY_V41, *flags, command=counter.COMMAND, env=parrot.ENV) as server:
        yield server


def served_by(reply):
    dp_rank = reply["meta_info"]["dp_rank"]
    assert set(reply["output_ids"]) == {counter.FIRST_TOKEN + dp_rank}
    return dp_rank


def test_pins(server):
    request = {"input_ids": [5], "sampling_params": FEW}
    assert served_by(server.generate(**request, routed_dp_rank=3)) == 3
    assert served_by(server.generate(**request, data_parallel_rank=0)) == 0
    assert list(map(served_by, server.stream(**request, routed_dp_rank=2))) == [2] * 3
    replies = server.generate(input_ids=[[5]] * 4, sampling_params=FEW, routed_dp_rank=[2, 0, 3, None])
    assert list(map(served_by, replies)) == [2, 0, 3, 1]
    header = {"X-Data-Parallel-Rank": "1"}
    assert served_by(server.http.post("/generate", json={**request, "routed_dp_rank": 2}, headers=header).json()) == 1


def test_the_openai_routes_take_both_kinds_of_pin(server):
    expected = server.generate(input_ids=[5], sampling_params=FEW, routed_dp_rank=3)["text"]
    for body, headers in (({"routed_dp_rank": 3}, {}), ({}, {"x-data-parallel-rank": "3"})) * 2:
        reply = server.http.post("/v1/completions", json={"prompt": [5], "max_tokens": 3, **body}, headers=headers)
        assert reply.json()["choices"][0]["text"] == expected


@pytest.mark.parametrize(
    ("body", "header", "words"),
    [
        ({"routed_dp_rank": 4}, None, "routed_dp_rank: must be from 0 to 3"),
        ({"data_parallel_rank": -1}, None, "data_parallel_rank: must be from 0 to 3"),
        ({"routed_dp_rank": [0, 1]}, None, "2 entries for 1 prompts"),
        ({"routed_dp_rank": "first"}, None, "routed_dp_rank"),
        ({}, "one", "X-Data-Parallel-Rank"),
        ({}, "9", "must be from 0 to 3"),
    ],
)
def test_a_bad_pin_is_refused(server, body, header, words):
    headers = {"X-Data-Parallel-Rank": header} if header else {}
    reply = server.http.post("/generate", json={"input_ids": [5], **body}, headers=headers)
    assert reply.status_code == 400 and words in reply.text


def test_later_turns_find_their_cache_and_every_group_gets_work(server):
    assert server.http.post("/flush_cache").status_code == 200
    histories = [list(range(300, 400))] * 7
    for turn in range(4):
        prompts = [ids + [500 + 7 * turn + index] * 30 for index, ids in enumerate(histories)]
        replies = server.generate(input_ids=prompts, sampling_params=FEW)
        assert set(map(served_by, replies)) == {0, 1, 2, 3}
        assert turn == 0 or all(reply["meta_info"]["cached_tokens"] >= len(histories[0]) - 16 for reply in replies)
        histories = [ids + reply["output_ids"] for ids, reply in zip(prompts, replies, strict=True)]

    def cached_pages():
        states = server.http.get("/server_info").json()["internal_states"]
        return [state["pools"]["main"]["evictable"] for state in states]

    assert all(cached_pages())
    assert server.http.post("/flush_cache").status_code == 200 and cached_pages() == [0] * 4


def test_server_info(server):
    info = server.http.get("/server_info").json()
    assert [info[name] for name in ("tp_size", "attn_dp_size", "dp_size", "enable_dp_attention")] == [2, 2, 2, True]
    assert (info["max_running_requests"], info["chunked_prefill_size"]) == (32, 1024)
    entries = [(state["dp_rank"], state["effective_max_running_requests_per_dp"]) for state in info["internal_states"]]
    assert entries == [(dp_rank, 16) for dp_rank in range(4)]


@pytest.fixture(scope="module")
def older_spelling():
    flags = "--tp", 2, "--dp", 2, "--enable-dp-attention", "--device", "cpu"
    with launch_server(TINY_V41, *flags, command=counter.COMMAND, env=parrot.ENV) as server:
        yield server


def test_old_and_new_routers_count_the_groups_of_the_older_spelling(older_spelling):
    info = older_spelling.http.get("/server_info").json()
    for sizes in (info, *info["internal_states"]):
        assert sizes["dp_size"] == sizes["dp_size"] * sizes["attn_dp_size"] == len(info["internal_states"]) == 2


def test_sglang_router_reaches_every_group(older_spelling):
    pytest.importorskip("sglang_router")
    seen = set()

    def output_counts():
        states = older_spelling.http.get("/server_info").json()["internal_states"]
        return [state["num_tokens"]["decode"] for state in states]

    def has_seen_both():
        seen.add(served_by(router.generate(input_ids=[5], sampling_params=FEW)))
        return seen == {0, 1}

    flags = "--worker-urls", older_spelling.url, "--dp-aware", "--policy", "round_robin"
    with launch_router(*flags, num_workers=2) as router:
        wait_until(has_seen_both, 60)
        for path in ("/v1/chat/completions", "/v1/completions"):
            before = output_counts()
            prompt = {"messages": ASK} if "chat" in path else {"prompt": "Hi"}
            for stream in (False, False, True, True):
                reply = router.http.post(path, json={"model": TINY_V41, "max_tokens": 1, "stream": stream, **prompt})
                assert reply.status_code == 200, reply.text
            assert output_counts() == [count + 2 for count in before]


def test_a_rank_that_freezes_while_loading_ends_the_launch():
    with launch(TINY_V41, "--dp", 2, "--watchdog-timeout", 0.5) as server:
        server.await_log("Loading")
        children, folder = children_of(server.process)
        children["finback.worker 1"].suspend()
        assert server.process.wait(60) == 1 and "rank 1 was frozen" in server.log().splitlines()[-1]
        assert_nothing_left(children, folder)


if __name__ == "__main__":
    run_tests(__file__)
