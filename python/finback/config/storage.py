"""The settings of the store behind the host tier, from `--hicache-storage-backend-extra-config`."""

import importlib.util
import logging
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml
from msgspec import Meta, Struct

from finback.config.files import cache_folder
from finback.config.flags import Index, Seconds, ServerArgs
from finback.config.values import decode_text, explain, parse_json, suggest
from finback.errors import StartupError

logger = logging.getLogger(__name__)

FLAG = "--hicache-storage-backend-extra-config"
# What each --hicache-storage-prefetch-policy multiplies the time limits by. No policy waits for good.
PATIENCE = {"best_effort": 0.1, "timeout": 1.0, "wait_complete": 60.0}
MOONCAKE_VARIABLES = {
    "master_server_address": "MOONCAKE_MASTER",
    "metadata_server": "MOONCAKE_TE_META_DATA_SERVER",
    "global_segment_size": "MOONCAKE_GLOBAL_SEGMENT_SIZE",
    "protocol": "MOONCAKE_PROTOCOL",
    "device_name": "MOONCAKE_DEVICE",
    "tenant_id": "MOONCAKE_TENANT_ID",
}
HOST = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[?[0-9a-fA-F]*:[\w:.%]*\]?"  # a name or an IPv4 address, or an IPv6 one
MASTER = re.compile(rf"(?:{HOST}):(\d{{1,5}})|\w+://\S+", re.ASCII)
READERS: dict[str, Callable[[str], Any]] = {".json": parse_json, ".toml": tomllib.loads}
SIZES = ("max_size", "min_free_space", "global_segment_size")
SIZE = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?b?))?", re.IGNORECASE)

Size = Annotated[int, Meta(ge=0, lt=2**62)]


class StorageConfig(Struct, frozen=True, kw_only=True):
    """The fields have SGLang's names. Sizes are in bytes."""

    prefetch_threshold: Index = 256  # tokens
    prefetch_timeout_base: Seconds = 1.0
    prefetch_timeout_per_ki_token: Seconds = 0.25

    file_storage_path: str = ""
    max_size: Annotated[int, Meta(ge=1, lt=2**62)] = 32 * 2**30
    min_free_space: Size = 2**30

    master_server_address: str = ""
    metadata_server: str = "P2PHANDSHAKE"
    local_hostname: str = ""  # empty for the address from which the node reaches the master
    global_segment_size: Size = 4 * 2**30  # that the server's ranks together lend the store
    protocol: str = "tcp"
    device_name: str = ""
    tenant_id: str = "default"


def resolve_storage(flags: ServerArgs) -> StorageConfig | None:
    backend = flags.hicache_storage_backend
    if backend is None:
        return None
    if not flags.enable_hierarchical_cache:
        raise StartupError(
            f"--hicache-storage-backend {backend} extends the host tier; add --enable-hierarchical-cache"
        )
    given = _read_settings(flags.hicache_storage_backend_extra_config or {})
    if backend == "file":
        folder = given.get("file_storage_path") or flags.file_storage_path or cache_folder()
        given["file_storage_path"] = os.path.abspath(os.path.expanduser(str(folder)))
    else:
        given = {key: os.environ[name] for key, name in MOONCAKE_VARIABLES.items() if os.environ.get(name)} | given
        if name := os.environ.get("MOONCAKE_LOCAL_HOSTNAME"):  # each node's own, where all share the flags
            given["local_hostname"] = name
    for key in given.keys() - set(StorageConfig.__struct_fields__):
        logger.warning(
            "%s in %s changes nothing in finback%s", key, FLAG, suggest(key, StorageConfig.__struct_fields__)
        )
    given |= {key: _read_size(key, given[key]) for key in SIZES if isinstance(given.get(key), str)}
    try:
        storage = msgspec.convert(given, StorageConfig, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{explain(error)[0]} in {FLAG} is wrong: {explain(error)[1]}") from None
    master = MASTER.fullmatch(storage.master_server_address)
    if backend == "mooncake" and not (master and 0 < int(master[1] or 1) < 2**16):
        raise StartupError(
            "--hicache-storage-backend mooncake needs the address of a mooncake_master; pass "
            f"""{FLAG} '{{"master_server_address": "HOST:PORT"}}', or set MOONCAKE_MASTER"""
        )
    return storage


def check_storage(flags: ServerArgs) -> None:
    if flags.hicache_storage_backend != "mooncake":
        return
    if not importlib.util.find_spec("mooncake"):
        raise StartupError("--hicache-storage-backend mooncake needs Mooncake; install finback's `fleet` extra")
    logger.warning("Mooncake's client listens on every interface and asks for no key; use it on a trusted network")


def _read_settings(given: str | dict[str, Any]) -> dict[str, Any]:
    """JSON, or `@` and the path of a JSON, TOML or YAML file."""
    settings: Any = given
    try:
        if isinstance(given, str) and given.startswith("@"):
            path = Path(given[1:]).expanduser()
            settings = READERS.get(path.suffix.lower(), yaml.safe_load)(decode_text(path.read_bytes()))
        elif isinstance(given, str):
            settings = parse_json(given)
    except OSError as error:
        raise StartupError(f"cannot read {FLAG} {given}: {error.strerror}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise StartupError(f"cannot parse {FLAG}: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise StartupError(f"{FLAG} must hold one mapping, such as max_size to 100G")
    return {str(key): value for key, value in settings.items() if value is not None}


def _read_size(key: str, text: str) -> int:
    """As in SGLang, `G` is a power of 1000, while `Gi` and Mooncake's `gb` are powers of 1024."""
    if not (match := SIZE.fullmatch(text.strip())):
        raise StartupError(f"{key} in {FLAG} cannot be {text!r}; use a number of bytes, or a size such as 100G or 4gb")
    number, prefix, ending = match.groups()
    return int(float(number) * (1024 if ending else 1000) ** " kmgt".index((prefix or " ").lower()))
