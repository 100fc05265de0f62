"""Loading leaves no gaps in torch's GPU allocator, which the cache could not use."""

import gc
import json

import pytest
import torch

from finback.bench.presets import PRESETS
from finback.config import resolve_config
from finback.planning.budget import LOADING_GAPS
from finback.worker.device import settled_free_bytes, storage_bytes
from finback.worker.worker import load_model
from support.register import register_cpu_ci, register_cuda_ci, run_tests

register_cpu_ci(est_time=5)
register_cuda_ci(est_time=20)

pytestmark = pytest.mark.gpu
MIB = 2**20


def reserved_bytes():
    gc.collect()
    settled_free_bytes()
    return torch.cuda.memory_reserved()


@pytest.mark.parametrize("preset", ["v41-slice", "v41-tp8-rank"])
def test_loaded_weights_reserve_what_the_plan_allows(preset, tmp_path):
    layers = {"num_hidden_layers": 3, "compress_ratios": [1] * 3, "num_nextn_predict_layers": 0, "vocab_size": 4096}
    sources = {"kv_source_layer_ids": [0], "index_source_layer_ids": [0], "candidate_source_layer_id": 0}
    settings = {key: value for key, value in PRESETS[preset].settings.items() if not key.startswith("dspark")}
    settings |= layers | sources | {"engram_layer_ids": [], "engram_num_embeddings": []}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = resolve_config(model_path=str(tmp_path), load_format="dummy", skip_tokenizer_init=True, device="cuda")
    before = reserved_bytes()
    model = load_model(config)
    assert reserved_bytes() - before < (1 + LOADING_GAPS) * storage_bytes(model, "cuda") + 40 * MIB


if __name__ == "__main__":
    run_tests(__file__)
