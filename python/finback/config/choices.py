"""What a server records for trainers: each token's experts, and the entries that its indexers selected."""

from typing import NamedTuple

from finback.config.server import Config
from finback.errors import StartupError

V4_INDEXED_RATIO = 4


class ChoiceShape(NamedTuple):
    """A token has a row of experts for each layer, and a row of entries for each layer with an indexer."""

    num_layers: int
    num_chosen: int  # 0 unless experts are recorded
    indexed_layers: tuple[int, ...]  # none unless entries are recorded
    index_topk: int
    first_tail_layer: int  # under decoder replay, tokens below a request's floor reach no layer from here on

    @classmethod
    def of(cls, config: Config) -> "ChoiceShape | None":
        if not (config.enable_return_routed_experts or config.enable_return_indexer_topk):
            return None
        settings = config.model.settings
        layers = range(settings["num_hidden_layers"])
        indexed = list(layers)
        if config.model.family == "deepseek_v41":
            indexed = [layer for layer in layers if layer in settings["index_source_layer_ids"]]
        elif config.model.family == "deepseek_v4":
            indexed = [layer for layer in layers if settings["compress_ratios"][layer] == V4_INDEXED_RATIO]
        sources = [layer for layer in layers if layer in settings.get("kv_source_layer_ids", ())]
        return cls(
            num_layers=len(layers),
            num_chosen=settings["num_experts_per_tok"] if config.enable_return_routed_experts else 0,
            indexed_layers=tuple(indexed) if config.enable_return_indexer_topk else (),
            index_topk=settings.get("index_topk", 0),
            first_tail_layer=max(sources, default=0),
        )


def check_choices(config: Config) -> None:
    for flag, is_given, needed in (
        ("--enable-return-routed-experts", config.enable_return_routed_experts, "num_experts_per_tok"),
        ("--enable-return-indexer-topk", config.enable_return_indexer_topk, "index_topk"),
    ):
        if is_given and not config.model.settings.get(needed):
            raise StartupError(f"{flag} has nothing to record in a model whose config has no {needed}; remove it")
        if is_given and config.pp_size > 1:
            raise StartupError(f"finback does not support {flag} with --pp-size {config.pp_size}; remove one")
