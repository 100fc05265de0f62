"""The benchmark models, each the share of a DeepSeek model that one of eight GPUs computes, and their workloads."""

import re
from dataclasses import dataclass
from typing import Any, Literal

DECODE_CONTEXT = 1024
LONG_CONTEXT = 131_072
IMAGE_TOKENS = 1024
# What V4.1's config.json says of images. Only the engine of the image workloads has it.
V41_VISION = {
    "image_token_id": 3,
    "vision_config": {
        "num_hidden_layers": 32,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 2816,
        "rope_theta": 10_000,
        "patch_size": 14,
        "downsample_ratio": 3,
        "min_pixels": 295_936,
        "max_image_tokens": IMAGE_TOKENS,
    },
}


@dataclass(frozen=True)
class Workload:
    num_decoding: int  # requests in a decode step; 0 for the prefill of one prompt
    num_tokens: int  # of each prompt
    verifies: bool = False  # the decode step drafts, and verifies every draft
    image: Literal["new", "repeated"] | None = None  # the prompt is one image of the largest size

    @classmethod
    def parse(cls, name: str) -> "Workload":
        if match := re.fullmatch(r"prefill-([1-9]\d*)", name):
            return cls(0, int(match[1]))
        if match := re.fullmatch(r"(decode|verify)-([1-9]\d*)(?:@([1-9]\d*))?", name):
            return cls(int(match[2]), int(match[3] or DECODE_CONTEXT), match[1] == "verify")
        if name in ("image-new", "image-repeated"):
            return cls(0, IMAGE_TOKENS, image="new" if name == "image-new" else "repeated")
        raise ValueError(name)

    @property
    def name(self) -> str:
        if self.image:
            return f"image-{self.image}"
        if not self.num_decoding:
            return f"prefill-{self.num_tokens}"
        context = f"@{self.num_tokens}" if self.num_tokens != DECODE_CONTEXT else ""
        return f"{'verify' if self.verifies else 'decode'}-{self.num_decoding}{context}"


DEFAULT_WORKLOADS = (
    *(Workload(num_requests, DECODE_CONTEXT) for num_requests in (1, 8, 64)),
    *(Workload(0, num_tokens) for num_tokens in (16, 512, 8192)),
    Workload(1, DECODE_CONTEXT, verifies=True),
)
LONG_WORKLOADS = (Workload(0, LONG_CONTEXT), Workload(1, LONG_CONTEXT))


@dataclass(frozen=True)
class Comparison:
    """A second engine with one feature off. It captures only the graphs that its workloads use."""

    name: str
    flags: dict[str, Any]
    workloads: tuple[Workload, ...]


@dataclass(frozen=True)
class Preset:
    settings: dict[str, Any]  # its config.json
    comparison: Comparison
    loopback_ranks: int = 1  # whose all-reduces it runs, against as many buffers on the one card


def _v41(
    *, vocab_size: int, num_groups: int, num_experts: int, expert_width: int, num_draft_experts: int
) -> dict[str, Any]:
    """All 40 layers, with Engram tables cut down to fit beside them."""
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"},
        "vocab_size": vocab_size,
        "eos_token_id": 1,
        "hidden_size": 5120,
        "num_hidden_layers": 40,
        "rms_norm_eps": 1e-20,
        "max_position_embeddings": 2**20,
        "num_attention_heads": 8 * num_groups,
        "o_groups": num_groups,
        "o_lora_rank": 1024,
        "q_lora_rank": 1280,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "sliding_window": 128,
        "rope_theta": 10_000,
        "compress_rope_theta": 160_000,
        "rope_scaling": {"factor": 16, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 2**16},
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, *range(20, 40, 4)],
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 512,
        "candidate_source_layer_id": 20,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "hc_eps": 1e-6,
        "n_routed_experts": num_experts,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": expert_width,
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "engram_layer_ids": [1, 14],
        "engram_max_ngram_size": 4,
        "engram_n_heads": 8,
        "engram_head_dim": 256,
        "engram_vocab_size": 100_000,
        "engram_num_embeddings": [2_403_994, 2_410_706],  # the sums of the 48 primes from `engram_vocab_size` up
        "engram_compressed_vocab_size": 99_092,
        "engram_pad_token_id": 2,
        "dspark_block_size": 5,
        "dspark_markov_rank": 256,
        "num_nextn_predict_layers": 3,
        "dspark_noise_token_id": min(128_799, vocab_size - 1),
        "dspark_target_layer_ids": [37, 38, 39],
        "dspark_n_routed_experts": num_draft_experts,
        "dspark_num_experts_per_tok": 3,
    }


# What V4-Flash and V3.2 have in common.
_SLICE: dict[str, Any] = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
    "vocab_size": 129_280,
    "eos_token_id": 1,
    "rms_norm_eps": 1e-6,
    "qk_rope_head_dim": 64,
    "rope_theta": 10_000,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "n_routed_experts": 256 // 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}

_V4_SLICE: dict[str, Any] = _SLICE | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "max_position_embeddings": 2**20,
    "num_attention_heads": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "q_lora_rank": 1024,
    "head_dim": 512,
    "sliding_window": 128,
    "compress_rope_theta": 160_000,
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 2**16},
    "compress_ratios": [0, 0] + [4, 128] * 20 + [4, 0],
    "index_topk": 512,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "num_hash_layers": 3,
    "num_experts_per_tok": 6,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
}

# Laid over `_V4_SLICE`, it gives V4-Flash-0731.
_V4_DSPARK = {
    "compress_ratios": _V4_SLICE["compress_ratios"] + [0, 0],
    "dspark_block_size": 5,
    "dspark_markov_rank": 256,
    "dspark_noise_token_id": 128_799,
    "dspark_target_layer_ids": [40, 41, 42],
}

# Laid over `_V4_SLICE`, it gives V4-Pro.
_V4_PRO = {
    "hidden_size": 7168,
    "num_hidden_layers": 24,  # of 61, which would take 130 GB
    "num_attention_heads": 128,
    "o_groups": 16,
    "q_lora_rank": 1536,
    "compress_ratios": [128, 128] + [4, 128] * 11 + [0],
    "index_topk": 1024,
    "n_routed_experts": 384 // 8,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}

_V32_SLICE = _SLICE | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "hidden_size": 7168,
    "num_hidden_layers": 32,  # of 61, which would take 102 GB
    "first_k_dense_replace": 3,
    "intermediate_size": 18_432,
    "max_position_embeddings": 163_840,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_scaling": _YARN | {"factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1},
    "index_topk": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5,
}

_NO_PREFILL_GRAPH = Comparison(
    "no prefill graph",
    {"cuda_graph_config": {"decode": {"backend": "disabled"}, "prefill": {"backend": "disabled"}}},
    (Workload(0, 16), Workload(0, 512)),
)

PRESETS = {
    # One rank of DP8/EP8 without its exchange: a token costs the real model's arithmetic.
    "v41-slice": Preset(
        _v41(vocab_size=129_280, num_groups=8, num_experts=384 // 8, expert_width=2304, num_draft_experts=128 // 8),
        Comparison(
            "no decoder replay",
            {
                "enable_decoder_swa_bounded_replay": False,
                "cuda_graph_config": {"decode": {"backend": "disabled"}, "prefill": {"bs": [8192]}},
            },
            (Workload(0, 8192),),
        ),
    ),
    # One rank of TP8, with its all-reduces' kernels but without the links.
    "v41-tp8-rank": Preset(
        _v41(vocab_size=129_280 // 8, num_groups=1, num_experts=384, expert_width=2304 // 8, num_draft_experts=128),
        _NO_PREFILL_GRAPH,
        loopback_ranks=8,
    ),
    # Ranks of DP8/EP8, like the first.
    "v4-slice": Preset(_V4_SLICE, _NO_PREFILL_GRAPH),
    "v4-0731-slice": Preset(_V4_SLICE | _V4_DSPARK, _NO_PREFILL_GRAPH),
    "v4-pro-slice": Preset(_V4_SLICE | _V4_PRO, _NO_PREFILL_GRAPH),
    "v32-slice": Preset(_V32_SLICE, _NO_PREFILL_GRAPH),
}
