"""Builds the decoder from the tensor names that transformers writes."""

from dataclasses import replace

import torch
from torch import Tensor

from finback.config import Config
from finback.models.gqa.decoder import Attention, Decoder, DenseMlp, ExpertMlp, HeldExperts, Layer, Linear
from finback.models.gqa.geometry import Geometry, read_geometry
from finback.models.gqa.rope import read_rope
from finback.models.tensors import Tensors
from finback.models.vocabulary import Vocabulary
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
    geometry = read_geometry(config)
    rope = read_rope(config.model.settings, geometry, device)
    root = Tensors.open(config, weights, device, ranks)
    embedding, head = _embedding_and_head(root, geometry, config)
    layers = tuple(
        _layer(root.below(f"model.layers.{index}"), geometry, geometry.has_experts(index))
        for index in range(geometry.num_hidden_layers)
    )
    norm = root.gain("model.norm.weight", geometry.hidden_size)
    num_kv_heads = ranks.attention.share.block(geometry.num_kv_heads)
    return Decoder(geometry, root.dtype, embedding, rope, layers, norm, head, num_kv_heads)


def _holds(tensors: Tensors, name: str) -> bool:
    return tensors.prefix + name in tensors.weights


def _for_plain_linear(weight: Tensor) -> Tensor:
    """The twin would otherwise widen the weight at every call."""
    return weight.float() if weight.is_cpu else weight


def _embedding_and_head(root: Tensors, geometry: Geometry, config: Config) -> tuple[Vocabulary, Vocabulary]:
    """A tied checkpoint may store a head all the same. If that one differs it is the head, as in transformers."""
    shape, tied = (geometry.vocab_size, geometry.hidden_size), geometry.tie_word_embeddings
    embedding = Vocabulary.load(root, "model.embed_tokens.weight", *shape)
    if not tied or (config.load_format != "dummy" and _holds(root, "lm_head.weight")):
        head = Vocabulary.load(root, "lm_head.weight", *shape)
        if not tied or not head.weight.equal(embedding.weight):
            return embedding, replace(head, weight=_for_plain_linear(head.weight))
    shared = replace(embedding, weight=_for_plain_linear(embedding.weight))
    return shared, shared


def _layer(layer: Tensors, geometry: Geometry, has_experts: bool) -> Layer:
    return Layer(
        attention_norm=layer.gain("input_layernorm.weight", geometry.hidden_size),
        attention=_attention(layer.below("self_attn"), geometry),
        mlp_norm=layer.gain("post_attention_layernorm.weight", geometry.hidden_size),
        mlp=_expert_mlp(layer, geometry) if has_experts else _dense_mlp(layer.below("mlp"), geometry),
    )


def _inward(tensors: Tensors, parts: dict[str, tuple[int, Share]], num_inputs: int, biased: bool) -> Linear:
    """Joins the named projections of one input, given their numbers of outputs and this rank's share of those."""
    own = [(name, size, tensors.split(share)) for name, (size, share) in parts.items()]
    weight = torch.cat([rows.values(f"{name}.weight", size, num_inputs) for name, size, rows in own])
    if not biased:
        return Linear(weight, None)
    biases = [rows.float32(f"{name}.bias", size, stored=Stored.BIAS) for name, size, rows in own]
    return Linear(weight, torch.cat(biases).to(weight.dtype))


def _outward(tensors: Tensors, name: str, num_outputs: int, num_inputs: int, biased: bool) -> Linear:
    """A projection of this rank's share of the inputs. The ranks' results are summed, so one alone adds the bias."""
    group = tensors.ranks.attention
    weight = tensors.split(group.share, axis=1).values(f"{name}.weight", num_outputs, num_inputs)
    if not biased or group.rank:
        return Linear(weight, None)
    return Linear(weight, tensors.float32(f"{name}.bias", num_outputs, stored=Stored.BIAS).to(weight.dtype))


def _attention(tensors: Tensors, geometry: Geometry) -> Attention:
    width, head_size, biased = geometry.hidden_size, geometry.head_size, geometry.attention_bias
    group = tensors.ranks.attention
    num_kv_shares = min(group.size, geometry.num_kv_heads)  # with more ranks than KV heads, neighbours hold the same
    queries = (geometry.num_attention_heads * head_size, group.share)
    keys = (geometry.num_kv_heads * head_size, Share(group.rank * num_kv_shares // group.size, num_kv_shares))
    norms = None
    if geometry.head_norms:
        query, key = tensors.gain("q_norm.weight", head_size), tensors.gain("k_norm.weight", head_size)
        norms = HeadNorms(query, key, geometry.rms_norm_eps)
    return Attention(
        qkv=_inward(tensors, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, biased),
        norms=norms,
        out=_outward(tensors, "o_proj", width, queries[0], biased),
        scale=geometry.attention_scale,
        group=group,
    )


def _dense_mlp(tensors: Tensors, geometry: Geometry) -> DenseMlp:
    width, size, biased = geometry.hidden_size, geometry.intermediate_size, geometry.mlp_bias
    group = tensors.ranks.attention
    return DenseMlp(
        gate_up=_inward(tensors, dict.fromkeys(("gate_proj", "up_proj"), (size, group.share)), width, biased),
        down=_outward(tensors, "down_proj", width, size, biased),
        group=group,
    )


def _expert_mlp(layer: Tensors, geometry: Geometry) -> ExpertMlp:
    name = next((name for name in _ROUTERS if _holds(layer, name)), _ROUTERS[0])
    router = _for_plain_linear(layer.values(name, geometry.num_local_experts, geometry.hidden_size))
    parent = name.partition(".")[0]
    experts = _experts(layer.below(parent), geometry, _SEPARATE_EXPERTS[parent])
    exchange = make_exchange(layer.ranks, experts, geometry.num_local_experts)
    return ExpertMlp(router, exchange, geometry.num_experts_per_tok, geometry.norm_topk_prob, layer.ranks.attention)


def _stacked_gate_up(tensors: Tensors, name: str, shape: tuple[int, ...], share: Share) -> Tensor:
    """A share of the gates above the same share of the up projections."""
    if share.size == 1:
        return tensors.values(name, *shape)
    halves = (Share(half * share.size + share.number, 2 * share.size) for half in (0, 1))
    return torch.cat([tensors.split(half, axis=1).values(name, *shape) for half in halves], 1)


def _experts(tensors: Tensors, geometry: Geometry, separate_names: tuple[str, ...]) -> HeldExperts:
    count, size, width = geometry.num_local_experts, geometry.expert_size, geometry.hidden_size
    held, share = tensors.ranks.experts, tensors.ranks.expert_width
    for gate_up_name, down_name in _STACKED_EXPERTS:
        if _holds(tensors, gate_up_name) or _holds(tensors, down_name):
            own = tensors.split(held)
            gate_up = _stacked_gate_up(own, gate_up_name, (count, 2 * size, width), share)
            return HeldExperts(gate_up, own.split(share, axis=2).values(down_name, count, width, size))
    gate_up = torch.empty(held.block(count), 2 * share.block(size), width, dtype=tensors.dtype, device=tensors.device)
    down = gate_up.new_empty(held.block(count), width, share.block(size))
    *inward, outward = separate_names
    experts = [f"experts.{expert}" for expert in range(count)[held.span(count)]]
    for name, half in zip(inward, gate_up.chunk(2, 1), strict=True):
        _read_each(half, tensors.split(share), [f"{expert}.{name}" for expert in experts], size, width)
    _read_each(down, tensors.split(share, axis=1), [f"{expert}.{outward}" for expert in experts], width, size)
    return HeldExperts(gate_up, down)


def _read_each(stacked: Tensor, tensors: Tensors, names: list[str], *shape: int) -> None:
    places = dict(zip(names, stacked, strict=True))
    tensors.each(lambda name: places[name].copy_(tensors.values(f"{name}.weight", *shape)), names)
