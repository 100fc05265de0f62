"""The tensors that a checkpoint may hold and a rank not read."""

import re
from collections import Counter
from collections.abc import Callable, Collection

from finback.config import Config
from finback.config.layout import PipelineStage
from finback.models.family import package_of

_EXPERT = re.compile(r"(?<=\.experts\.)(0|[1-9][0-9]{0,8})(?=\.)")
_LAYER = re.compile(r"(?:model\.)?layers\.(0|[1-9][0-9]{0,8})\.")
_BELOW_THE_LAYERS = re.compile(r"embed\.|model\.embed_tokens\.|vision\.|aligner\.|image_")


def unexpected_filter(config: Config, read: Collection[str], pp_rank: int = 0) -> Callable[[str], bool]:
    """True of a name that this rank does not read, that is not skipped on purpose and is not another rank's expert.

    Each pipeline stage judges the names of its own part of the model.
    """
    stage = PipelineStage.of(config, pp_rank)
    skipped = re.compile("|".join(package_of(config).skipped_patterns(config).values()) or "(?!)")
    num_held = Counter(_EXPERT.sub("", name) for name in read)

    def is_of_stage(name: str) -> bool:
        if (layer := _LAYER.match(name)) and int(layer[1]) < config.model.settings["num_hidden_layers"]:
            return int(layer[1]) in stage.layers
        return stage.is_first if _BELOW_THE_LAYERS.match(name) else stage.is_last

    def is_held_elsewhere(name: str) -> bool:
        expert = _EXPERT.search(name)
        return expert is not None and int(expert[0]) < config.ep_size * num_held[_EXPERT.sub("", name)]

    return lambda name: not (name in read or skipped.match(name) or is_held_elsewhere(name)) and is_of_stage(name)
