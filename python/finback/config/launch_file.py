"""Reads the flags in `--config FILE`, which is JSON or TOML by its suffix, and otherwise YAML.

A flag's value is taken as it was typed, as on the command line. YAML's own guesses would turn the name `1.10` into
1.1, the seed `010` into 8 and the name `no` into false.
"""

import json
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from finback.config.compatibility import find_sglang_flag
from finback.config.names import declarations, is_switch, look_up, spelling
from finback.config.parsing import read_truth
from finback.config.values import decode_text
from finback.errors import StartupError

# What surrounds a line's key, and ends the line. No value is there, so it may hold any white space.
YAML_MARGINS = re.compile(r"(?m)^[ \t\xa0]*(?:[\w-]+[ \t\xa0]*:[ \t\xa0]+)?|[ \t\xa0]+(?=\r?$)")


class Entry(NamedTuple):
    key: str
    value: Any
    line: int | None = None
    is_bare: bool = False  # a YAML key with nothing after it


class _Loader(yaml.SafeLoader):
    """Reads `1e-6` inside a JSON flag as JSON does. YAML 1.1 would make it a string."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), list("-0123456789"))


def read_launch_file(path: str) -> dict[str, Any]:
    """Returns the flags by their own names, for `parse_flags`."""
    flags: dict[str, Any] = {}
    for entry in _entries(path):
        name = entry.key
        try:
            name, is_negated = look_up(name.strip().lower().lstrip("-").replace("-", "_"))
            value = _read_value(entry, name, is_negated)
            if name in flags and flags[name] != value:
                raise StartupError(f"{spelling(name)} has already been given another value; keep one")
            flags[name] = value
        except StartupError as error:
            flags[name] = StartupError(f"line {entry.line} of {path}: {error}" if entry.line else f"{path}: {error}")
    return flags


def _read_value(entry: Entry, name: str, is_negated: bool) -> Any:
    value, own, foreign = entry.value, declarations().get(name), find_sglang_flag(name)
    # A key alone could mean on, as a switch alone does, or the default, as `null` does. So it is refused.
    if entry.is_bare and (is_switch(name) or (foreign and foreign.lacking and name.startswith("enable_"))):
        raise StartupError(f"{entry.key} must be true or false")
    if value is None:
        return None
    if is_negated:
        return False if read_truth(name, value) else None
    if is_switch(name):
        return read_truth(name, value)
    if not isinstance(value, str):
        return value
    if value.startswith(("“", "”", "‘", "’", "„")):
        raise StartupError(f"the value of {entry.key} is in typographic quotes; use plain ones")
    return re.split(r",?\s+", value.strip()) if own and own.takes_list else value.strip()


def _entries(path: str) -> list[Entry]:
    kind, read = {".json": ("JSON", _json), ".toml": ("TOML", _toml)}.get(Path(path).suffix.lower(), ("YAML", _yaml))
    try:
        entries = read(decode_text(Path(path).expanduser().read_bytes()))
    except OSError as error:
        raise StartupError(f"cannot read --config {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"--config {path} is not in UTF-8 or UTF-16; save it again as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1} of {path}" if error.problem_mark else path
        raise StartupError(f"{place} is not valid YAML ({error.problem}); correct it or the line above") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise StartupError(f"--config {path} is not valid {kind} ({' '.join(str(error).split())})") from None
    if entries is None:
        raise StartupError(f"--config {path} must hold one mapping of flags to values, such as tp-size to 8")
    return entries


def _json(text: str) -> list[Entry] | None:
    values = json.loads(text)
    if not isinstance(values, dict):
        return None
    # Read again for the numbers as they were typed, and for the keys that are repeated.
    pairs = json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=tuple)
    return [Entry(key, values[key] if isinstance(typed, tuple) else typed) for key, typed in pairs]


def _toml(text: str) -> list[Entry] | None:
    return [Entry(key, value) for key, value in tomllib.loads(text).items()] or None


def _yaml(text: str) -> list[Entry] | None:
    # Tabs, and the no-break spaces of text pasted from a web page, are not white space to YAML.
    text = YAML_MARGINS.sub(lambda margin: margin[0].replace("\t", "  ").replace("\xa0", " "), text)
    match [document for document in yaml.compose_all(text, _Loader) if not _is_null(document)]:
        case [yaml.MappingNode(value=pairs)]:
            return [
                Entry(str(key.value), _yaml_value(node), key.start_mark.line + 1, _is_null(node) and not node.value)
                for key, node in pairs
            ]
    return None


def _yaml_value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _Loader("").construct_object(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return [item.value if isinstance(item, yaml.ScalarNode) else None for item in node.value]
    return None if _is_null(node) else node.value


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
