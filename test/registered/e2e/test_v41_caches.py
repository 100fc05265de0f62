"""Prefix hits, small pools, fairness and both replays through `Engine`, against the dense reference."""

import asyncio

import pytest

from finback import Engine
from support.oracle import assert_clean, assert_follows, cached_tokens, generate, scheduler_state
from support.random_v41 import SIZES, write_random_v41
from support.reference import Reference
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41
from support.simulation import prompt

register_cpu_ci(est_time=25)

FLOAT32 = {"device": "cpu", "dtype": "float32", "page_size": 16}
WINDOW, CHUNK = SIZES["sliding_window"], 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_random_v41(tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


def stream(engine, ids, max_new_tokens):
    """Starts a request, and returns its events once it decodes."""
    params = {"temperature": 0, "max_new_tokens": max_new_tokens, "ignore_eos": True}
    events = engine.generate(input_ids=ids, sampling_params=params, return_logprob=True, stream=True)
    next(events)
    return events


class EngineTests:
    @pytest.fixture(autouse=True)
    def clean(self, engine):
        assert engine.flush_cache()
        yield
        assert_clean(engine)


class TestSmallChunks(EngineTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(folder):
        with Engine(model_path=folder, chunked_prefill_size=CHUNK, max_total_tokens=29 * 16, **FLOAT32) as engine:
            yield engine

    def test_decoder_replay_around_the_window_beside_a_decode(self, engine, reference):
        events = stream(engine, prompt(0, 3), 16)
        prompts = [prompt(length, length) for length in (WINDOW - 1, WINDOW, WINDOW + 1, 3 * CHUNK + 1, 50)]
        for index, reply in enumerate(generate(engine, prompts, 3, scored={4})):
            assert_follows(reference, prompts[index], reply, replay=index in (2, 3))
        assert len(reply["meta_info"]["input_token_logprobs"]) == 50
        assert_follows(reference, prompt(0, 3), list(events)[-1])

    def test_a_long_prefill_holds_up_nobody(self, engine):
        async def consume(name, ids, max_new_tokens):
            params = {"max_new_tokens": max_new_tokens, "ignore_eos": True}
            async for _ in await engine.async_generate(input_ids=ids, sampling_params=params, stream=True):
                order.append(name)

        async def after_tokens(count):
            while order.count("stream") < count:
                await asyncio.sleep(0.002)

        async def main():
            decoding = asyncio.create_task(consume("stream", prompt(0, 1), 70))
            await after_tokens(1)
            long = asyncio.create_task(consume("long", prompt(1, 50 * (CHUNK - 1)), 1))
            await after_tokens(5)
            order.append("sent")
            await asyncio.gather(consume("short", prompt(2, 10), 1), long, decoding)

        order = []
        asyncio.run(main())
        assert order.index("short") - order.index("sent") <= 25  # the long one has over 40 steps to go
        assert order[: order.index("long")].count("stream") >= 50

    def test_retraction_keeps_every_stream_whole(self, engine, reference):
        prompts = [prompt(0, 48) + prompt(seed, 2) for seed in range(1, 5)] + [prompt(seed, 2) for seed in range(5, 9)]
        finals = {event["index"]: event for event in generate(engine, prompts, 60, stream=True)}
        for index, ids in enumerate(prompts):
            assert len(finals[index]["output_ids"]) == 60
            assert_follows(reference, ids, finals[index], replay=True)
        assert 1 <= sum(final["meta_info"]["num_retractions"] for final in finals.values()) <= 4


class TestSmallWindowPool(EngineTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(folder):
        flags = {"max_total_tokens": 2048, "swa_full_tokens_ratio": 0.22, "chunked_prefill_size": 256}
        with Engine(model_path=folder, **flags, **FLOAT32) as engine:
            assert scheduler_state(engine)["pools"]["window"]["size"] * 16 < 500
            yield engine

    def test_long_conversations_keep_their_hits(self, engine, reference):
        openings = [prompt(seed, 500) for seed in (0, 1)]
        histories = [ids + generate(engine, [ids], 3)[0]["output_ids"] for ids in openings]
        for ids in ([*history, *prompt(2, 30)] for history in histories):
            (reply,) = generate(engine, [ids], 2)
            assert cached_tokens(reply) == 496
        assert_follows(reference, ids, reply, replay=True)
        branch = openings[0][:350] + prompt(3, 30)
        (reply,) = generate(engine, [branch], 2)
        assert 350 - cached_tokens(reply) < scheduler_state(engine)["window_checkpoint_tokens"] < 350
        assert_follows(reference, branch, reply, replay=True)

    def test_whatever_fits_the_main_pool_is_served(self, engine):
        long = prompt(0, 5 * 256)
        with pytest.raises(ValueError, match="2049 tokens"):
            generate(engine, [prompt(1, 2049)], 1)
        replies = generate(engine, [long, long + prompt(2, 100), prompt(3, 5)], 2)
        assert [len(reply["output_ids"]) for reply in replies] == [2, 2, 2]
        assert list(map(cached_tokens, replies)) == [0, len(long), 0]
        (outgrown,) = generate(engine, [long + prompt(4, 760)], 100)
        assert outgrown["meta_info"]["finish_reason"]["type"] == "length" and len(outgrown["output_ids"]) == 8


@pytest.mark.parametrize("tiny", [True, False], ids=["tiny-exact-recorded", "odd-window-decoder-replay"])
def test_encoder_replay_rebuilds_windows_while_the_owner_decodes(tiny, folder):
    folder, replay = (TINY_V41, False) if tiny else (folder, True)
    flags = {"cuda_graph_bs_prefill": [64], "chunked_prefill_size": 64} if tiny else {"chunked_prefill_size": 29}
    flags |= {"enable_encoder_swa_bounded_replay": True, "enable_decoder_swa_bounded_replay": replay}
    reference, shared, hits = Reference(folder), prompt(0, 90), (16, 32, 48, 80)
    prompts = [shared[:hit] + prompt(hit, WINDOW + 2 if replay else 3) for hit in hits]
    with Engine(model_path=folder, max_total_tokens=2048, **flags, **FLOAT32) as engine:
        events = stream(engine, shared, 24)
        replies = generate(engine, prompts, 4)
        owner = assert_follows(reference, shared, list(events)[-1], replay)
        # Had a replay rewritten shared entries, this later hit would read them.
        replies += generate(engine, [shared[:80] + prompt(1, 25)], 4)
        prompts.append(shared[:80] + prompt(1, 25))
        assert_clean(engine)
        assert scheduler_state(engine)["pools"]["window"]["evictable"] == 0
    assert list(map(cached_tokens, replies)) == [*hits, 80]
    for ids, reply in zip(prompts, replies, strict=True):
        assert_follows(reference, ids, reply, replay, hit=cached_tokens(reply), cached=owner)
    with pytest.raises(AssertionError):
        assert_follows(reference, prompts[3], replies[3], replay)


if __name__ == "__main__":
    run_tests(__file__)
