"""The tensors that a checkpoint may hold and a rank not read."""

import re
from collections import Counter
from collections.abc import Callable, Collection

from finback.config import Config
from finback.models.family import package_of

_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9][0-9]{0,8})(?=\.)")


def unexpected_filter(config: Config, read: Collection[str]) -> Callable[[str], bool]:
    """True of a name that this rank does not read, that is not skipped on purpose and is not another rank's expert."""
    skipped = re.compile("|".join(package_of(config).skipped_patterns(config).values()) or "(?!)")
    num_held = Counter(_EXPERT.sub("", name) for name in read)

    def is_held_elsewhere(name: str) -> bool:
        expert = _EXPERT.search(name)
        return expert is not None and int(expert[0]) < config.ep_size * num_held[_EXPERT.sub("", name)]

    return lambda name: not (name in read or skipped.match(name) or is_held_elsewhere(name))
