"""A made-up tokenizer of any size, so that a preset can follow a grammar."""

import string
from pathlib import Path
from random import Random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from finback.tokenizer.codec import BYTE_OF_CHARACTER

SPECIAL_TOKENS = ["<bos>", "<eos>", "<pad>"]  # at the presets' ids
# Each kind of token: its share, its characters and its greatest length.
KINDS = (
    (0.66, string.ascii_lowercase, 10),
    (0.30, "".join(map(chr, range(0x4E00, 0x5A00))), 3),
    (0.01, string.digits, 3),
    (0.03, '"{}[]:,.()-_/\\\n ', 3),
)


def write_tokenizer(folder: str, vocab_size: int) -> None:
    """It has every byte, and then random words, CJK runs, numbers and punctuation. It merges nothing."""
    random, spellings = Random(0), {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    tokens = dict.fromkeys([*SPECIAL_TOKENS, *BYTE_OF_CHARACTER])
    while len(tokens) < vocab_size:
        ((_, characters, longest),) = random.choices(KINDS, [share for share, _, _ in KINDS])
        text = random.choice(("", " ")) + "".join(random.choices(characters, k=random.randint(1, longest)))
        tokens["".join(spellings[byte] for byte in text.encode())] = None
    tokenizer = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
