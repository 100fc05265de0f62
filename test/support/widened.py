"""The tiny V4.1 model with each hidden channel and head repeated. It computes the same function, so the goldens
hold for it, and it is wide enough for the Hopper kernels that the tiny one does not fit.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.server import TINY_V41

CHANNEL_COPIES, HEAD_COPIES = 4, 2
GROUP_COPIES, MEMBER_COPIES = 2, 4  # of attention's output groups, and of the heads in one: 8 of 8, as released
READERS = ("wq_a", "attn.wkv", "compressor.wkv", "wgate", "weights_proj", "ffn.gate", "w1", "w3", "head")
GAINS = ("attn_norm", "ffn_norm")


def repeat(tensor, axis, num_copies=CHANNEL_COPIES, num_parts=1):
    """Repeats each of the axis's equal parts."""
    return torch.cat([part for part in tensor.chunk(num_parts, axis) for _ in range(num_copies)], axis)


def with_more_heads(name, tensor, num_groups):
    module, _, kind = name.rpartition(".")

    def averaging(num_copies):
        """An FP8 weight, or its scales, that reads the mean of its input's copies."""
        wide = repeat(tensor, 1, num_copies)
        return (wide.float() / num_copies).to(tensor.dtype) if kind == "scale" else wide

    if module.endswith("attn.wq_b") or kind == "attn_sink":
        return repeat(repeat(tensor, 0, MEMBER_COPIES, num_groups), 0, GROUP_COPIES)
    if module.endswith("wo_a"):
        return repeat(averaging(MEMBER_COPIES), 0, GROUP_COPIES)
    return averaging(GROUP_COPIES) if module.endswith("wo_b") else tensor


def widen(name, tensor, num_streams):
    module, _, kind = name.rpartition(".")
    if kind.startswith("hc_") and kind.endswith("_fn"):
        return repeat(tensor, 1, num_parts=num_streams) / CHANNEL_COPIES
    if kind in ("q_weight", "k_weight"):  # their product is summed over the channels, over the root of their number
        return repeat(tensor, 1) * (CHANNEL_COPIES**-0.5 if kind == "q_weight" else 1)
    if module.endswith(("indexer.wq_b", "weights_proj")):  # which only scales the scores
        tensor = repeat(tensor, 0, HEAD_COPIES)
    if module.endswith(READERS) and kind in ("weight", "scale"):
        if kind == "scale":
            return (repeat(tensor, 1).float() / CHANNEL_COPIES).to(tensor.dtype)
        return repeat(tensor, 1) / CHANNEL_COPIES if tensor.dtype == torch.bfloat16 else repeat(tensor, 1)
    if module.endswith("engram.wkv"):
        return repeat(tensor, 0, num_parts=num_streams + 1)
    if module.endswith(("wo_b", "w2", *GAINS)) or module == "norm":
        return repeat(tensor, 0)
    return repeat(tensor, 1) if module == "embed" else tensor


def write_widened(folder):
    """Leaves out the drafter."""
    source = Path(TINY_V41)
    config = json.loads((source / "config.json").read_text())
    text = config["text_config"]
    text["hidden_size"] *= CHANNEL_COPIES
    text["index_n_heads"] *= HEAD_COPIES
    num_groups = text["o_groups"]
    text["o_groups"] *= GROUP_COPIES
    text["num_attention_heads"] *= GROUP_COPIES * MEMBER_COPIES
    (folder / "config.json").write_text(json.dumps(config))
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    kept = {
        name: widen(name, with_more_heads(name, each, num_groups), text["hc_mult"])
        for name, each in tensors.items()
        if not name.startswith("mtp.")
    }
    save_file(kept, folder / "model.safetensors")
    return str(folder)
