"""The flags of a tiny model for each family and drafter, and so for each layout of the KV cache."""

import json
from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
GQA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


def _flags(name, page_size, drafter=None):
    return {"model_path": str(DATA / name / "model"), "page_size": page_size, "speculative_algorithm": drafter}


FAMILIES = {
    "v41": _flags("v41-tiny", 16),
    "v41-dspark": _flags("v41-tiny", 16, "DSPARK"),
    # Only without decoder replay do the late layers and the drafter read a hit's window pages.
    "v41-dspark-exact": _flags("v41-tiny", 16, "DSPARK") | {"enable_decoder_swa_bounded_replay": False},
    "v4": _flags("v4-tiny", 128),
    "v4-mtp": _flags("v4-tiny", 128, "EAGLE"),
    "v4-dspark": _flags("v4-dspark-tiny", 128, "DSPARK"),
    "v32": _flags("v32-tiny", 16),
    "v32-mtp": _flags("v32-tiny", 16, "EAGLE"),
    "gqa": {"page_size": 16, "load_format": "dummy"},
}


def family_flags(name, folder):
    """The GQA model has dummy weights, and its config is written to `folder`."""
    if name == "gqa":
        (folder / "config.json").write_text(json.dumps(GQA))
    return {"model_path": str(folder), "skip_tokenizer_init": True} | FAMILIES[name]
