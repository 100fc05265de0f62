"""Every family against its goldens, cut between every two layers. The stages run in this process."""

import json

import pytest

from finback.config import resolve_config
from finback.config.layout import RankInfo, group_ranks
from finback.config.window import Pool
from finback.errors import StartupError
from support.checkpoints import write_changed
from support.drafted import NUM_TOKENS, V4, V4_DSPARK, V32, V41, num_leading, random_ids
from support.families import GQA
from support.oracle import CASES, assert_exact
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config
from support.stages import Pipeline
from support.v4 import DATA

register_cpu_ci(est_time=12)

SLOW = pytest.mark.slow
GRAPHS = {"cuda_graph_bs_prefill": [32], "cuda_graph_bs_decode": [2]}
EXACT = {"enable_decoder_swa_bounded_replay": False}


@pytest.fixture
def start(monkeypatch):
    def start(model=V41, drafting=False, **flags):
        own = {"model_path": str(DATA / model.name / "model"), "page_size": model.page_size, "chunked_prefill_size": 32}
        return Pipeline(tiny_config(**own | (model.drafter if drafting else {}) | flags), monkeypatch)

    return start


def assert_golden(pipeline, model, lengths, replay=False, num_tokens=NUM_TOKENS):
    replies = pipeline.generate([model.cases[length]["input_ids"] for length in lengths], num_tokens)
    for length, reply in zip(lengths, replies, strict=True):
        ids, logprobs = model.greedy(length, replay)
        assert reply.ids == ids[:num_tokens], length
        assert_exact(reply.logprobs, logprobs[:num_tokens], f"a prompt of {length}")
    return replies


def assert_golden_drafts(pipeline, model, lengths):
    """A broken drafter gives the right tokens too."""
    replies = assert_golden(pipeline, model, lengths)
    for length, reply in zip(lengths, replies, strict=True):
        anchor = 0
        for accepted in reply.accepted:
            drafts = model.drafts(length, anchor)
            assert min(accepted, len(drafts)) == num_leading(drafts, reply.ids[anchor + 1 :]), (length, anchor)
            anchor += accepted + 1
    assert any(any(reply.accepted) for reply in replies)
    return replies


def test_v41_with_a_stage_for_each_layer(start):
    """So every cut is crossed: inside each span of layers that share a cache, before the tail and inside it."""
    pipeline = start(pp_size=9, drafting=True)
    assert_golden(pipeline, V41, [97, 17, 1], replay=True, num_tokens=4)
    assert pipeline.most_in_flight > 3
    (scored,) = pipeline.generate([CASES["len46"]["input_ids"]], 1, scored={0})
    assert_exact(scored.prompt_logprobs, CASES["len46"]["exact"]["prompt_logprobs"], "the prompt")

    def layers_in(pool):
        caches = (worker.runner.kv_cache for worker in pipeline.workers)
        return [sorted({paged.layer for paged in cache.declared if paged.pool == pool}) for cache in caches]

    assert layers_in(Pool.MAIN) == [[], [], [2], [2], [4], [5], [5], [5], [5]]
    assert layers_in(Pool.WINDOW) == [[0], [1], [2], [2, 3], [4], [5], [6], [7], [8, 9, 10, 11]]
    by_form = {}  # which names a tensor to other servers, so a copy must have its source's
    for cache in (worker.runner.kv_cache for worker in pipeline.workers):
        for column, paged in zip(cache.columns(), cache.declared, strict=True):
            assert by_form.setdefault(column.form, paged.pages)[1:].equal(paged.pages[1:]), column
    for layer, worker in enumerate(pipeline.workers[1:-1], 1):
        others = {part.name for part in worker.slots.parts() if not part.name.startswith(f"layers.{layer}.")}
        assert len(others) == (3 if layer in (3, 6, 7) else 0), others  # a borrowed cache's norms and key projection


@pytest.mark.parametrize(
    ("model", "lengths", "flags"),
    [
        pytest.param(V4_DSPARK, [33, 7], {"pp_size": 3}, id="v4-dspark"),
        pytest.param(V32, [11, 7], {"pp_size": 3}, id="v32-mtp"),
        pytest.param(V4, [129, 33, 1, 11], {"pp_size": 3} | GRAPHS, id="v4-mtp-graphs", marks=SLOW),
        pytest.param(V32, [129, 65, 1, 11], {"pp_size": 2} | GRAPHS, id="v32-mtp-graphs", marks=SLOW),
        pytest.param(V41, [97, 17, 7], {"pp_size": 4} | GRAPHS | EXACT, id="v41-dspark-graphs", marks=SLOW),
    ],
)
def test_drafts_are_the_goldens(start, model, lengths, flags):
    pipeline = start(model, drafting=True, **flags)
    assert_golden_drafts(pipeline, model, lengths)
    if lengths[0] > model.page_size:
        assert assert_golden(pipeline, model, lengths[:1])[0].cached_tokens >= model.page_size


@SLOW
def test_shortened_verification_and_encoder_replay_change_nothing(start):
    flags = {"enable_encoder_swa_bounded_replay": True, "speculative_full_verify_rows": 1}
    prompts, params = [random_ids(0, 70), random_ids(1, 9)], {"temperature": 0.8, "seed": 3}
    replies = []
    for layout in ({}, {"pp_size": 3, "drafting": True}):
        pipeline = start(**flags if layout else {"enable_encoder_swa_bounded_replay": True}, **layout)
        replies.append([reply for _ in "12" for reply in pipeline.generate(prompts, 8, **params, presence_penalty=1)])
    for whole, staged in zip(*replies, strict=True):
        assert (staged.ids, staged.cached_tokens) == (whole.ids, whole.cached_tokens)
        assert_exact(staged.logprobs, whole.logprobs, "a sampled reply")


@SLOW
@pytest.mark.parametrize("model", [V41, V32], ids=["dspark", "mtp"])
def test_drafts_run_up_to_the_context_limit_and_through_retractions(start, model):
    """Both leave a draft without pages for all its positions."""
    pipeline = start(model, drafting=True, pp_size=2, context_length=32, max_total_tokens=112, **GRAPHS)
    prompts = [random_ids(seed, 3) for seed in range(4)]
    replies, expected = pipeline.generate(prompts, 29), start(model).generate(prompts, 29)
    assert [reply.ids for reply in replies] == [reply.ids for reply in expected]
    assert_exact([reply.logprobs for reply in replies], [reply.logprobs for reply in expected], "the replies")
    assert pipeline.scheduler.groups[0].state()["num_retractions"]


@pytest.mark.parametrize("tied", [False, True])
def test_gqa_answers_as_one_stage_does(start, tmp_path, tied):
    settings = GQA | {"num_hidden_layers": 3, "tie_word_embeddings": tied}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    flags = {"model_path": str(tmp_path), "load_format": "dummy"}
    prompts = [list(range(5, 45)), [7, 8]]
    whole, staged = (start(pp_size=size, **flags).generate(prompts, 4) for size in (1, 3))
    assert [reply.ids for reply in staged] == [reply.ids for reply in whole]
    assert_exact([reply.logprobs for reply in staged], [reply.logprobs for reply in whole], "the replies")


@SLOW
def test_the_host_tier_serves_stages_with_and_without_main_pages(start):
    pipeline = start(pp_size=4, max_total_tokens=128, enable_hierarchical_cache=True, hicache_ratio=4)
    assert not pipeline.workers[0].runner.kv_cache.page_bytes(Pool.MAIN)
    assert_golden(pipeline, V41, [97], replay=True, num_tokens=2)
    pipeline.generate([random_ids(0, 120)], 1)
    (hit,) = assert_golden(pipeline, V41, [97], replay=True, num_tokens=4)
    assert hit.cached_tokens == 80 and pipeline.scheduler.groups[0].state()["host_pools"]["main"]["num_loaded"]


@pytest.mark.parametrize("name", ["layers.0.odd.weight", "layers.2.odd.weight", "layers.3.norm.weight", "embed.odd"])
def test_some_stage_refuses_a_tensor_that_none_reads(start, tmp_path, name):
    def add(tensors):
        return tensors | {name: tensors["norm.weight"].clone()}

    folder = write_changed(DATA / "v4-tiny/model", tmp_path, add)
    with pytest.raises(StartupError, match=f"does not use: {name};"):
        start(V4, model_path=folder, pp_size=3)


def launch(**flags):
    return resolve_config(model_path=str(DATA / "v41-tiny/model"), device="cpu", **flags)


def test_partitions(monkeypatch):
    assert launch().pp_layer_partition == ()
    assert launch(pp_size=2).pp_layer_partition == (5, 4)
    assert launch(pp_size=4).pp_layer_partition == (2, 2, 3, 2)
    assert launch(pp_size=3, speculative_algorithm="DSPARK").pp_layer_partition == (4, 4, 1)
    monkeypatch.setenv("SGLANG_PP_LAYER_PARTITION", "1, 8")
    assert (launch().pp_layer_partition, launch(pp=2).pp_layer_partition) == ((), (1, 8))
    assert launch(pp_size=2, pp_layer_partition="7,2").pp_layer_partition == (7, 2)
    assert launch(pp_size=2, pp_layer_partition=[6, 3]).pp_layer_partition == (6, 3)
    with pytest.raises(StartupError, match="SGLANG_PP_LAYER_PARTITION cannot be 1, 8: give each of the 3 stages"):
        launch(pp_size=3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"pp_size": 10}, "--pp-size 10 exceeds the model's 9 layers"),
        ({"pp_layer_partition": ["4,5"]}, "needs a --pp-size above 1"),
        ({"pp_size": 2, "pp_layer_partition": ["4,4"]}, "cannot be 4,4: .* 9 layers, as in 5,4"),
        ({"pp_size": 2, "pp_layer_partition": ["9,0"]}, "cannot be 9,0"),
        ({"pp_size": 2, "pp_layer_partition": ["10,-1"]}, "cannot be 10,-1"),
        ({"pp_size": 2, "pp_layer_partition": ["half"]}, "cannot be half"),
        ({"pp_size": 3, "nnodes": 2, "dist_init_addr": "127.0.0.1:1"}, "does not divide the 3 ranks"),
    ],
)
def test_refusals(flags, words):
    with pytest.raises(StartupError, match=words):
        launch(**flags)


def test_places():
    config = launch(tp_size=4, attn_dp_size=2, pp_size=3, dp_size=2, nnodes=3, dist_init_addr="127.0.0.1:1")
    place = RankInfo.of(config, 22)
    assert (place.replica, place.pp_rank, place.tp_rank, place.attn_dp_rank, place.node) == (1, 2, 2, 1, 2)
    assert group_ranks(config, 3) == [14, 15, 18, 19, 22, 23]


if __name__ == "__main__":
    run_tests(__file__)
