"""Finds the flag that a name stands for, or says why there is none."""

from functools import cache
from typing import Any, NamedTuple

from msgspec import inspect

from finback.config.compatibility import OTHER_SPELLINGS, SGLANG_FLAGS, find_sglang_flag
from finback.config.flags import ServerArgs
from finback.errors import StartupError

MIN_TYPO_LETTERS = 3  # shorter words are one letter from others: tp, dp, cp


class Declaration(NamedTuple):
    """One field of `ServerArgs`, taken apart."""

    name: str
    aliases: tuple[str, ...]
    description: str
    group: str | None
    type: inspect.Type  # without `None`
    default: Any

    @property
    def is_switch(self) -> bool:
        return isinstance(self.type, inspect.BoolType)

    @property
    def takes_list(self) -> bool:
        return isinstance(self.type, inspect.ListType)

    @property
    def takes_json(self) -> bool:
        return isinstance(self.type, inspect.DictType | inspect.StructType)

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(map(str, self.type.values)) if isinstance(self.type, inspect.LiteralType) else ()


@cache
def declarations() -> dict[str, Declaration]:
    struct = inspect.type_info(ServerArgs)
    assert isinstance(struct, inspect.StructType)
    return {field.name: _declaration(field) for field in struct.fields}


def _declaration(field: inspect.Field) -> Declaration:
    meta = field.type
    assert isinstance(meta, inspect.Metadata) and meta.extra and meta.extra_json_schema
    kind = meta.type.types[0] if isinstance(meta.type, inspect.UnionType) else meta.type
    description = meta.extra_json_schema["description"]
    return Declaration(field.name, meta.extra["aliases"], description, meta.extra["group"], kind, field.default)


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_by_spelling() -> dict[str, str]:
    """The names and aliases of finback's own flags, each with the flag's name."""
    return {alias: flag.name for flag in declarations().values() for alias in (flag.name, *flag.aliases)}


def is_switch(name: str) -> bool:
    flag = declarations().get(name) or find_sglang_flag(name)
    return flag is not None and flag.is_switch


def look_up(spelled: str) -> tuple[str, bool]:
    """The flag's own name, and whether `no_` came before it. Any unambiguous prefix of a name will do."""
    own = names_by_spelling()
    own |= {f"no_{alias}": f"no_{name}" for alias, name in own.items() if declarations()[name].is_switch}
    name = own.get(spelled) or OTHER_SPELLINGS.get(spelled, spelled)
    if name not in own and name not in _sglang_names():
        # finback's own flags come first, so that the long list of SGLang's makes none of their prefixes ambiguous.
        matches = {full for alias, full in own.items() if alias.startswith(name)}
        matches = matches or {full for full in _sglang_names() if full.startswith(name)}
        if len(matches) > 1:
            raise StartupError(f"{spelling(name)} could be {', '.join(map(spelling, sorted(matches)))}; spell it out")
        if not matches and not find_sglang_flag(name.removeprefix("no_")):
            raise unknown_flag(spelling(name))
        name = matches.pop() if matches else name
    return name.removeprefix("no_"), name.startswith("no_")


def unknown_flag(typed: str) -> StartupError:
    """Suggests only what a slip of the finger explains. A flag that merely looks alike may mean something else."""
    known = map(spelling, (*names_by_spelling(), "config", "help"))
    meant = next((flag for flag in known if _is_typo(typed, flag)), None)
    advice = f"did you mean {meant}?" if meant else "remove it, or see --help"
    return StartupError(f"finback does not know {typed}; {advice}")


def _sglang_names() -> list[str]:
    return [entry.pattern for entry in SGLANG_FLAGS if not entry.pattern.endswith("*")]


def _is_typo(typed: str, flag: str) -> bool:
    """True if they differ in case and separators alone, or in one word by one letter."""
    words, meant = (text.lower().replace("_", "-").strip("-").split("-") for text in (typed, flag))
    if len(words) != len(meant) or words == meant:
        return "".join(words) == "".join(meant)
    (word, right), *others = ((a, b) for a, b in zip(words, meant, strict=True) if a != b)
    is_near = not _without_a_letter(word).isdisjoint(_without_a_letter(right))
    return is_near and not others and len(right) >= MIN_TYPO_LETTERS and word[:1] == right[0] and right.isalpha()


def _without_a_letter(word: str) -> set[str]:
    return {word[:at] + word[at + 1 :] for at in range(len(word) + 1)}
