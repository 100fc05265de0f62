"""Checks a request's fields against a struct, so that every refusal names its field."""

import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec

from finback.config.values import explain, suggest
from finback.errors import RequestError

Fields = TypeVar("Fields", bound=msgspec.Struct)

MAX_NAME_CHARACTERS = 100
MANY_IDS = 2**14
SURROGATE = "holds an unpaired surrogate, which is not text"
# Pydantic's, which SGLang's clients have come to rely on.
TRUTHS = dict.fromkeys(("1", "1.0", "t", "true", "y", "yes", "on"), True)
TRUTHS |= dict.fromkeys(("0", "0.0", "f", "false", "n", "no", "off"), False)
MISMATCH = re.compile(r"Expected `(bool|int|float)[^`]*`, got `(bool|str|float)` - at `\$((?:\.\w+)+)`")


def read_fields(given: dict[str, Any], schema: type[Fields]) -> Fields:
    """`None` stands for a field's default, as clients use it. Fields that `schema` lacks are passed over."""
    values = {name: given[name] for name in schema.__struct_fields__ if given.get(name) is not None}
    for name, value in values.items():
        try:
            msgspec.json.encode(value)
        except UnicodeEncodeError:
            raise RequestError(name, SURROGATE + _place_of_surrogate(name, value)) from None
        except RecursionError:
            raise RequestError(name, "is nested too deeply") from None
    return read_value("", values, schema)


def read_value(field: str, value: Any, kind: Any) -> Any:
    """Takes a number or a truth value in any type that loses nothing: 2.0 and "2" are 2, and 0 and "no" are false."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        if (mended := _mend(value, str(error))) is not None:
            return read_value(field, mended, kind)
        inner, problem = explain(error)
        if field and inner and f" at {inner}" not in problem:  # say which part of the field it is
            problem = f"{inner} {problem}" if problem == "is required" else f"{problem} at {inner}"
        raise RequestError(field or inner, problem) from None
    except UnicodeEncodeError:
        raise RequestError(field, SURROGATE) from None


def _mend(value: Any, mismatch: str) -> Any:
    """Converts what Pydantic does and msgspec does not: a truth value in other words, or one given for a number."""
    if not (match := MISMATCH.fullmatch(mismatch)):
        return None
    wanted, given, path = match.groups()
    if wanted != "bool" and path.endswith("_tokens"):  # `false` may mean no limit, and must not become 0
        return None

    def mend(part: Any, names: list[str]) -> Any:
        if not names:
            return TRUTHS.get(str(part).lower()) if wanted == "bool" else int(part) if given == "bool" else None
        mended = mend(part[names[0]], names[1:])
        return None if mended is None else part | {names[0]: mended}

    return mend(value, path.split(".")[1:])


def _place_of_surrogate(name: str, value: Any) -> str:
    for index, item in enumerate(value if isinstance(value, list) else ()):
        try:
            msgspec.json.encode(item)
        except UnicodeEncodeError:
            return f", at {name}[{index}]"
    return ""


@contextmanager
def in_batch(index: int | None) -> Iterator[None]:
    """Makes a refusal say which item of a batch is at fault. `None` stands for a request that is no batch."""
    try:
        yield
    except RequestError as error:
        error.batch_index = index
        raise


def refuse_unknown(given: Iterable[str], known: Iterable[str], kind: str) -> None:
    for name in given:
        if name not in known:
            shown = ascii(str(name)[:MAX_NAME_CHARACTERS]).strip("'")
            raise RequestError(shown, f"is not a {kind}{suggest(shown, known)}")


def refuse_unsupported(given: dict[str, Any], features: dict[str, str]) -> None:
    """Refuses fields that ask for something finback lacks. Clients often send them empty, which asks for nothing."""
    for name, feature in features.items():
        if given.get(name):
            raise RequestError(name, f"finback does not support {feature}")


def check_token_ids(field: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise _outside(field, extreme, vocab_size)


def pack_token_ids(field: str, given: Any, vocab_size: int) -> "array[int]":
    """`given` has been read as an id or a list of ids, or as a list of either."""
    with suppress(TypeError, OverflowError):  # from what is no flat list, and from a negative id
        if _largest(packed := array("I", given)) < vocab_size:
            return packed
    token_ids = read_value(field, given, list[int])
    raise _outside(field, min(token_ids) if min(token_ids) < 0 else max(token_ids), vocab_size)


def _largest(token_ids: "array[int]") -> int:
    if len(token_ids) < MANY_IDS:
        return max(token_ids, default=0)
    import numpy as np  # only here, as it would slow the start of every tokenizer process

    return int(np.frombuffer(token_ids, np.uint32).max())


def _outside(field: str, token_id: int, vocab_size: int) -> RequestError:
    return RequestError(field, f"token id {token_id} is outside the vocabulary, 0 to {vocab_size - 1}")
