"""Servers that share a store: a folder, or a real `mooncake_master`."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from finback import Engine
from support.families import family_flags
from support.fleet import engine_pair
from support.oracle import cached_tokens, generate, rank_states
from support.register import register_cpu_ci, register_cuda_ci, run_tests
from support.server import TINY_V41, wait_until
from support.stores import MASTER, is_isolated, mooncake_master, mooncake_memory

register_cpu_ci(est_time=15)
register_cuda_ci(est_time=120)

SLOW = pytest.mark.slow
TINY = {"model_path": TINY_V41, "page_size": 16, "skip_tokenizer_init": True, "device": "cpu", "dtype": "float32"}
PATIENT = {"prefetch_threshold": 1, "prefetch_timeout_base": 30, "min_free_space": 0}
GRAPHS = {"cuda_graph_bs_prefill": [128], "cuda_graph_bs_tail": [32], "cuda_graph_bs_decode": [2]}


def with_store(backend="file", **settings):
    return {
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": backend,
        "hicache_storage_backend_extra_config": PATIENT | settings,
        "max_total_tokens": 1024,
        "max_running_requests": 2,
    }


def ask(engine, seed=0, length=82, **fields):
    """The hit, and the reply."""
    ids = np.random.default_rng(seed).integers(3, 200, length).tolist()
    (reply,) = generate(engine, [ids], 3, top_logprobs_num=5, **fields)
    return cached_tokens(reply), reply["meta_info"]["output_top_logprobs"]


def settle(engine):
    """Waits until its pages are in the store, and has it forget them."""

    def is_written():
        return not any(rank["storage_writes"]["backlog_bytes"] for rank in rank_states(engine))

    assert engine.flush_cache()
    wait_until(is_written)


def storage_state(engine):
    return engine.get_server_info()["internal_states"][0]["storage"]


def test_a_restarted_server_hits_and_damage_or_new_weights_are_a_miss(tmp_path):
    flags = TINY | with_store() | {"file_storage_path": tmp_path}
    with Engine(**flags) as first:
        computed, from_device = ask(first), ask(first)
        assert computed[0] == 0 < from_device[0]
        settle(first)
    with Engine(**flags) as second:
        assert ask(second) == from_device
        assert storage_state(second)["num_read_tokens"] == from_device[0]
        files = list(tmp_path.glob("pages-v1/*/*"))
        neighbours = dict(zip(files, [file.read_bytes() for file in files[1:] + files[:1]], strict=True))
        for damage in (
            lambda file: file.write_bytes(file.read_bytes()[:100]),
            lambda file: file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:]),
            lambda file: file.write_bytes(neighbours[file]),
            lambda file: file.unlink(),
        ):
            settle(second)
            for file in files:
                damage(file)
            assert ask(second) == computed
            settle(second)
            assert ask(second) == from_device  # what was damaged has been written again
        assert ask(second, cache_salt="other")[0] == 0

        name = "layers.0.attn_norm.weight"
        shards = map(load_file, sorted(Path(TINY_V41).glob("*.safetensors")))
        weight = next(shard[name] for shard in shards if name in shard)
        settle(second)
        assert second.update_weights_from_tensor([(name, torch.flip(weight, [0]) * 2)])[0]
        updated = ask(second)
        assert updated[0] == 0 and updated != computed
        settle(second)
        assert ask(second)[0] == from_device[0]
        assert second.update_weights_from_disk(TINY_V41)[0]
        assert ask(second) == from_device


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        pytest.param("v41-dspark-exact", {"pp_size": 2}, id="v41-dspark-pp", marks=SLOW),
        pytest.param("v41", {"enable_encoder_swa_bounded_replay": True}, id="v41-encoder-replay", marks=SLOW),
        pytest.param("v4-mtp", {"tp_size": 2}, id="v4-mtp-tp", marks=SLOW),
        pytest.param("v32-mtp", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2}, id="v32-mtp-dp", marks=SLOW),
        pytest.param("gqa", {"tp_size": 2}, id="gqa-tp", marks=SLOW),  # each rank has other heads
        pytest.param("v41-dspark", {"device": "cuda"} | GRAPHS, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_a_hit_from_the_store_gives_the_reply_of_a_device_hit(name, flags, tmp_path):
    flags = {"device": "cpu", "file_storage_path": tmp_path} | with_store() | family_flags(name, tmp_path) | flags
    length = 130 if flags["page_size"] == 128 else 82
    with Engine(**flags) as engine:
        last_group = len(engine.get_server_info()["internal_states"]) - 1
        ask(engine, 0, length, routed_dp_rank=last_group)
        from_device = ask(engine, 0, length, routed_dp_rank=last_group)
        settle(engine)
        ask(engine, 1, length, routed_dp_rank=0)  # which overwrites the pages
        assert ask(engine, 0, length, routed_dp_rank=0) == from_device
        assert storage_state(engine)["num_read_tokens"] == from_device[0] > 0
        if flags["device"] == "cuda":
            assert all(rank_states(engine)[0]["step_counts"][kind] for kind in ("prefill_graph", "decode_graph"))


@SLOW
def test_a_prefill_server_hands_over_what_it_read(tmp_path):
    with engine_pair(with_store() | {"file_storage_path": tmp_path}, {}, **TINY) as pair:
        ask(pair)
        pair.assert_at_rest()
        assert pair.decode.flush_cache()  # so that every page is handed over each time
        from_device = ask(pair)
        pair.assert_at_rest()
        settle(pair.prefill)
        assert pair.decode.flush_cache()
        assert ask(pair) == from_device
        assert storage_state(pair.prefill)["num_read_tokens"] == from_device[0] > 0


@SLOW
def test_servers_share_through_mooncake_and_outlive_it(request):
    if not is_isolated(request):
        return
    settings = {"master_server_address": MASTER, "global_segment_size": 0, "prefetch_timeout_base": 2}
    flags = TINY | with_store("mooncake", **settings)

    def hits_again(engine, seed):
        """Whether what it computes now comes back from the store."""
        ask(engine, seed)
        settle(engine)
        return ask(engine, seed)[0] > 0 or time.sleep(1)

    with Engine(**flags) as early:  # before there is a master
        computed, from_device = ask(early), ask(early)
        with mooncake_master() as master, mooncake_memory():
            wait_until(lambda: early.flush_cache() and hits_again(early, 0), 60)
            with Engine(**flags | {"tp_size": 2}) as late:
                assert ask(late)[0] == from_device[0] == storage_state(late)["num_read_tokens"]

            settle(early)
            master.send_signal(signal.SIGSTOP)
            time.sleep(0.1)
            before = storage_state(early)["num_timeouts"]
            for _ in range(3):
                assert ask(early) == computed and early.flush_cache()
            assert storage_state(early)["num_timeouts"] == before + 1  # only the first has waited
            master.send_signal(signal.SIGCONT)
            wait_until(lambda: (early.flush_cache() and ask(early) == from_device) or time.sleep(1), 60)
        assert early.flush_cache() and ask(early) == computed
        with mooncake_master(), mooncake_memory():
            wait_until(lambda: early.flush_cache() and hits_again(early, 1), 90)


if __name__ == "__main__":
    run_tests(__file__)
