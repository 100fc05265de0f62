import pytest
from msgspec.structs import replace

from finback.config.memory import GIB, activation_bytes
from finback.config.window import WindowShape
from finback.errors import StartupError
from finback.worker.device import available_host_bytes
from finback.worker.sizing import (
    CPU_POOL_BYTES,
    STAGING_BYTES,
    Memory,
    PageBytes,
    host_cache_bytes,
    size_pools,
)
from finback.worker.worker import Worker
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=5)

PAGE = 64
REAL_PAGES = PageBytes(main=890 * PAGE, window=(40 * 528 + 3 * 2048) * PAGE)
H100_WITH_SLICE = Memory(total_bytes=85_000_000_000, free_bytes=38_000_000_000)


def real_config(**changes):
    tiny = tiny_config()
    model = replace(tiny.model, window=128, vocab_size=129_280, settings={"hidden_size": 5120})
    sizes = {"page_size": PAGE, "context_length": 2**20, "max_running_requests": 256, "chunked_prefill_size": 8192}
    return replace(tiny, **{"model": model, "device": "cuda", "max_total_tokens": None, **sizes, **changes})


def pool_bytes(capacity):
    return (capacity.num_pages + 1) * REAL_PAGES.main + (capacity.num_window_pages + 1) * REAL_PAGES.window


def test_defaults_on_an_h100_serve_every_request_and_leave_room():
    config = real_config()
    capacity = size_pools(config, H100_WITH_SLICE, REAL_PAGES)
    assert capacity.max_num_reqs == 256
    assert capacity.num_pages * PAGE > 8 * 2**20
    assert capacity.num_window_pages > 256 * WindowShape.of(config).pages_per_request + 2 * 8192 // PAGE
    assert 7 * GIB < H100_WITH_SLICE.free_bytes - pool_bytes(capacity) < 11 * GIB


@pytest.mark.parametrize("changes", [{}, {"swa_full_tokens_ratio": 0.1}, {"swa_prefix_tails": 10}])
def test_the_fraction_covers_weights_and_pools(changes):
    capacity = size_pools(real_config(mem_fraction_static=0.8, **changes), H100_WITH_SLICE, REAL_PAGES)
    used = H100_WITH_SLICE.total_bytes - H100_WITH_SLICE.free_bytes + pool_bytes(capacity)
    assert 0.79 < used / H100_WITH_SLICE.total_bytes <= 0.8


def test_the_host_tier_is_a_multiple_of_the_pools_or_has_a_size():
    def sized(**changes):
        return size_pools(real_config(enable_hierarchical_cache=True, **changes), H100_WITH_SLICE, REAL_PAGES)

    off, on = size_pools(real_config(hicache_size=50), H100_WITH_SLICE, REAL_PAGES), sized()
    assert off.num_host_pages == off.num_host_window_pages == 0
    assert (on.num_host_pages, on.num_host_window_pages) == (2 * on.num_pages, 2 * on.num_window_pages)
    assert pool_bytes(off) - pool_bytes(on) == pytest.approx(2 * STAGING_BYTES, abs=REAL_PAGES.window)
    for replay in (False, True):
        capacity = sized(hicache_size=50, hicache_ratio=9, enable_encoder_swa_bounded_replay=replay)
        assert 99.99e9 < host_cache_bytes(real_config(tp_size=2), capacity, REAL_PAGES) <= 100e9
        assert bool(capacity.num_host_window_pages) != replay
    with pytest.raises(StartupError, match=r"--hicache-size 0\.001 leaves the host KV cache too small"):
        sized(hicache_size=0.001)


def test_a_host_tier_beyond_the_containers_memory_is_refused(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 5000\nshmem 500\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert available_host_bytes(tmp_path) > 10**8 and available_host_bytes(tmp_path / "absent") > 10**8
    (tmp_path / "memory.max").write_text("9000\n")
    assert available_host_bytes(tmp_path) == 7500
    with pytest.raises(StartupError, match=r"needs \d+\.\d GB on this node.*pass a --hicache-size below"):
        Worker(tiny_config(enable_hierarchical_cache=True, hicache_size=100_000))
    with pytest.raises(StartupError, match="which --disable-radix-cache turns off"):
        tiny_config(enable_hicache=True, disable_radix_cache=True)


def test_a_token_count_is_met_or_lowered_with_a_warning(caplog):
    assert size_pools(real_config(max_total_tokens=6400), H100_WITH_SLICE, REAL_PAGES).num_pages == 100
    assert not caplog.text
    capacity = size_pools(real_config(max_total_tokens=10**9), H100_WITH_SLICE, REAL_PAGES)
    assert pool_bytes(capacity) < H100_WITH_SLICE.free_bytes
    assert "--max-total-tokens" in caplog.text


def test_window_flags():
    def window_pages(**changes):
        return size_pools(real_config(max_total_tokens=64_000, **changes), H100_WITH_SLICE, REAL_PAGES).num_window_pages

    assert window_pages(swa_full_tokens_ratio=0.1) == 100
    assert window_pages(swa_full_tokens_ratio=1e-6) == WindowShape.of(real_config()).pages_per_request
    assert window_pages(swa_prefix_tails=10) - window_pages(swa_prefix_tails=0) == 30
    assert window_pages(disable_radix_cache=True) < window_pages()


@pytest.mark.parametrize("flag", [{"max_total_tokens": 10**9}, {"mem_fraction_static": 0.99}])
def test_cpu_pools_take_at_most_half_of_what_is_free(flag):
    capacity = size_pools(real_config(device="cpu", **flag), Memory(24 * GIB, 20 * GIB), REAL_PAGES)
    assert 9 * GIB < pool_bytes(capacity) <= 10 * GIB


def test_other_groups_rows_are_reserved_for():
    model = replace(real_config().model, settings={"hidden_size": 5120, "num_experts_per_tok": 6})
    alone, gathered = (activation_bytes(real_config(model=model, tp_size=8, attn_dp_size=size)) for size in (1, 8))
    assert gathered - alone >= 7 * 8192 * 6 * 5120 * 2


def test_the_cpu_default_is_modest():
    capacity = size_pools(real_config(device="cpu"), Memory(512 * GIB, 500 * GIB), REAL_PAGES)
    assert capacity.num_pages > 0 and pool_bytes(capacity) <= CPU_POOL_BYTES


@pytest.mark.parametrize(
    ("changes", "free_gib", "remedy"),
    [
        ({}, 4, "--chunked-prefill-size"),
        ({"mem_fraction_static": 0.3}, 35, "raise --mem-fraction-static"),
        ({"swa_prefix_tails": 10**6}, 35, "--swa-prefix-tails"),
        ({"max_total_tokens": 10}, 35, "--max-total-tokens"),
    ],
)
def test_too_little_memory_is_one_line_with_the_remedy(changes, free_gib, remedy):
    with pytest.raises(StartupError, match=remedy) as raised:
        size_pools(real_config(**changes), Memory(80 * GIB, free_gib * GIB), REAL_PAGES)
    assert "\n" not in str(raised.value)


if __name__ == "__main__":
    run_tests(__file__)
