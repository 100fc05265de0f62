"""Reads the launch flags of a command line. Unlike argparse, it goes on past a bad flag, so that all are named."""

import argparse
import re
from typing import Any, NoReturn

from msgspec import inspect

from finback.config.names import Declaration, declarations, is_switch, look_up, spelling, unknown_flag
from finback.config.parsing import TRUTHS, read_truth
from finback.errors import StartupError

FLAG = re.compile(r"(--?[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


def read_command_line(argv: list[str]) -> dict[str, Any]:
    """Returns the flags that were given, by name, with their values still as typed, for `parse_flags`."""
    flags: dict[str, Any] = {}
    from_file: dict[str, Any] = {}
    for typed, words in _split(argv):
        if typed in ("-h", "--help"):
            _print_help()
        if typed in ("--conf", "--confi", "--config"):
            from finback.config.launch_file import read_launch_file

            from_file |= read_launch_file(_only_word(typed, words))
            continue
        try:
            name, value = _read_flag(typed, words)
            flags[name] = value
        except StartupError as error:
            flags[typed] = error
    return from_file | flags


def _split(argv: list[str]) -> list[tuple[str, list[str]]]:
    """Each flag, with the words up to the next. As in SGLang, the model may come first with no flag."""
    groups: list[tuple[str, list[str]]] = []
    for word in argv:
        if flag := FLAG.fullmatch(word):
            groups.append((flag[1], [] if flag[2] is None else [flag[2]]))
        elif groups:
            groups[-1][1].append(word)
        else:
            groups.append(("--model-path", [word]))
    return groups


def _read_flag(typed: str, words: list[str]) -> tuple[str, Any]:
    if not typed.startswith("--") or "_" in typed:
        raise unknown_flag(typed)
    name, is_negated = look_up(typed[2:].replace("-", "_"))
    if is_negated or is_switch(name):
        if strays := [word for word in words[:1] if word.lower() not in TRUTHS] + words[1:]:
            raise _stray(strays[0])
        return name, all(read_truth(name, word) for word in words) != is_negated
    if name not in declarations():
        return name, " ".join(words) if words else True
    return name, words if words and declarations()[name].takes_list else _only_word(typed, words)


def _only_word(typed: str, words: list[str]) -> str:
    if len(words) != 1:
        raise _stray(words[1]) if words else StartupError(f"{typed}: expected one argument; see --help")
    return words[0]


def _stray(word: str) -> StartupError:
    return StartupError(f"{word} follows no flag; quote a value with spaces, and give a model as --model-path {word}")


def _print_help() -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="finback serve",
        usage="%(prog)s [[--model-path] MODEL] [options]",
        description="Serves a model over HTTP, with SGLang's flags and routes.",
        epilog="SGLang's other flags are accepted if they are harmless or turn a feature off, and the log names them; "
        "see docs/flags.md.",
    )
    parser.add_argument("--config", metavar="FILE", help="YAML, JSON or TOML flags, which the command line overrides")
    group: Any = parser
    for flag in declarations().values():
        group = parser.add_argument_group(flag.group) if flag.group else group
        group.add_argument(*map(spelling, (flag.name, *flag.aliases)), **_options(flag))
    parser.print_help()
    parser.exit()


def _options(flag: Declaration) -> dict[str, Any]:
    if flag.is_switch:
        action = argparse.BooleanOptionalAction if flag.default is None else "store_true"
        return {"action": action, "help": flag.description}
    description = flag.description if flag.default is None else f"{flag.description} (default: {flag.default})"
    item = flag.type.item_type if isinstance(flag.type, inspect.ListType) else flag.type
    kind = "JSON" if flag.takes_json else "TEXT" if isinstance(item, inspect.StrType) else "N"
    return {"nargs": "+" if flag.takes_list else None, "metavar": "|".join(flag.choices) or kind, "help": description}
