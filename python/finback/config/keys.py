"""The API keys. Only their digests enter the config, so nothing that shows or sends it can leak a key."""

import hashlib
import hmac
import re
import shlex

from msgspec import Struct

from finback.config.flags import SECRETS, ServerArgs
from finback.config.names import spelling
from finback.errors import StartupError

HIDDEN = "HIDDEN"


class Key(Struct, frozen=True):
    digest: bytes

    def matches(self, offered: str) -> bool:
        """In constant time, whatever the key's length."""
        return hmac.compare_digest(_digest(offered), self.digest)


class Keys(Struct, frozen=True):
    api: Key | None = None
    admin: Key | None = None


def resolve_keys(flags: ServerArgs) -> Keys:
    return Keys(_key("--api-key", flags.api_key), _key("--admin-api-key", flags.admin_api_key))


def _key(flag: str, text: str | None) -> Key | None:
    """An empty key is most likely an unset shell variable, and must not leave the server open."""
    if text is None:
        return None
    if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", text):
        raise StartupError(f"{flag} must fit an HTTP header: printable ASCII, not empty, with no space at either end")
    return Key(_digest(text))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def command_without_keys(argv: list[str]) -> str:
    """A flag may be abbreviated, and its value may follow an equals sign."""
    words, is_key = [], False
    for word in argv:
        flag, equals, _ = word.partition("=")
        names_key = len(flag) > len("--") and any(spelling(name).startswith(flag) for name in SECRETS)
        words.append(HIDDEN if is_key else f"{flag}={HIDDEN}" if names_key and equals else word)
        is_key = names_key and not equals
    return shlex.join(words)
