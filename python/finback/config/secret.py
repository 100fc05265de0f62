"""The secret that the nodes of a server share, and prefill and decode servers."""

import os

from finback.errors import StartupError

# Not a flag: command lines are shown by `ps` and by /server_info.
SECRET_VARIABLE = "FINBACK_NODE_SECRET"
MIN_SECRET_BYTES = 16


def has_secret() -> bool:
    return bool(os.environ.get(SECRET_VARIABLE, "").strip())


def read_secret() -> bytes:
    secret = os.fsencode(os.environ.get(SECRET_VARIABLE, "")).strip()
    if len(secret) < MIN_SECRET_BYTES:
        raise StartupError(
            f"several nodes need a shared secret: set {SECRET_VARIABLE} on each to the same {MIN_SECRET_BYTES} or "
            "more characters, such as the output of `openssl rand -hex 32`"
        )
    return secret
