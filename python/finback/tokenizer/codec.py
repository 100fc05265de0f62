"""Text to token ids and back."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer

from finback.config.files import read_json
from finback.errors import StartupError

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}


BYTE_OF_CHARACTER = _byte_level_alphabet()


class Codec:
    """A checkpoint's `tokenizer.json`. Decoding works on each token's bytes, so it needs no look-back."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self.tokenizer = _load(folder / "tokenizer.json")
        self.special_ids = {id_ for id_, token in self.tokenizer.get_added_tokens_decoder().items() if token.special}
        decoder = self.tokenizer.decoder
        self._is_byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        self._has_byte_tokens = decoder is not None and decoder.decode(["<0x41>"]) == "A"
        self._bytes: dict[int, bytes] = {}

    def named_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token`, `eos_token` and the like."""
        named = {name: value for name, value in self.settings.items() if name.endswith("_token")}
        spellings = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)}

    def eos_token_id(self) -> int | None:
        spelling = self.named_tokens().get("eos_token")
        return None if spelling is None else self.tokenizer.token_to_id(spelling)

    def encode(self, texts: list[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """Releases the GIL."""
        return [item.ids for item in self.tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]

    def decode(self, token_ids: Iterable[int]) -> str:
        """Special tokens included."""
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text in mid-sequence. A model's padding ids beyond the tokenizer add nothing."""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._spell(self.tokenizer.id_to_token(token_id))
        return known

    def _spell(self, token: str | None) -> bytes:
        if token is None:
            return b""
        if self._is_byte_level:
            is_mapped = all(character in BYTE_OF_CHARACTER for character in token)
            return bytes(BYTE_OF_CHARACTER[character] for character in token) if is_mapped else token.encode()
        if self._has_byte_tokens and (byte := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if self.tokenizer.decoder is None:
            return f" {token}".encode()
        # Decoders strip the space from a text's first token, so this one goes second.
        return self.tokenizer.decoder.decode(["a", token])[1:].encode()


def _load(path: Path) -> Tokenizer:
    if not path.exists():
        raise StartupError(f"{path} is missing; give --tokenizer-path, or --skip-tokenizer-init to work with ids")
    try:
        tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"{path} is not a tokenizer ({error}); download it again") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Detokenizer:
    """Decodes token by token, holding back at most the three bytes of an unfinished character."""

    def __init__(self, codec: Codec, *, skip_special_tokens: bool, kept: Iterable[str] = ()) -> None:
        """The tokens spelled as in `kept` are never skipped."""
        self._codec = codec
        self._skipped = codec.special_ids if skip_special_tokens else set()
        if kept:
            self._skipped = self._skipped - set(map(codec.tokenizer.token_to_id, kept))
        self._held = b""

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._held + self._codec.token_bytes(token_id)
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._held = data[num_used:]
        return text

    def flush(self) -> str:
        held, self._held = self._held, b""
        return held.decode(errors="replace")
