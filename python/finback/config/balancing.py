"""Refuses the flags for balancing experts where they could do nothing."""

from finback.config.server import Config
from finback.errors import StartupError


def check_balancing(config: Config) -> None:
    if not config.places_experts:
        return
    flags = "--enable-eplb, --ep-num-redundant-experts, --init-expert-location and the reports of expert loads"
    if not config.model.traits.is_deepseek:
        raise StartupError(f"{flags} serve DeepSeek's models alone, not {config.model.architecture}; remove them")
    if config.ep_size == 1:
        raise StartupError(f"{flags} need experts on several ranks; pass --ep-size, or --moe-a2a-backend megamoe")
    num_experts = config.model.settings.get("n_routed_experts")
    if isinstance(num_experts, int) and config.ep_num_redundant_experts > (most := num_experts * (config.ep_size - 1)):
        raise StartupError(f"--ep-num-redundant-experts is at most {most}, with which every rank has every expert")
