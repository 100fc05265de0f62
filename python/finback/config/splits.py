"""Turns both generations of SGLang's parallel flags into a layout, and refuses one that does not divide the model."""

from typing import Any, NamedTuple

from finback.config.flags import ServerArgs
from finback.config.model import ModelConfig
from finback.errors import StartupError

BLOCK = 32  # DeepSeek's weights have a scale for this many inputs, so an input is split in whole blocks


class Sizes(NamedTuple):
    tp_size: int
    attn_dp_size: int
    ep_size: int
    dp_size: int


class Splits(NamedTuple):
    """What each kind of parallelism deals out, by description."""

    attention: dict[str, int]  # among the ranks of an attention group
    experts: dict[str, int]  # in `ep_size` shares
    expert_width: dict[str, int]  # among the ranks that hold the same experts
    num_kv_heads: int = 0  # dealt out in an attention group, or each held by several of its ranks

    def misfit(self, sizes: Sizes) -> str | None:
        ways = sizes.tp_size // sizes.attn_dp_size, sizes.ep_size, sizes.tp_size // sizes.ep_size
        if sizes.ep_size > 1 and not self.experts:
            return "it has no experts"
        for counts, num_ways in zip((self.attention, self.experts, self.expert_width), ways, strict=True):
            for what, count in counts.items():
                if count % num_ways:
                    return f"its {count} {what} cannot be split {num_ways} ways"
        if self.num_kv_heads % ways[0] and ways[0] % self.num_kv_heads:
            return f"its {self.num_kv_heads} KV heads cannot be split {ways[0]} ways"
        return None


def resolve_sizes(flags: ServerArgs, model: ModelConfig) -> Sizes:
    sizes = _read_sizes(flags)
    for flag, size in (("--attn-dp-size", sizes.attn_dp_size), ("--ep-size", sizes.ep_size)):
        if sizes.tp_size % size:
            raise StartupError(
                f"{flag} {size} does not divide --tp-size {sizes.tp_size}; use {_either(_divisors(sizes.tp_size))}, "
                f"or a --tp-size that is a multiple of {size}"
            )
    _check_nodes(flags, sizes.dp_size * flags.pp_size * sizes.tp_size)
    if model.traits.is_deepseek:
        splits = _deepseek_splits(model.settings, flags.ep_num_redundant_experts)
    else:
        splits = _gqa_splits(model.settings)
    if misfit := splits.misfit(sizes):
        raise StartupError(
            f"--tp-size {sizes.tp_size} --attn-dp-size {sizes.attn_dp_size} --ep-size {sizes.ep_size} does not divide "
            f"the model: {misfit}; use {_remedies(splits, sizes, _ep_follows_tp(flags))}"
        )
    return sizes


def _read_sizes(flags: ServerArgs) -> Sizes:
    attn_dp_size, dp_size = flags.attn_dp_size, flags.dp_size
    if flags.enable_dp_attention and dp_size > 1:
        if attn_dp_size not in (1, dp_size):
            raise StartupError(
                f"--dp-size {dp_size} --enable-dp-attention means --attn-dp-size {dp_size}, not {attn_dp_size}; "
                "remove --enable-dp-attention to have replicas"
            )
        attn_dp_size, dp_size = dp_size, 1
    ep_size = flags.tp_size if _ep_follows_tp(flags) else flags.ep_size
    return Sizes(flags.tp_size, attn_dp_size, ep_size, dp_size)


def _ep_follows_tp(flags: ServerArgs) -> bool:
    return flags.moe_a2a_backend == "megamoe" or flags.enable_ep_moe


def _check_nodes(flags: ServerArgs, num_ranks: int) -> None:
    if flags.node_rank >= flags.nnodes:
        raise StartupError(f"--node-rank {flags.node_rank} is not below --nnodes {flags.nnodes}; nodes count from 0")
    if num_ranks % flags.nnodes:
        raise StartupError(
            f"--nnodes {flags.nnodes} does not divide the {num_ranks} ranks of --tp-size times --dp-size "
            f"times --pp-size; use {_either(_divisors(num_ranks))}"
        )
    host, _, port = (flags.dist_init_addr or "").rpartition(":")
    if flags.nnodes > 1 and not (host.strip("[]") and "/" not in host and port.isdecimal() and 0 < int(port) < 65535):
        raise StartupError(
            f"--nnodes {flags.nnodes} needs --dist-init-addr HOST:PORT, with node 0's address and a port below 65535"
        )


def _deepseek_splits(settings: dict[str, Any], num_redundant: int) -> Splits:
    """The vocabulary and Engram's rows are padded, and a shared expert that does not divide is replicated."""
    heads, blocks = _size(settings, "num_attention_heads"), f"blocks of {BLOCK} in"
    attention = {"attention heads": heads, "output groups": _size(settings, "o_groups")}
    attention[f"{blocks} the heads' values"] = heads * _size(settings, "v_head_dim") // BLOCK
    if _size(settings, "first_k_dense_replace"):
        attention[f"{blocks} a dense layer's width"] = _size(settings, "intermediate_size") // BLOCK
    width = {f"{blocks} an expert's width": _size(settings, "moe_intermediate_size") // BLOCK}
    experts = "experts and redundant ones" if num_redundant else "experts"
    return Splits(attention, {experts: _size(settings, "n_routed_experts") + num_redundant}, width)


def _gqa_splits(settings: dict[str, Any]) -> Splits:
    attention = {"attention heads": _size(settings, "num_attention_heads")}
    num_kv_heads = _size(settings, "num_key_value_heads")
    num_experts = _size(settings, "num_experts") or _size(settings, "num_local_experts")
    if not num_experts or settings.get("mlp_only_layers") or _size(settings, "decoder_sparse_step") > 1:
        attention["channels of a dense layer"] = _size(settings, "intermediate_size")
    if not num_experts:
        return Splits(attention, {}, {}, num_kv_heads)
    width = _size(settings, "moe_intermediate_size") or _size(settings, "intermediate_size")
    return Splits(attention, {"experts": num_experts}, {"channels of an expert": width}, num_kv_heads)


def _size(settings: dict[str, Any], key: str) -> int:
    """0, which anything divides, if there is no such size. The worker says what is wrong with a bad one."""
    value = settings.get(key)
    return value if isinstance(value, int) and value > 0 else 0


def _remedies(splits: Splits, sizes: Sizes, ep_follows_tp: bool) -> str:
    """The other TP sizes that work, and the groupings that work at this one."""
    tp_size, attn_dp_size, ep_size, _ = sizes
    tp_sizes = [
        size
        for size in range(attn_dp_size, max(16, 2 * tp_size) + 1, attn_dp_size)
        if (ep_follows_tp or size % ep_size == 0)
        and not splits.misfit(sizes._replace(tp_size=size, ep_size=size if ep_follows_tp else ep_size))
    ]
    groupings = [
        (groups, shares)
        for groups in _divisors(tp_size)
        for shares in ([tp_size] if ep_follows_tp else _divisors(tp_size))
        if not splits.misfit(sizes._replace(attn_dp_size=groups, ep_size=shares))
    ]
    remedies = [f"--tp-size {_either(tp_sizes)}"] if tp_sizes else []
    if groupings:
        groups, shares = (_either(sorted(set(column))) for column in zip(*groupings, strict=True))
        remedies.append(f"--tp-size {tp_size} with --attn-dp-size {groups} and --ep-size {shares}")
    return ", or ".join(remedies) or "--tp-size 1 --attn-dp-size 1 --ep-size 1, with --dp-size for more GPUs"


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _either(numbers: list[int]) -> str:
    *others, last = map(str, numbers)
    return f"{', '.join(others)} or {last}" if others else last
