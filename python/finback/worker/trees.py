"""Names the parts of a model, or of an op's arguments."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

Leaf = TypeVar("Leaf")


def fields_of(value: Any) -> dict[str, Any]:
    """The named parts of a dict, tuple or dataclass."""
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", map(str, range(len(value)))), value, strict=True))
    return vars(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else {}


def named(kind: type[Leaf], tree: Any, path: str = "") -> Iterator[tuple[str, Leaf]]:
    """Each instance of `kind` in a tree, with a path such as `layers.3.attention.heads.query`."""
    if isinstance(tree, kind):
        yield path, tree
        return
    for field, part in fields_of(tree).items():
        yield from named(kind, part, f"{path}.{field}" if path else str(field))
