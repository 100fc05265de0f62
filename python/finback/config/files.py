"""Finds a model's files, in a folder or on the Hugging Face Hub, and finback's own cache."""

import glob
import os
import re
from pathlib import Path
from typing import Any

import msgspec

from finback.config.flags import ServerArgs
from finback.config.values import parse_json
from finback.errors import StartupError

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
INDEX, SINGLE_SHARD, ANY_SHARD = "model.safetensors.index.json", "model.safetensors", "*.safetensors"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def locate(flag: str, source: str, files: tuple[str, ...], flags: ServerArgs) -> Path:
    """Returns a local folder for a path or a hub id. Of a hub model it fetches only `files`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.absolute()
    if folder.exists():
        raise StartupError(f"{flag} {source} is a file; give the folder that holds config.json")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise StartupError(f"{flag} {source} does not exist; give a folder or a Hugging Face id")
    try:
        return _snapshot(source, files, flags)
    except Exception as error:  # the hub client raises OS, HTTP and validation errors with no common base
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise StartupError(
            f"{flag} {source} is not a folder and could not be fetched from Hugging Face ({cause}); "
            "check the name, the network and HF_TOKEN"
        ) from error


def absent_shards(flags: ServerArgs) -> tuple[str, ...]:
    """Patterns for the weights of a hub model that are not in the cache yet. It fetches the index to find them."""
    if Path(flags.model_path).expanduser().is_dir():
        return ()
    folder = locate("--model-path", flags.model_path, (*SETTINGS_FILES, INDEX), flags)
    if (index := read_index(folder)) is None:
        return () if (folder / SINGLE_SHARD).exists() else (SINGLE_SHARD,)
    return tuple(glob.escape(name) for name in sorted(set(index.values())) if not (folder / name).exists())


def fetch_shards(patterns: tuple[str, ...], flags: ServerArgs) -> None:
    folder = locate("--model-path", flags.model_path, SETTINGS_FILES + patterns, flags)
    if not (folder / INDEX).exists() and not (folder / SINGLE_SHARD).exists():
        locate("--model-path", flags.model_path, (*SETTINGS_FILES, ANY_SHARD), flags)


def read_index(folder: Path) -> dict[str, str] | None:
    """Each tensor's shard, if the folder has an index."""
    if not (folder / INDEX).exists():
        return None
    try:
        return msgspec.convert(parse_json((folder / INDEX).read_bytes()), _Index).weight_map
    except (OSError, ValueError) as error:
        raise StartupError(f"{folder / INDEX} is not JSON with a weight_map ({error}); download it again") from error


def _snapshot(model_id: str, files: tuple[str, ...], flags: ServerArgs) -> Path:
    """The client falls back on its cache when the hub cannot be reached."""
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    return Path(
        snapshot_download(model_id, revision=flags.revision, cache_dir=flags.download_dir, allow_patterns=list(files))
    )


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one object. A file that is absent holds an empty one."""
    try:
        value = parse_json(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON ({error}); correct it or download it again") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object; correct it or download it again")
    return value


def cache_folder() -> Path:
    """Where finback keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "finback")
