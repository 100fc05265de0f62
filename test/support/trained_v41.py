"""Writes a V4.1 folder at the real widths, in the released format, with the statistics of `support.trained`.

    python -m support.trained_v41 FOLDER [--layers 16] [--plain-scales] [--chat-template FILE]

It has the benchmark slice's 48 experts, three of them hot, and DSpark's stages. With 16 layers it takes 22 GB.
"""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from finback.bench.presets import PRESETS
from finback.models.deepseek_v41.ngrams import token_classes
from finback_kernels.formats import Format
from support import random_v41
from support.server import TINY_V41
from support.trained import WIDE_SHARE, balanced_columns, channel_gains, trained_records

OUTLIER_NORMS = ("attn_norm", "ffn_norm", "q_norm")
NUM_HOT_EXPERTS, HOT_BIAS = 3, 0.5


def settings_of(num_layers):
    """The slice's widths, and each kind of layer that it has."""
    whole, half = PRESETS["v41-slice"].settings, num_layers // 2
    if num_layers == whole["num_hidden_layers"]:
        return dict(whole)
    return whole | {
        "num_hidden_layers": num_layers,
        "compress_ratios": [0] + [2] * (half - 1) + [1] * (num_layers - half) + [0] * 3,
        "kv_source_layer_ids": [1, half],
        "index_source_layer_ids": [1, half, num_layers - 1],
        "candidate_source_layer_id": half,
        "engram_layer_ids": [1],
        "engram_num_embeddings": whole["engram_num_embeddings"][:1],
        "dspark_target_layer_ids": list(range(num_layers))[-3:],
    }


class Tensors(random_v41.Tensors):
    """The norms before attention, the experts and the queries make the outliers, and their readers allow for them."""

    def __init__(self, settings, seed, device, wide_share):
        self.generator, self.device, self.wide_share = torch.Generator(device).manual_seed(seed), device, wide_share
        self.columns = {
            width: balanced_columns(channel_gains(width, device))
            for width in (settings["hidden_size"], settings["q_lora_rank"])
        }

    def normal(self, *shape):
        return torch.randn(*shape, device=self.device, generator=self.generator)

    def sizes(self, columns):
        return self.columns[columns] if columns in self.columns else torch.ones(columns, device=self.device)

    def plain(self, name, rows, columns):
        sizes = 1 if name == "head" else self.sizes(columns)
        self[f"{name}.weight"] = (self.normal(rows, columns) * sizes / columns**0.5).bfloat16()

    def norm(self, name, width):
        gains = channel_gains(width, self.device) if name.endswith(OUTLIER_NORMS) else 1
        self[f"{name}.weight"] = ((1 + 0.2 * self.normal(width)) * gains).bfloat16()

    def packed(self, name, format, dtype, rows, columns, rows_per_scale):
        options = {"wide_share": self.wide_share, "rows_per_scale": rows_per_scale}
        codes, scales = trained_records(format, rows, self.sizes(columns), self.generator, **options)
        self[f"{name}.weight"], self[f"{name}.scale"] = codes.view(dtype), scales.view(torch.float8_e8m0fnu)

    def fp8(self, name, rows, columns, rows_per_scale=32):
        self.packed(name, Format.Q8, torch.float8_e4m3fn, rows, columns, rows_per_scale)

    def fp4(self, name, rows, columns):
        self.packed(name, Format.Q4I, torch.int8, rows, columns, 1)


def add_layer(tensors, layer, g, name):
    random_v41.add_layer(tensors, layer, g, name)
    bias = tensors[f"{name}.ffn.gate.bias"] * 0.1
    bias[:: len(bias) // NUM_HOT_EXPERTS] += HOT_BIAS
    tensors[f"{name}.ffn.gate.bias"], tensors[f"{name}.ffn.gate.bias_vl"] = bias, torch.zeros_like(bias)


def add_stage(tensors, stage, g):
    name, hidden, rank = f"mtp.{stage}", g["hidden_size"], g["dspark_markov_rank"]
    add_layer(tensors, g["num_hidden_layers"] + stage, g | {"n_routed_experts": g["dspark_n_routed_experts"]}, name)
    if stage == 0:
        tensors.fp8(f"{name}.main_proj", hidden, hidden * len(g["dspark_target_layer_ids"]))
        tensors.norm(f"{name}.main_norm", hidden)
    if stage == g["num_nextn_predict_layers"] - 1:
        tensors.norm(f"{name}.norm", hidden)
        tensors.plain(f"{name}.markov_head.embed", g["vocab_size"], rank)
        tensors.plain(f"{name}.markov_head.head", g["vocab_size"], rank)
        tensors.plain(f"{name}.confidence_head.proj", 1, hidden + rank)


def write_tokenizer(folder, vocab_size):
    """The tiny model's, filled up with words that text never encodes to. Returns its number of Engram classes."""
    spec = json.loads(Path(TINY_V41, "tokenizer.json").read_bytes())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    vocabulary |= {f"Ġword{token_id}": token_id for token_id in range(len(vocabulary), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = json.loads(Path(TINY_V41, "tokenizer_config.json").read_bytes()) | {"model_max_length": 2**20}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return max(token_classes(Tokenizer.from_file(str(folder / "tokenizer.json")))) + 1


def write_trained_v41(folder, settings, device, wide_share=WIDE_SHARE):
    """A shard for each layer. Folders that differ in `wide_share` differ in those rows' scales alone."""
    num_layers = settings["num_hidden_layers"]
    num_shards, weight_map = 1 + num_layers + settings["num_nextn_predict_layers"], {}
    with ThreadPoolExecutor() as pool:
        saves = []
        for index in range(num_shards):
            tensors = Tensors(settings, index, device, wide_share)
            if index == 0:
                random_v41.add_ends(tensors, settings)
            elif index <= num_layers:
                add_layer(tensors, index - 1, settings, f"layers.{index - 1}")
            else:
                add_stage(tensors, index - 1 - num_layers, settings)
            shard = f"model-{index + 1:05}-of-{num_shards:05}.safetensors"
            saves.append(pool.submit(save_file, dict(tensors), folder / shard))
            weight_map |= dict.fromkeys(tensors, shard)
        text = settings | {"engram_compressed_vocab_size": write_tokenizer(folder, settings["vocab_size"])}
        for save in saves:
            save.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    top = {key: text.pop(key) for key in ("architectures", "quantization_config", "eos_token_id")}
    (folder / "config.json").write_text(json.dumps(top | {"model_type": "deepseek_v41", "text_config": text}))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--plain-scales", action="store_true", help="no row has a wide span")
    parser.add_argument("--chat-template", type=Path, help="a file to put in the folder")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    write_trained_v41(options.folder, settings_of(options.layers), "cuda", 0 if options.plain_scales else WIDE_SHARE)
    if options.chat_template:
        shutil.copyfile(options.chat_template, options.folder / "chat_template.jinja")
