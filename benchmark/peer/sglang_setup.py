"""What SGLang needs to serve a V4.1 preset: a model folder, and its settings for one Hopper card."""

import json
import shlex
from pathlib import Path

from tokenizers import Tokenizer, models

from finback.bench.remote import Json

SERVER = Path(__file__).with_name("sglang_server.py")

# The fields of the released config.json that a preset leaves out, since they have one value in finback.
RELEASED_FIELDS = {
    "model_type": "deepseek_v41",
    "dtype": "bfloat16",
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}

FLAGS = shlex.split(
    """
    --moe-runner-backend humming
    --enable-decoder-swa-bounded-replay
    --chunked-prefill-size 8192
    --enable-mixed-chunk
    --cuda-graph-bs-decode 1 8 32 56 64 128 192 224 240 248 256
    --cuda-graph-backend-prefill breakable
    --cuda-graph-bs-prefill 512 2048 2112 2304 4096 4160 4352 6144 6400 8192  # whole prompts, plus decodes
    --max-running-requests 256
    --swa-prefix-tails 256
    --incremental-streaming-output
    --mem-fraction-static 0.85
    --grammar-backend none
    --disable-flashinfer-autotune
    --watchdog-timeout 3600  # a cold start compiles for many minutes
    """,
    comments=True,
)


def write_model(settings: Json, folder: Path) -> None:
    config = RELEASED_FIELDS | settings
    config["quantization_config"] = settings["quantization_config"] | {
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
    }
    config["rope_scaling"] = settings["rope_scaling"] | {"rope_type": "yarn"}
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(settings["vocab_size"], settings["engram_compressed_vocab_size"], folder)


def _write_tokenizer(vocab_size: int, num_classes: int, folder: Path) -> None:
    """SGLang's Engram puts tokens that differ only in case into one class, and checks the number of classes.

    These words make a token's class its id modulo that number, as it is in finback without a tokenizer.
    """
    words = {f"{'w' if token < num_classes else 'W'}{token % num_classes}": token for token in range(vocab_size)}
    Tokenizer(models.WordLevel(words, unk_token="w2")).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w0", "eos_token": "w1"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
