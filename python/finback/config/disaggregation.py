"""What a prefill or a decode server needs of its launch."""

import importlib.util

from finback.config.hosts import is_loopback
from finback.config.secret import SECRET_VARIABLE, has_secret, read_secret
from finback.config.server import Config
from finback.errors import StartupError


def check_disaggregation(config: Config) -> None:
    if config.disaggregation_mode == "null":
        return
    mode = f"--disaggregation-mode {config.disaggregation_mode}"
    if config.disaggregation_mode == "decode" and config.enable_hierarchical_cache:
        raise StartupError(
            f"finback does not support --enable-hierarchical-cache with {mode}; give it to the prefill servers alone"
        )
    if has_secret():
        read_secret()
    elif not is_loopback(config.host):
        raise StartupError(
            f"{mode} beyond loopback needs a shared secret: set {SECRET_VARIABLE} on every prefill and decode server "
            "to the same value, such as the output of `openssl rand -hex 32`"
        )
    if not importlib.util.find_spec("nixl_cu13"):
        raise StartupError(f"{mode} needs NIXL; install finback's `fleet` extra")
