"""Checks flags given by name, whether they came from the command line, from a file or from `Engine`."""

import logging
from typing import Any

import msgspec

from finback.config.compatibility import OTHER_SPELLINGS, SUBSTITUTES, find_sglang_flag
from finback.config.flags import SECRETS, ServerArgs
from finback.config.names import Declaration, declarations, names_by_spelling, spelling, unknown_flag
from finback.config.values import explain, parse_json, to_plain
from finback.errors import StartupError

logger = logging.getLogger(__name__)

TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
OFF_VALUES = ("false", "no", "off", "none", "null", "0", "0.0", "", "[]", "{}")
LOSSY = "lower values would change the output's distribution"
# With a drafter these must be 1, for this reason.
ONLY_ONE = {
    "speculative_eagle_topk": "drafts are a chain, not a tree",
    "speculative_accept_threshold_single": LOSSY,
    "speculative_accept_threshold_acc": LOSSY,
}


def parse_flags(given: dict[str, Any]) -> ServerArgs:
    """Takes snake-case names, with values as typed or as Python objects, and names all that it refuses at once.

    `None` stands for the default. A `StartupError` in place of a value is a refusal that a reader has already found.
    """
    names, values, problems = names_by_spelling() | OTHER_SPELLINGS, {}, []
    for spelled, value in given.items():
        name = names.get(spelled, spelled)
        try:
            if isinstance(value, StartupError):
                raise value
            if value is not None and name in declarations():
                values[name] = _read_value(declarations()[name], value)
            elif value is not None:
                _pass_over(name, value)
        except StartupError as error:
            problems.append(str(error))
    if values.get("speculative_algorithm"):
        wrong = ((name, reason) for name, reason in ONLY_ONE.items() if values.get(name, 1) != 1)
        problems += [_unsupported(name, f"{values[name]:g}", f"1, since {reason}") for name, reason in wrong]
    if problems:
        listed = " ".join(f"({number}) {problem}" for number, problem in enumerate(problems, 1))
        raise StartupError(problems[0] if len(problems) == 1 else f"{len(problems)} flags are refused: {listed}")
    if values.get("enable_deepep_moe"):
        values["moe_a2a_backend"] = _read_value(declarations()["moe_a2a_backend"], "deepep")
    return ServerArgs(**values)


def read_truth(name: str, value: Any) -> bool:
    if (truth := TRUTHS.get(str(value).strip().lower())) is None:
        raise StartupError(f"{spelling(name)} must be true or false")
    return truth


def _unsupported(name: str, value: Any, remedy: str) -> str:
    return f"finback does not support {spelling(name)} {value}; use {remedy}"


def _pass_over(name: str, value: Any) -> None:
    """Raises unless it is a flag of SGLang's that is harmless or says "off"."""
    if (flag := find_sglang_flag(name)) is None:
        raise unknown_flag(spelling(name))
    if value is False:
        return
    if flag.lacking and str(value).lower() not in (flag.off_value, *OFF_VALUES):
        if flag.off_value:
            raise StartupError(_unsupported(name, value, f"{flag.off_value}, since it has no {flag.lacking}"))
        raise StartupError(f"finback does not support {spelling(name)}; it has no {flag.lacking}, so remove the flag")
    logger.info("%s changes nothing in finback", spelling(name))


def _read_value(flag: Declaration, value: Any) -> Any:
    if flag.name in SECRETS and not isinstance(value, str):  # the other errors would show the value
        raise StartupError(f"{spelling(flag.name)} must be text")
    if flag.is_switch:
        return read_truth(flag.name, value)
    if flag.choices:
        return _read_choice(flag, value)
    try:
        plain = parse_json(value) if flag.takes_json and isinstance(value, str) else to_plain(value)
        return getattr(msgspec.convert({flag.name: plain}, ServerArgs, strict=False), flag.name)
    except msgspec.ValidationError as error:
        raise StartupError(f"{spelling(flag.name)} cannot be {value}: {explain(error)[1]}") from None
    except (ValueError, TypeError) as error:
        raise StartupError(f"{spelling(flag.name)} cannot be {value!r}: it is not valid JSON ({error})") from None


def _read_choice(flag: Declaration, value: Any) -> str | None:
    choice = str(value).lower().removeprefix("torch.")
    if substitute := SUBSTITUTES.get((flag.name, choice)):
        logger.info("%s %s runs as %s in finback", spelling(flag.name), value, substitute)
        return substitute
    if choice in flag.choices:
        return choice
    if choice == "none" and flag.default is None:
        return None
    raise StartupError(_unsupported(flag.name, value, ", ".join(flag.choices)))
