"""Writes a random V4.1 checkpoint in the released format, with a geometry unlike the tiny model's."""

import json
import shutil
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import save_file

from support.reference import primes_from
from support.server import TINY_V41

# The window is odd and longer than a page, and the last KV source pools pairs, as the released model's does not.
SIZES = {
    "hidden_size": 96,
    "num_hidden_layers": 7,
    "num_attention_heads": 6,
    "o_groups": 2,
    "head_dim": 96,
    "qk_rope_head_dim": 32,
    "q_lora_rank": 64,
    "o_lora_rank": 32,
    "sliding_window": 21,
    "compress_ratios": [0, 1, 1, 2, 2, 2, 0],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "index_n_heads": 24,
    "index_head_dim": 64,
    "index_topk": 5,
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 3,
    "candidate_block_size": 4,
    "rope_theta": 500,
    "compress_rope_theta": 20_000,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 5,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 160,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 1.5,
    "engram_layer_ids": [0, 3],
    "engram_max_ngram_size": 3,
    "engram_n_heads": 3,
    "engram_head_dim": 32,
    "engram_vocab_size": 50,
    "engram_num_embeddings": [sum(islice(primes_from(50), first, first + 6)) for first in (0, 6)],
    "num_nextn_predict_layers": 0,
}


class Tensors(dict):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def plain(self, name, rows, columns):
        self[f"{name}.weight"] = (self.normal(rows, columns) / columns**0.5).bfloat16()

    def norm(self, name, width):
        self[f"{name}.weight"] = (1 + 0.2 * self.normal(width)).bfloat16()

    def scale(self, name, rows, columns, exponent):
        codes = 127 + exponent + torch.randint(-1, 1, (rows, columns // 32), generator=self.generator)
        self[f"{name}.scale"] = codes.to(torch.uint8).view(torch.float8_e8m0fnu)

    def fp8(self, name, rows, columns, rows_per_scale=32):
        self[f"{name}.weight"] = (64 * self.normal(rows, columns) / columns**0.5).to(torch.float8_e4m3fn)
        self.scale(name, rows // rows_per_scale, columns, -6)

    def fp4(self, name, rows, columns):
        self[f"{name}.weight"] = torch.randint(-128, 128, (rows, columns // 2), generator=self.generator).to(torch.int8)
        self.scale(name, rows, columns, -5)


def add_attention(tensors, name, layer, g):
    hidden, width, heads = g["hidden_size"], g["head_dim"], g["num_attention_heads"]
    tensors[f"{name}.attn_sink"] = tensors.normal(heads)
    tensors.fp8(f"{name}.wq_a", g["q_lora_rank"], hidden)
    tensors.norm(f"{name}.q_norm", g["q_lora_rank"])
    tensors.fp8(f"{name}.wq_b", heads * width, g["q_lora_rank"])
    tensors.fp8(f"{name}.wkv", width, hidden)
    tensors.norm(f"{name}.kv_norm", width)
    tensors.fp8(f"{name}.wo_a", g["o_groups"] * g["o_lora_rank"], heads * width // g["o_groups"])
    tensors.fp8(f"{name}.wo_b", hidden, g["o_groups"] * g["o_lora_rank"])
    if layer in g["kv_source_layer_ids"]:
        for part in ("wkv", "wgate")[: g["compress_ratios"][layer]]:
            tensors.plain(f"{name}.compressor.{part}", width, hidden)
        tensors.norm(f"{name}.compressor.norm", width)
        tensors.plain(f"{name}.indexer.wk", g["index_head_dim"], width)
        tensors.norm(f"{name}.indexer.k_norm", g["index_head_dim"])
    if layer in g["index_source_layer_ids"]:
        tensors.fp8(f"{name}.indexer.wq_b", g["index_n_heads"] * g["index_head_dim"], g["q_lora_rank"])
        tensors.plain(f"{name}.indexer.weights_proj", g["index_n_heads"], hidden)


def add_layer(tensors, layer, g, name):
    hidden, n, inner = g["hidden_size"], g["hc_mult"], g["moe_intermediate_size"]
    for sublayer in ("attn", "ffn"):
        tensors.norm(f"{name}.{sublayer}_norm", hidden)
        tensors[f"{name}.hc_{sublayer}_fn"] = tensors.normal(n * (n + 2), n * hidden) / (n * hidden) ** 0.5
        tensors[f"{name}.hc_{sublayer}_base"] = tensors.normal(n * (n + 2))
        tensors[f"{name}.hc_{sublayer}_scale"] = 0.5 + 0.1 * tensors.normal(3)
    add_attention(tensors, f"{name}.attn", layer, g)
    tensors.plain(f"{name}.ffn.gate", g["n_routed_experts"], hidden)
    tensors[f"{name}.ffn.gate.bias"] = 0.1 * tensors.normal(g["n_routed_experts"])
    for part, shape in {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}.items():
        tensors.fp8(f"{name}.ffn.shared_experts.{part}", *shape)
        for expert in range(g["n_routed_experts"]):
            tensors.fp4(f"{name}.ffn.experts.{expert}.{part}", *shape)
    if layer in g["engram_layer_ids"]:
        num_rows, width = g["engram_num_embeddings"][g["engram_layer_ids"].index(layer)], g["engram_head_dim"]
        num_columns = (g["engram_max_ngram_size"] - 1) * g["engram_n_heads"]
        tensors.fp8(f"{name}.engram.embed", num_rows, width, rows_per_scale=1)
        tensors.fp8(f"{name}.engram.wkv", (n + 1) * hidden, num_columns * width)
        for part in ("q_weight", "k_weight"):
            tensors[f"{name}.engram.{part}"] = tensors.normal(n, hidden).bfloat16()


def add_ends(tensors, g):
    tensors["embed.weight"] = tensors.normal(g["vocab_size"], g["hidden_size"]).bfloat16()
    tensors.plain("head", g["vocab_size"], g["hidden_size"])
    tensors.norm("norm", g["hidden_size"])


def write_random_v41(folder):
    """It keeps the tiny model's tokenizer, and whatever else `SIZES` leaves out."""
    config = json.loads(Path(TINY_V41, "config.json").read_text())
    settings = config["text_config"] = config["text_config"] | SIZES
    tensors = Tensors()
    add_ends(tensors, settings)
    for layer in range(settings["num_hidden_layers"]):
        add_layer(tensors, layer, settings, f"layers.{layer}")
    shard = "model-00001-of-00001.safetensors"
    save_file(dict(tensors), folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard)}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(TINY_V41, name), folder)
    return folder
