"""The tiny V4.1 model with images through `Engine`, against its goldens."""

import json
from contextlib import closing
from itertools import pairwise

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from finback import Engine
from support import oracle
from support.drafted import DSPARK, GREEDY, num_leading
from support.oracle import assert_clean, assert_exact, cached_tokens, generate, output_logprobs, scheduler_state
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.vision import CASES, IMAGES, assert_rule_a, assert_rule_b, run_cases, write_model

register_cpu_ci(est_time=20)
register_cuda_ci(est_time=30)

RECORDED = {"cuda_graph_bs_decode": [4], "cuda_graph_bs_prefill": [64], "cuda_graph_bs_tail": [32]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def start(model, replay, **flags):
    flags = {"device": "cpu", "dtype": "float32", "page_size": 16, "max_total_tokens": 2048, **flags}
    return Engine(model_path=model, enable_decoder_swa_bounded_replay=replay, **flags)


@pytest.fixture(scope="module")
def running(model):
    with start(model, True, chunked_prefill_size=64, max_total_tokens=14 * 16, **RECORDED) as engine:
        yield engine


@pytest.fixture
def engine(running):
    assert running.flush_cache()
    yield running
    assert_clean(running)


def num_encoded(engine):
    return scheduler_state(engine)["num_images_encoded"]


def test_the_goldens_among_graphs_under_replay(engine):
    assert_rule_a(engine, ["one", "last", "several", "strips", "no_image", "across"], True, scored={0, 2, 4})
    counts = scheduler_state(engine)["step_counts"]
    assert counts["prefill_graph"] and counts["decode_graph"] and not counts["prefill_eager"] + counts["decode_eager"]


def test_text_keeps_its_goldens_and_its_graphs(engine):
    before = scheduler_state(engine)["step_counts"]
    oracle.assert_rule_a(engine, ["len46"], True, max_new_tokens=2)
    after = scheduler_state(engine)["step_counts"]
    assert {kind for kind in after if after[kind] > before[kind]} == {"prefill_graph", "tail_graph", "decode_graph"}


def test_two_images_never_share_a_cache_entry(engine):
    names = ["twin_a", "twin_b", "twin_a", "pair_aa", "pair_ab"]
    replies = [assert_rule_a(engine, [name], True, max_new_tokens=1)[0] for name in names]
    assert list(map(cached_tokens, replies)) == [0, 64, 128, 0, 16]
    (blind,) = generate(engine, [CASES["twin_a"]["input_ids"]], 1)
    assert cached_tokens(blind) == 64 and abs(output_logprobs(blind)[0] - output_logprobs(replies[0])[0]) > 1e-3


def test_a_hit_inside_a_span_and_a_repeated_image(engine):
    assert_rule_a(engine, ["across"], True, max_new_tokens=1)
    before = num_encoded(engine)
    assert cached_tokens(assert_rule_a(engine, ["across"], True)[0]) == 96
    assert engine.flush_cache()
    assert_rule_a(engine, ["across"], True, max_new_tokens=1)
    assert num_encoded(engine) == before > 0


def test_a_retracted_request_sees_its_image_again(engine):
    # The prompts leave two pages of the pool, and each needs another to finish.
    replies = assert_rule_a(engine, ["one", "last", "across"], True, max_new_tokens=16)
    assert replies[2]["meta_info"]["num_retractions"]


def test_the_forms_of_image_data(engine):
    prompt, path = CASES["one"]["prompt_ids"], IMAGES / "small.png"
    expected = CASES["one"]["replay_sglang"]["greedy_logprobs"][:1]
    for image_data in (path.read_bytes(), [Image.open(path), [{"url": str(path)}]]):
        for reply in generate(engine, [prompt, prompt], 1, image_data=image_data):
            assert_exact(output_logprobs(reply), expected, repr(image_data)[:40])
    with pytest.raises(ValueError, match=r"image_data: image 1 is not a PNG.*index 1 of the batch"):
        generate(engine, [prompt, prompt], 1, image_data=[path, b"text"])
    with pytest.raises(ValueError, match="image_data: has 1 entries for 2 prompts"):
        generate(engine, [prompt, prompt], 1, image_data=[path])


def test_a_chat(engine):
    messages = json.loads(
        json.dumps(CASES["chat_quoting"]["messages"]).replace("twin_b.png", str(IMAGES / "twin_b.png"))
    )
    reply = engine.chat(messages, max_tokens=1, temperature=0, logprobs=True, chat_template_kwargs={"thinking": False})
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    assert_exact(entry["logprob"], CASES["chat_quoting"]["replay_sglang"]["greedy_logprobs"][0], "chat")


def test_new_weights_encode_an_image_again(engine, model, tmp_path):
    (before,) = run_cases(engine, ["last"], 1)
    tensors = load_file(tower := f"{write_model(tmp_path)}/tower.safetensors")
    save_file(tensors | {"image_end": -tensors["image_end"]}, tower)
    engine.update_weights_from_disk(str(tmp_path))
    assert abs(output_logprobs(run_cases(engine, ["last"], 1)[0])[0] - output_logprobs(before)[0]) > 1e-3
    engine.update_weights_from_disk(model)
    assert_rule_a(engine, ["last"], True, max_new_tokens=1)


def assert_golden_drafts(engine, name):
    """A drafter that sees the wrong context gives the right tokens too."""
    case, params = CASES[name], GREEDY | {"max_new_tokens": 12}
    images, ids = [IMAGES / file for file in case["images"]], case["exact"]["greedy_ids"][:12]
    events = list(engine.generate(None, params, case["prompt_ids"], image_data=images, stream=True))
    assert events[-1]["output_ids"] == ids
    for before, after in pairwise(len(event["output_ids"]) for event in events):
        assert after == min(before + num_leading(case["dspark"][before - 1]["draft_ids"], ids[before:]) + 1, 12), name


def test_an_image_beside_a_stream_goes_through_the_tower_ahead_of_its_chunks(model):
    with start(model, True, step_time_budget=1, chunked_prefill_size=512) as engine:
        with closing(engine.generate(None, GREEDY | {"max_new_tokens": 900}, [5, 6], stream=True)) as stream:
            next(stream)
            assert_rule_a(engine, ["several", "across"], True, max_new_tokens=2)
        assert num_encoded(engine) == len({*CASES["several"]["images"], *CASES["across"]["images"]})


def test_the_drafter_with_small_chunks(model):
    with start(model, False, chunked_prefill_size=16, speculative_full_verify_rows=0, **DSPARK) as engine:
        assert_golden_drafts(engine, "last")
        assert_rule_a(engine, ["last", "across"], False, scored={1}, max_new_tokens=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replay", "flags"),
    [
        (True, {"tp_size": 2, "attn_dp_size": 2, "chunked_prefill_size": 128, **RECORDED}),
        (False, {"tp_size": 2, "moe_a2a_backend": "megamoe", "chunked_prefill_size": 151}),
        (True, {"chunked_prefill_size": 64, "speculative_full_verify_rows": 1, **DSPARK}),
    ],
    ids=["dp2", "tp2-megamoe", "cut-drafts"],
)
def test_all_cases_at_once(model, replay, flags):
    with start(model, replay, **flags) as engine:
        assert_rule_a(engine, CASES, replay, scored={0, 6}, max_new_tokens=6)
        if "attn_dp_size" in flags:
            assert engine.flush_cache()
            assert_rule_a(engine, ["no_image", "across"], replay, routed_dp_rank=[0, 1])


@pytest.mark.slow
def test_chunks_of_one_token(model):
    with start(model, True, chunked_prefill_size=1) as engine:
        assert_rule_a(engine, ["across"], True)
        assert num_encoded(engine) == 1


@pytest.mark.slow
def test_encoder_replay_rebuilds_a_window_from_the_image(model):
    """A hit of one window is rebuilt from position 0, so it is exact."""
    with start(model, False, enable_encoder_swa_bounded_replay=True) as engine:
        assert [cached_tokens(assert_rule_a(engine, ["last"], False)[0]) for _ in range(2)] == [0, 16]


@pytest.mark.slow
def test_rule_b_on_the_cpu(model):
    with Engine(model_path=model, device="cpu") as engine:
        assert_rule_b(engine)


@pytest.mark.gpu
def test_rule_b_on_the_gpu(model):
    flags = {
        "cuda_graph_bs_decode": [16],
        "cuda_graph_bs_prefill": [256],
        "disable_self_test": True,
        "max_running_requests": 16,
    }
    with Engine(model_path=model, device="cuda", max_total_tokens=16_384, chunked_prefill_size=256, **flags) as engine:
        assert_rule_b(engine)
        assert engine.flush_cache()
        for name, reply in zip(CASES, run_cases(engine, CASES, 1), strict=True):
            expected = CASES[name]["replay_sglang"]
            assert reply["output_ids"] == expected["greedy_ids"][:1] or expected["greedy_margins"][0] < 0.5, name
        assert scheduler_state(engine)["compilations_since_ready"] == 0


if __name__ == "__main__":
    run_tests(__file__)
