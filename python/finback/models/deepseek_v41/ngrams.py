"""The constants of Engram's hash, which a checkpoint does not store: token classes, primes and multipliers."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, normalizers
from torch import Tensor

from finback.config import Config
from finback.errors import StartupError
from finback.models.allocator import Allocator
from finback.models.deepseek_v41.config import DeepseekV41Config
from finback_kernels.engram.ngrams import Hasher


def token_classes(tokenizer: Tokenizer) -> list[int]:
    """Numbers the tokens so that those equal up to case, accents and surrounding space share a class."""
    fold = normalizers.Sequence(
        [
            normalizers.NFKC(),
            normalizers.NFD(),
            normalizers.StripAccents(),
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def key(token_id: int) -> str:
        text = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokenizer.id_to_token(token_id) or text
        folded = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded) or text

    numbers: dict[str, int] = {}
    return [numbers.setdefault(key(token_id), len(numbers)) for token_id in range(tokenizer.get_vocab_size())]


def allocate_classes(config: Config, root: Allocator, hf_config: DeepseekV41Config) -> Tensor:
    """Dummy weights need no tokenizer, until real ones take their place. Nor does a plan."""
    if config.load_format != "dummy" and root.device.type != "meta":
        return read_classes(config.model.folder, hf_config).to(root.device)
    classes = (torch.arange(hf_config.vocab_size).int() % hf_config.engram_compressed_vocab_size).to(root.device)
    root.slots.stand_ins.append(lambda: classes.copy_(read_classes(config.model.folder, hf_config)))
    return classes


def read_classes(folder: str, hf_config: DeepseekV41Config) -> Tensor:
    """Each token id's class."""
    path, num_classes = Path(folder) / "tokenizer.json", hf_config.engram_compressed_vocab_size
    try:
        classes = token_classes(Tokenizer.from_str(path.read_text(encoding="utf-8-sig")))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise StartupError(
            f"Engram needs {path}, which cannot be read ({error}); restore it from the checkpoint"
        ) from None
    if max(classes) + 1 != num_classes:
        raise StartupError(
            f"{path} gives {max(classes) + 1} Engram token classes but engram_compressed_vocab_size is {num_classes}; "
            "use the checkpoint's own tokenizer"
        )
    unspelled = [classes[hf_config.engram_pad_token_id]] * (hf_config.vocab_size - len(classes))
    return torch.tensor(classes + unspelled, dtype=torch.int32)


def primes_from(start: int) -> Iterator[int]:
    return (n for n in itertools.count(max(start, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def make_hasher(hf_config: DeepseekV41Config, layer: int, classes: Tensor) -> Hasher:
    index = hf_config.engram_layer_ids.index(layer)
    shape = (hf_config.engram_max_ngram_size - 1, hf_config.engram_n_heads)
    all_primes = primes_from(hf_config.engram_vocab_size)
    primes = torch.tensor(list(itertools.islice(all_primes, index * math.prod(shape), (index + 1) * math.prod(shape))))
    if int(primes.sum()) != hf_config.engram_num_embeddings[index]:
        raise StartupError(
            f"layer {layer}'s Engram hash needs {int(primes.sum())} rows but engram_num_embeddings gives "
            f"{hf_config.engram_num_embeddings[index]}; correct config.json"
        )
    bound = (2**63 - 1) // hf_config.engram_compressed_vocab_size // 2
    draws = np.random.default_rng(10007 * layer).integers(0, bound, hf_config.engram_max_ngram_size, dtype=np.int64)
    return Hasher(
        classes=classes,
        pad_token_id=hf_config.engram_pad_token_id,
        multipliers=torch.from_numpy(2 * draws + 1).to(classes.device),
        primes=primes.view(shape).to(classes.device),
        offsets=(primes.cumsum(0) - primes).view(shape).to(classes.device),
    )
