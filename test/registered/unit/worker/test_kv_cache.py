"""What families declare of their KV caches, and the page copies that rest on it."""

import pytest
import torch

from finback.config.window import Pool
from finback.models.family import allocate
from finback.models.kv_cache import META, KVCache
from finback.models.weights import Catalog
from finback_kernels.op import tensors_in
from support.families import FAMILIES, family_flags
from support.register import register_cpu_ci, run_tests
from support.runner import tiny_config

register_cpu_ci(est_time=3)

CPU = torch.device("cpu")
NUM_PAGES = {Pool.MAIN: 7, Pool.WINDOW: 5}


def declared(name, dtype, folder):
    config = tiny_config(**family_flags(name, folder) | {"dtype": dtype, "load_format": "dummy"})
    model, _ = allocate(config, Catalog(), META)
    return config, model, KVCache.allocate(model.declare_cache, config.page_size, *NUM_PAGES.values(), CPU)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_copy_moves_all_of_a_page_and_nothing_else(name, dtype, tmp_path):
    config, model, cache = declared(name, dtype, tmp_path)
    tensors = [tensor for tensor in tensors_in(cache.tensors) if tensor.numel()]
    sizes = KVCache.describe(model.declare_cache, config.page_size)
    assert sum(tensor.nbytes for tensor in tensors) == sum(sizes.page_bytes(p) * n for p, n in NUM_PAGES.items())
    assert bool(sizes.page_bytes(Pool.WINDOW)) == bool(config.model.window)

    # Only the pool of 7 pages has a multiple of 7 rows.
    pages = [tensor.view(7 if len(tensor) % 7 == 0 else 5, -1).view(torch.uint8).random_() for tensor in tensors]
    expected = [each.clone() for each in pages]
    for pool in list(Pool)[: 2 if config.model.window else 1]:
        packed = torch.empty(2, cache.page_bytes(pool), dtype=torch.uint8)
        cache.read_pages(pool, torch.tensor([4, 1]), packed)
        cache.write_pages(pool, torch.tensor([2, 3]), packed)
        for each in expected:
            if len(each) == NUM_PAGES[pool]:
                each[[2, 3]] = each[[4, 1]]
        assert all(map(torch.equal, pages, expected))
    cache.zero()
    assert not any(each.any() for each in pages)


@pytest.mark.parametrize("name", ["v41-dspark", "v4-mtp", "v32-mtp"])
def test_a_drafters_layers_follow_the_targets(name, tmp_path):
    _, model, cache = declared(name, "bfloat16", tmp_path)
    layers = {paged.layer for paged in cache.declared}
    assert layers == set(range(len(layers))) and len(layers) > len(model.layers)


def test_a_tensor_in_no_pool_is_refused():
    def declare(pools):
        return pools.main(0).tensor(16, 4, dtype=torch.float32), torch.zeros(3, 2)

    with pytest.raises(TypeError, match=r"\(3, 2\) that is in no pool"):
        KVCache.describe(declare, 16)


if __name__ == "__main__":
    run_tests(__file__)
