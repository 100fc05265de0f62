"""The tensors that a checkpoint may hold and a rank not read."""

import re
from collections import Counter
from collections.abc import Iterable

from finback.config import Config
from finback.models.family import package_of

_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


def unexpected_names(config: Config, stored: Iterable[str], read: set[str]) -> list[str]:
    """Those that this rank does not read, that are not skipped on purpose and that are not another rank's experts."""
    skipped = re.compile("|".join(package_of(config).skipped_patterns(config).values()) or "(?!)")
    num_held = Counter(_EXPERT.sub("", name) for name in read)

    def is_held_elsewhere(name: str) -> bool:
        expert = _EXPERT.search(name)
        return expert is not None and int(expert[0]) < config.ep_size * num_held[_EXPERT.sub("", name)]

    return sorted(name for name in stored if not (name in read or skipped.match(name) or is_held_elsewhere(name)))
