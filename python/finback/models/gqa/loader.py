"""Builds the decoder from the tensor names that transformers writes."""

from dataclasses import replace

import torch
from torch import Tensor

from finback.config import Config
from finback.models.embedding import VocabParallelEmbedding
from finback.models.gqa.config import GqaConfig, read_hf_config
from finback.models.gqa.decoder import Attention, Decoder, DenseMlp, ExpertMlp, HeldExperts, Layer, Linear
from finback.models.gqa.rope import read_rope
from finback.models.weight_loader import WeightLoader
from finback.models.weights import Stored, Weights
from finback.parallel.exchange import make_exchange
from finback.parallel.groups import ALONE, Ranks, Share
from finback_kernels.elementwise.gqa_layer import HeadNorms

# Where a layer's router can be. Its first component is also the parent of the experts.
_ROUTERS = (
    "mlp.gate.weight",
    "block_sparse_moe.gate.weight",
    "block_sparse_moe.router.layer.weight",
    "block_sparse_moe.router.weight",
)
# Gate-up and down tensors that hold all the experts.
_STACKED_EXPERTS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
# Otherwise each expert has a gate, an up and a down tensor, whose names go with their parent's.
_SEPARATE_EXPERTS = {"mlp": ("gate_proj", "up_proj", "down_proj"), "block_sparse_moe": ("w1", "w3", "w2")}


def load(config: Config, weights: Weights, device: torch.device, ranks: Ranks = ALONE) -> Decoder:
    hf_config = read_hf_config(config)
    rope = read_rope(config.model.settings, hf_config, device)
    root = WeightLoader.open(config, weights, device, ranks)
    embedding, head = _embedding_and_head(root, hf_config, config)
    layers = tuple(
        _layer(root.below(f"model.layers.{index}"), hf_config, hf_config.has_experts(index))
        for index in range(hf_config.num_hidden_layers)
    )
    norm = root.gain("model.norm.weight", hf_config.hidden_size)
    num_kv_heads = ranks.attention.share.block(hf_config.num_kv_heads)
    return Decoder(hf_config, root.dtype, embedding, rope, layers, norm, head, num_kv_heads)


def _holds(loader: WeightLoader, name: str) -> bool:
    return loader.prefix + name in loader.weights


def _for_plain_linear(weight: Tensor) -> Tensor:
    """The twin would otherwise widen the weight at every call."""
    return weight.float() if weight.is_cpu else weight


def _embedding_and_head(
    root: WeightLoader, hf_config: GqaConfig, config: Config
) -> tuple[VocabParallelEmbedding, VocabParallelEmbedding]:
    """A tied checkpoint may store a head all the same. If that one differs it is the head, as in transformers."""
    shape, tied = (hf_config.vocab_size, hf_config.hidden_size), hf_config.tie_word_embeddings
    embedding = VocabParallelEmbedding.load(root, "model.embed_tokens.weight", *shape)
    if not tied or (config.load_format != "dummy" and _holds(root, "lm_head.weight")):
        head = VocabParallelEmbedding.load(root, "lm_head.weight", *shape)
        if not tied or not head.weight.equal(embedding.weight):
            return embedding, replace(head, weight=_for_plain_linear(head.weight))
    shared = replace(embedding, weight=_for_plain_linear(embedding.weight))
    return shared, shared


def _layer(layer: WeightLoader, hf_config: GqaConfig, has_experts: bool) -> Layer:
    return Layer(
        attention_norm=layer.gain("input_layernorm.weight", hf_config.hidden_size),
        attention=_attention(layer.below("self_attn"), hf_config),
        mlp_norm=layer.gain("post_attention_layernorm.weight", hf_config.hidden_size),
        mlp=_expert_mlp(layer, hf_config) if has_experts else _dense_mlp(layer.below("mlp"), hf_config),
    )


def _inward(loader: WeightLoader, parts: dict[str, tuple[int, Share]], num_inputs: int, biased: bool) -> Linear:
    """Joins the named projections of one input, given their numbers of outputs and this rank's share of those."""
    own = [(name, size, loader.split(share)) for name, (size, share) in parts.items()]
    weight = torch.cat([rows.values(f"{name}.weight", size, num_inputs) for name, size, rows in own])
    if not biased:
        return Linear(weight, None)
    biases = [rows.float32(f"{name}.bias", size, stored=Stored.BIAS) for name, size, rows in own]
    return Linear(weight, torch.cat(biases).to(weight.dtype))


def _outward(loader: WeightLoader, name: str, num_outputs: int, num_inputs: int, biased: bool) -> Linear:
    """A projection of this rank's share of the inputs. The ranks' results are summed, so one alone adds the bias."""
    group = loader.ranks.attention
    weight = loader.split(group.share, axis=1).values(f"{name}.weight", num_outputs, num_inputs)
    if not biased or group.rank:
        return Linear(weight, None)
    return Linear(weight, loader.float32(f"{name}.bias", num_outputs, stored=Stored.BIAS).to(weight.dtype))


def _attention(loader: WeightLoader, hf_config: GqaConfig) -> Attention:
    width, head_size, biased = hf_config.hidden_size, hf_config.head_size, hf_config.attention_bias
    group = loader.ranks.attention
    num_kv_shares = min(group.size, hf_config.num_kv_heads)  # with more ranks than KV heads, neighbours hold the same
    queries = (hf_config.num_attention_heads * head_size, group.share)
    keys = (hf_config.num_kv_heads * head_size, Share(group.rank * num_kv_shares // group.size, num_kv_shares))
    norms = None
    if hf_config.head_norms:
        query, key = loader.gain("q_norm.weight", head_size), loader.gain("k_norm.weight", head_size)
        norms = HeadNorms(query, key, hf_config.rms_norm_eps)
    return Attention(
        qkv=_inward(loader, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, biased),
        norms=norms,
        out=_outward(loader, "o_proj", width, queries[0], biased),
        scale=hf_config.attention_scale,
        group=group,
    )


def _dense_mlp(loader: WeightLoader, hf_config: GqaConfig) -> DenseMlp:
    width, size, biased = hf_config.hidden_size, hf_config.intermediate_size, hf_config.mlp_bias
    group = loader.ranks.attention
    return DenseMlp(
        gate_up=_inward(loader, dict.fromkeys(("gate_proj", "up_proj"), (size, group.share)), width, biased),
        down=_outward(loader, "down_proj", width, size, biased),
        group=group,
    )


def _expert_mlp(layer: WeightLoader, hf_config: GqaConfig) -> ExpertMlp:
    name = next((name for name in _ROUTERS if _holds(layer, name)), _ROUTERS[0])
    router = _for_plain_linear(layer.values(name, hf_config.num_local_experts, hf_config.hidden_size))
    parent = name.partition(".")[0]
    experts = _experts(layer.below(parent), hf_config, _SEPARATE_EXPERTS[parent])
    exchange = make_exchange(layer.ranks, experts, hf_config.num_local_experts)
    return ExpertMlp(router, exchange, hf_config.num_experts_per_tok, hf_config.norm_topk_prob, layer.ranks.attention)


def _stacked_gate_up(loader: WeightLoader, name: str, shape: tuple[int, ...], share: Share) -> Tensor:
    """A share of the gates above the same share of the up projections."""
    if share.size == 1:
        return loader.values(name, *shape)
    halves = (Share(half * share.size + share.number, 2 * share.size) for half in (0, 1))
    return torch.cat([loader.split(half, axis=1).values(name, *shape) for half in halves], 1)


def _experts(loader: WeightLoader, hf_config: GqaConfig, separate_names: tuple[str, ...]) -> HeldExperts:
    count, size, width = hf_config.num_local_experts, hf_config.expert_size, hf_config.hidden_size
    held, share = loader.ranks.experts, loader.ranks.expert_width
    for gate_up_name, down_name in _STACKED_EXPERTS:
        if _holds(loader, gate_up_name) or _holds(loader, down_name):
            own = loader.split(held)
            gate_up = _stacked_gate_up(own, gate_up_name, (count, 2 * size, width), share)
            return HeldExperts(gate_up, own.split(share, axis=2).values(down_name, count, width, size))
    gate_up = torch.empty(held.block(count), 2 * share.block(size), width, dtype=loader.dtype, device=loader.device)
    down = gate_up.new_empty(held.block(count), width, share.block(size))
    *inward, outward = separate_names
    experts = [f"experts.{expert}" for expert in range(count)[held.span(count)]]
    for name, half in zip(inward, gate_up.chunk(2, 1), strict=True):
        _read_each(half, loader.split(share), [f"{expert}.{name}" for expert in experts], size, width)
    _read_each(down, loader.split(share, axis=1), [f"{expert}.{outward}" for expert in experts], width, size)
    return HeldExperts(gate_up, down)


def _read_each(stacked: Tensor, loader: WeightLoader, names: list[str], *shape: int) -> None:
    places = dict(zip(names, stacked, strict=True))
    loader.each(lambda name: places[name].copy_(loader.values(f"{name}.weight", *shape)), names)
