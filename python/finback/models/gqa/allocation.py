"""Allocates the decoder for the tensor names that transformers writes."""

from functools import partial

import torch
from torch import Tensor

from finback.config import Config
from finback.config.layout import PipelineStage
from finback.models.allocator import Allocator
from finback.models.embedding import VocabParallelEmbedding
from finback.models.gqa.config import GqaConfig, read_hf_config
from finback.models.gqa.decoder import Attention, Decoder, DenseMlp, ExpertMlp, HeldExperts, Layer, Linear
from finback.models.gqa.rope import read_rope
from finback.models.weights import Stored
from finback.parallel.exchange import make_exchange
from finback.parallel.groups import Share
from finback_kernels.elementwise.gqa_layer import HeadNorms

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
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


def skipped_patterns(config: Config) -> dict[str, str]:
    patterns = {"computed at start-up": r".*\.rotary_emb\.inv_freq$"}
    if config.attn_tp_size > 1 and any(config.model.settings.get(key) for key in ("attention_bias", "mlp_bias")):
        patterns["added by the group's first rank"] = r".*\.(o_proj|down_proj)\.bias$"
    return patterns


def allocate(config: Config, root: Allocator) -> Decoder:
    hf_config = read_hf_config(config)
    rope = read_rope(config.model.settings, hf_config, root.device)
    stage = PipelineStage.of(config, root.ranks.pipeline.rank)
    embedding, head = _embedding_and_head(root, hf_config, config, stage)
    layers = tuple(
        _layer(root.below(f"model.layers.{index}"), hf_config, hf_config.has_experts(index)) for index in stage.layers
    )
    norm = root.gain("model.norm.weight", hf_config.hidden_size) if stage.is_last else None
    kv_heads = range(hf_config.num_kv_heads)[_kv_share(root, hf_config).span(hf_config.num_kv_heads)]
    return Decoder(hf_config, root.dtype, stage, embedding, rope, layers, norm, head, kv_heads)


def _plain_linear_dtype(allocator: Allocator) -> torch.dtype:
    """The twin would otherwise widen the weight at every call."""
    return torch.float32 if allocator.device.type == "cpu" else allocator.dtype


def _embedding_and_head(
    root: Allocator, hf_config: GqaConfig, config: Config, stage: PipelineStage
) -> tuple[VocabParallelEmbedding | None, VocabParallelEmbedding | None]:
    """A tied checkpoint may store a head all the same, which may differ and then is the head, as in transformers."""
    shape, dtype = (hf_config.vocab_size, hf_config.hidden_size), _plain_linear_dtype(root)

    def own_embedding() -> VocabParallelEmbedding | None:
        return VocabParallelEmbedding.allocate(root, _EMBEDDING, *shape) if stage.is_first else None

    if not stage.is_last:
        return own_embedding(), None
    if not hf_config.tie_word_embeddings:
        return own_embedding(), VocabParallelEmbedding.allocate(root, _HEAD, *shape, dtype=dtype)
    head = VocabParallelEmbedding.allocate(root, _EMBEDDING, *shape, dtype=dtype)
    if config.load_format == "dummy" or not root.holds(_HEAD):
        return head if stage.is_first else None, head
    head.take_from(root, _HEAD)  # after the embedding, which is all that a trainer of tied weights may send
    return own_embedding(), head


def _layer(layer: Allocator, hf_config: GqaConfig, has_experts: bool) -> Layer:
    return Layer(
        attention_norm=layer.gain("input_layernorm.weight", hf_config.hidden_size),
        attention=_attention(layer.below("self_attn"), hf_config),
        mlp_norm=layer.gain("post_attention_layernorm.weight", hf_config.hidden_size),
        mlp=_expert_mlp(layer, hf_config) if has_experts else _dense_mlp(layer.below("mlp"), hf_config),
    )


def _inward(allocator: Allocator, parts: dict[str, tuple[int, Share]], num_inputs: int, biased: bool) -> Linear:
    """Joins the named projections of one input, given their numbers of outputs and this rank's share of those."""
    own = [(name, size, allocator.split(share)) for name, (size, share) in parts.items()]
    weight = allocator.joined([rows.part(f"{name}.weight", size, num_inputs) for name, size, rows in own])
    biases = [rows.part(f"{name}.bias", size, stored=Stored.BIAS) for name, size, rows in own]
    return Linear(weight, allocator.joined(biases) if biased else None)


def _outward(allocator: Allocator, name: str, num_outputs: int, num_inputs: int, biased: bool) -> Linear:
    """A projection of this rank's share of the inputs. The ranks' results are summed, so one alone adds the bias."""
    group = allocator.ranks.attention
    weight = allocator.split(group.share, axis=1).values(f"{name}.weight", num_outputs, num_inputs)
    if not biased or group.rank:
        return Linear(weight, None)
    return Linear(weight, allocator.joined([allocator.part(f"{name}.bias", num_outputs, stored=Stored.BIAS)]))


def _kv_share(allocator: Allocator, hf_config: GqaConfig) -> Share:
    """With more ranks than KV heads, neighbours hold the same."""
    group = allocator.ranks.attention
    num_shares = min(group.size, hf_config.num_kv_heads)
    return Share(group.rank * num_shares // group.size, num_shares)


def _attention(allocator: Allocator, hf_config: GqaConfig) -> Attention:
    width, head_size, biased = hf_config.hidden_size, hf_config.head_size, hf_config.attention_bias
    group = allocator.ranks.attention
    queries = (hf_config.num_attention_heads * head_size, group.share)
    keys = (hf_config.num_kv_heads * head_size, _kv_share(allocator, hf_config))
    norms = None
    if hf_config.head_norms:
        query, key = allocator.gain("q_norm.weight", head_size), allocator.gain("k_norm.weight", head_size)
        norms = HeadNorms(query, key, hf_config.rms_norm_eps)
    return Attention(
        qkv=_inward(allocator, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, biased),
        norms=norms,
        out=_outward(allocator, "o_proj", width, queries[0], biased),
        scale=hf_config.attention_scale,
        group=group,
    )


def _dense_mlp(allocator: Allocator, hf_config: GqaConfig) -> DenseMlp:
    width, size, biased = hf_config.hidden_size, hf_config.intermediate_size, hf_config.mlp_bias
    group = allocator.ranks.attention
    return DenseMlp(
        gate_up=_inward(allocator, dict.fromkeys(("gate_proj", "up_proj"), (size, group.share)), width, biased),
        down=_outward(allocator, "down_proj", width, size, biased),
        group=group,
    )


def _expert_mlp(layer: Allocator, hf_config: GqaConfig) -> ExpertMlp:
    name = next((name for name in _ROUTERS if layer.holds(name)), _ROUTERS[0])
    part = layer.part(name, hf_config.num_local_experts, hf_config.hidden_size)
    router = layer.empty(*part.shape, dtype=_plain_linear_dtype(layer))
    layer.place(router, part, convert=partial(Tensor.to, dtype=layer.dtype))
    parent = name.partition(".")[0]
    experts = _experts(layer.below(parent), hf_config, _SEPARATE_EXPERTS[parent])
    exchange = make_exchange(layer.ranks, experts, hf_config.num_local_experts)
    return ExpertMlp(
        router, exchange, hf_config.num_experts_per_tok, hf_config.norm_topk_prob, layer.ranks.attention, layer.layer
    )


def _stacked_gate_up(allocator: Allocator, name: str, shape: tuple[int, ...], share: Share) -> Tensor:
    """A share of the gates above the same share of the up projections."""
    if share.size == 1:
        return allocator.values(name, *shape)
    halves = (Share(half * share.size + share.number, 2 * share.size) for half in (0, 1))
    return allocator.joined([allocator.split(half, axis=1).part(name, *shape) for half in halves], axis=1)


def _experts(allocator: Allocator, hf_config: GqaConfig, separate_names: tuple[str, ...]) -> HeldExperts:
    count, size, width = hf_config.num_local_experts, hf_config.expert_size, hf_config.hidden_size
    held, share = allocator.ranks.experts, allocator.ranks.expert_width
    for gate_up_name, down_name in _STACKED_EXPERTS:
        if allocator.holds(gate_up_name) or allocator.holds(down_name):
            own = allocator.split(held)
            gate_up = _stacked_gate_up(own, gate_up_name, (count, 2 * size, width), share)
            return HeldExperts(gate_up, own.split(share, axis=2).values(down_name, count, width, size))
    gate_up = allocator.empty(held.block(count), 2 * share.block(size), width)
    down = allocator.empty(held.block(count), width, share.block(size))
    *inward, outward = separate_names
    experts = [f"experts.{expert}" for expert in range(count)[held.span(count)]]
    rows, columns = allocator.split(share), allocator.split(share, axis=1)
    for name, half in zip(inward, gate_up.chunk(2, 1), strict=True):
        rows.place_each(half, [rows.part(f"{expert}.{name}.weight", size, width) for expert in experts])
    columns.place_each(down, [columns.part(f"{expert}.{outward}.weight", width, size) for expert in experts])
    return HeldExperts(gate_up, down)
