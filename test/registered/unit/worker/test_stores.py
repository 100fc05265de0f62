"""The stores' settings, keys and size cap, and a rank's threads in front of a store that hangs."""

import os
import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from finback.config.resolution import resolve_config
from finback.config.storage import StorageConfig
from finback.config.window import Pool
from finback.errors import StartupError
from finback.messages.identity import CacheIdentity, Column
from finback.messages.plans import Capacity
from finback.messages.storage import CancelRead, Find, Found, Read, Save
from finback.models.kv_cache import KVCache
from finback.worker.host_cache import HostCache
from finback.worker.storage import tier
from finback.worker.storage.entries import Entries
from finback.worker.storage.files import FileStore
from support.register import register_cpu_ci, run_tests
from support.server import TINY_V41, wait_until
from support.stores import MASTER, is_isolated, mooncake_master

register_cpu_ci(est_time=6)

BLOCK = bytes(4096)
COLUMN = Column(Pool.MAIN, 0, 0, 1, 64, 0, 1)
CPU = torch.device("cpu")


def resolve(backend="file", settings=None, **flags):
    flags = {"enable_hierarchical_cache": True, "hicache_storage_backend_extra_config": settings} | flags
    return resolve_config(model_path=TINY_V41, device="cpu", hicache_storage_backend=backend, **flags)


def file_store(folder, num_blocks=100):
    return FileStore(StorageConfig(file_storage_path=str(folder), max_size=num_blocks * 4096, min_free_space=0))


def key(number):
    return f"{number:064x}"[::-1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", b'\xef\xbb\xbf{"max_size": "2G",\r\n"prefetch_threshold": 7}'),
        ("a.TOML", 'max_size = "2 g"\nprefetch_threshold = 7'.encode("utf-16")),
        ("a.yaml", b"max_size: 2000000000\r\nprefetch_threshold: '7'\r\nmin_free_space:\r\n"),
    ],
)
def test_settings_are_read_as_editors_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    expected = StorageConfig(max_size=2 * 10**9, prefetch_threshold=7, file_storage_path=str(tmp_path))
    assert resolve(settings=f"@{tmp_path / name}", file_storage_path=tmp_path).storage == expected


def test_mooncakes_variables_yield_to_the_settings_but_for_the_nodes_name(monkeypatch):
    for name, value in {
        "MASTER": "a:1",
        "GLOBAL_SEGMENT_SIZE": "1gb",
        "PROTOCOL": "rdma",
        "LOCAL_HOSTNAME": "b",
    }.items():
        monkeypatch.setenv(f"MOONCAKE_{name}", value)
    assert resolve("mooncake", '{"protocol": "tcp", "local_hostname": "c"}').storage == StorageConfig(
        master_server_address="a:1", global_segment_size=2**30, local_hostname="b"
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"enable_hierarchical_cache": False}, "add --enable-hierarchical-cache"),
        ({"backend": "hf3fs"}, "hf3fs; use file, mooncake"),
        ({"backend": "mooncake", "settings": {"master_server_address": "no-port"}}, "address of a mooncake_master"),
        ({"backend": "mooncake", "settings": {"master_server_address": "a..b:1"}}, "address of a mooncake_master"),
        ({"backend": "mooncake", "settings": {"master_server_address": "a:99999"}}, "address of a mooncake_master"),
        ({"settings": "{"}, "cannot parse"),
        ({"settings": "[]"}, "one mapping"),
        ({"settings": "@absent.json"}, "cannot read"),
        ({"settings": {"max_size": "much"}}, "max_size .* cannot be 'much'"),
        ({"settings": {"max_size": 0}}, "max_size .* is wrong"),
        ({"disaggregation_mode": "decode"}, "prefill servers alone"),
        ({"kv_events_config": {"publisher": "kafka"}}, "--kv-events-config cannot be"),
        ({"kv_events_config": {"publisher": "zmq", "endpoint": "tcp://host"}}, "give tcp://HOST:PORT"),
    ],
)
def test_bad_settings_are_refused(flags, words):
    with pytest.raises(StartupError, match=words):
        resolve(**flags)


def test_a_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"cannot keep pages in .*file"):
        tier.open_store(resolve(file_storage_path=tmp_path / "file"))


def test_keys_cover_all_that_a_page_depends_on_and_not_the_layout():
    def key_of(weights="a", column=COLUMN, page_hash=bytes(32), **flags):
        identity = CacheIdentity.of(resolve(**flags), weights, [COLUMN]).digest()
        return Entries(None, [column], Pool.MAIN).keys(identity, page_hash)[0]

    changes = [
        {},
        {"weights": "b"},
        {"page_hash": bytes([1] * 32)},
        {"dtype": "float32"},
        {"page_size": 32},
        {"speculative_algorithm": "DSPARK"},
        {"enable_decoder_swa_bounded_replay": False},
        {"enable_encoder_swa_bounded_replay": True},
        {"json_model_override_args": {"rms_norm_eps": 1e-3}},
        *({"column": replace(COLUMN, **{field: 2})} for field in ("head_bytes", "layer", "first_head", "num_heads")),
    ]
    assert len({key_of(**change) for change in changes}) == len(changes)
    assert key_of(tp_size=2, attn_dp_size=2) == key_of()


def test_servers_that_share_a_folder_keep_it_under_the_cap(tmp_path):
    def write(first):
        store, most = file_store(tmp_path, 20), 0
        for number in range(first, first + 90, 3):
            store.put([key(number + offset) for offset in range(3)], [BLOCK] * 3)
            with store._turn():
                most = max(most, len(list(store.folder.glob("*/*"))))
        return most

    with ThreadPoolExecutor(4) as servers:
        assert 18 <= max(servers.map(write, range(0, 400, 100))) <= 20


def test_the_least_recently_used_go_first_even_if_the_sum_is_lost(tmp_path):
    store, keys = file_store(tmp_path, 10), list(map(key, range(11)))
    store.put(keys[:10], [BLOCK] * 10)
    for age, name in enumerate(keys[:10]):
        os.utime(store.folder / name[:2] / name, (age, age))
    assert store.has(keys[:1]) == [True]
    (store.folder / "size").write_text("0")
    store.put(keys[10:], [BLOCK])
    assert store.has(keys) == [True, False, False] + [True] * 8
    shutil.rmtree(store.folder)
    store.put(keys, [BLOCK] * 11)
    assert store.get(keys) == [BLOCK] * 10 + [b""]
    with pytest.raises(OSError, match="no room"):
        FileStore(StorageConfig(file_storage_path=str(tmp_path), min_free_space=2**61)).put(keys[:1], [BLOCK])


def test_a_hanging_store_holds_up_no_step_and_a_cancelled_read_writes_nothing(tmp_path, monkeypatch):
    class Hanging(FileStore):
        def get(self, keys):
            is_reading.set()
            may_answer.wait()
            return super().get(keys)

        def put(self, keys, entries):
            may_answer.wait()
            super().put(keys, entries)

    may_answer, is_reading, answers = threading.Event(), threading.Event(), queue.SimpleQueue()
    kv_cache = KVCache.allocate(lambda pools: pools.main(0).tensor(64, dtype=torch.uint8), 16, 3, 1, CPU)
    host = HostCache(kv_cache, Capacity(1, 2, 0, 2, 0), CPU)
    store = Hanging(StorageConfig(file_storage_path=str(tmp_path), min_free_space=0))
    rank = tier.StorageTier(
        store,
        kv_cache,
        host,
        CPU,
        answers.put,
        lambda task: threading.Thread(target=task, daemon=True).start(),
        is_lead=True,
    )
    monkeypatch.setattr(tier, "BACKLOG_BYTES", 64)
    hashes, page = [bytes([number] * 32) for number in range(2)], np.int32(1).tobytes()
    for value, page_hash in enumerate(hashes, 7):
        kv_cache.tensors.fill_(value)
        rank.take(Save(b"", Pool.MAIN, page_hash, page))
    assert rank.state() == {"backlog_bytes": 64, "num_saved": 0, "num_dropped": 1, "num_errors": 0}
    rank.take(Find(0, b"", hashes[0], b""))
    assert answers.get(timeout=20) == Found(0, 0)
    may_answer.set()
    wait_until(lambda: rank.state()["num_saved"])

    may_answer.clear()
    rank.take(Read(1, b"", hashes[0], b"", page, b""))
    assert is_reading.wait(20)
    rank.take(CancelRead(1))
    may_answer.set()
    assert answers.get(timeout=20).number == 1 and not host.host_page(Pool.MAIN, 1).any()
    rank.take(Read(2, b"", hashes[0], b"", page, b""))
    assert answers.get(timeout=20) == Found(2, 1) and set(host.host_page(Pool.MAIN, 1)) == {7}


def test_mooncakes_clients_share_entries_and_replace_a_damaged_one(request):
    if not is_isolated(request):
        return
    config = resolve("mooncake", {"master_server_address": MASTER, "global_segment_size": "32mb"})
    pages = np.arange(128, dtype=np.uint8).reshape(2, 64)
    with mooncake_master():
        stores = [tier.open_store(config) for _ in range(2)]
        first, second = (Entries(store, [COLUMN], Pool.MAIN) for store in stores)
        keys = first.keys(b"", bytes(range(64)))
        stores[0].put(keys[1:], [bytes(96)])
        first.write(keys, pages)
        assert [page is not None for page in second.read(keys)] == second.find(keys) == [True, False]
        first.write(keys, pages)
        np.testing.assert_array_equal(second.read(keys), pages)
        for store in stores:  # which takes long once the master has gone
            store._client.close()


if __name__ == "__main__":
    run_tests(__file__)
