"""Times the FP8 linear layers beside cuBLAS in BF16, and the FP4 experts beside Humming: `python benchmark/gemm.py`.

An expert is two GEMMs, with SwiGLU and a quantiser between them. Humming runs on the same weights and routing, with its
own kernel for that middle step, and again without it. Its grouped layout is spared the permutation that it needs.
"""

import sys
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from timing import DEVICE, OURS, Calls, Row, Table, normal, num_calls, report

from finback_kernels.formats import Format, Matrix, Records
from finback_kernels.gemm.linear import linear, quantize_rows
from finback_kernels.matrices import prepare_matrix
from finback_kernels.moe.experts import Experts, routed_experts
from finback_kernels.moe.router import Routing

sys.path.append(str(Path(__file__).parents[1] / "test"))
from support.matrices import random_matrix, random_routing

DENSE = {
    "qkv-a": (1792, 5120),
    "q-b": (32768, 1280),
    "o-b": (5120, 8192),
    "shared up": (4608, 5120),
    "shared down": (5120, 2304),
}
HIDDEN, WIDTH, NUM_EXPERTS, NUM_CHOSEN, LIMIT = 5120, 2304, 48, 6, 10.0
SIZES = (1, 8, 64, 256, 512, 1024, 2048, 8192)  # tokens
EXPERT_SHAPES = ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))


def prepared(blocks: Matrix, gated: bool = False) -> Matrix:
    return prepare_matrix(Records(blocks.data, blocks.scales), blocks.format, torch.bfloat16, gated=gated)


def our_linear(num_tokens: int, num_outputs: int, num_inputs: int) -> Calls:
    weight = prepared(random_matrix(Format.Q8, 1, num_outputs, num_inputs, DEVICE))
    copies = [weight._replace(data=weight.data.clone()) for _ in range(num_calls(num_tokens))]
    return [partial(linear, quantize_rows(normal(num_tokens, num_inputs), True), copy) for copy in copies]


def cublas_linear(num_tokens: int, num_outputs: int, num_inputs: int) -> Calls:
    weights = [normal(num_outputs, num_inputs) for _ in range(num_calls(num_tokens))]
    return [partial(torch.mm, normal(num_tokens, num_inputs), weight.T) for weight in weights]


@cache
def released_experts() -> list[Matrix]:
    return [random_matrix(Format.Q4I, NUM_EXPERTS, *shape, DEVICE) for shape in EXPERT_SHAPES]


@cache
def prepared_experts() -> Experts:
    gate_up, down = released_experts()
    return Experts(prepared(gate_up, gated=True), prepared(down), LIMIT)


@cache
def routings(num_tokens: int) -> list[Routing]:
    return [random_routing(num_tokens, NUM_EXPERTS, NUM_CHOSEN, DEVICE) for _ in range(4 if num_tokens <= 64 else 2)]


def our_experts(num_tokens: int) -> Calls:
    rows = quantize_rows(normal(num_tokens, HIDDEN), True)
    return [partial(routed_experts, rows, routing, prepared_experts(), True) for routing in routings(num_tokens)]


@cache
def humming_layers() -> list[Any]:
    from humming.layer import HummingLayer

    layers = []
    for blocks in released_experts():
        layer = HummingLayer(
            blocks.num_outputs,
            blocks.num_inputs,
            weight_config={"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
            input_config={"dtype": "float8e4m3"},
            num_experts=NUM_EXPERTS,
            torch_dtype=torch.bfloat16,
        ).to(DEVICE)
        layer.weight.data = blocks.data.clone().view(torch.int32)
        layer.weight_scale.data = blocks.scales.clone().view(torch.float8_e8m0fnu)
        layer.transform()
        layers.append(layer)
    return layers


def humming_gemm(layer: Any, routing: Routing, layout: str, top_k: int) -> partial[torch.Tensor]:
    """Each input row goes to `top_k` experts."""
    from humming.forward import may_quant_input
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    num_pairs = routing.experts.numel()
    tuning = get_heuristics_config(layer.humming_config, num_pairs, gemm_type=layout)
    _, *lists = generate_moe_tensors(routing.experts, NUM_EXPERTS, layout, tuning["block_shape"][0])
    named = dict(zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), lists, strict=True))
    x, scales = may_quant_input(layer.humming_config, normal(num_pairs // top_k, layer.shape_k))
    configs = {"compute_config": {"gemm_type": layout}, "tuning_config": tuning}
    return partial(layer, x, input_scale=scales, top_k=top_k, **named, **configs)


def humming_expert(gate_up: partial[torch.Tensor], down: partial[torch.Tensor]) -> None:
    from humming.forward import may_process_input

    swiglu = f"__fdividef(fminf(a, {LIMIT}f), 1 + __expf(-fminf(a, {LIMIT}f))) * fminf(fmaxf(b, -{LIMIT}f), {LIMIT}f)"
    config = humming_layers()[1].humming_config
    hidden, _, scales = may_process_input(config, gate_up(), activation_type="binary_split", activation_impl=swiglu)
    down.func(hidden, **down.keywords | {"input_scale": scales})


def humming_experts(num_tokens: int, layout: str, whole: bool) -> Calls:
    gate_up, down = humming_layers()
    top_k = NUM_CHOSEN if layout == "indexed" else 1
    pairs = [
        (humming_gemm(gate_up, routing, layout, top_k), humming_gemm(down, routing, layout, 1))
        for routing in routings(num_tokens)
    ]
    return [partial(humming_expert, *pair) if whole else lambda pair=pair: [gemm() for gemm in pair] for pair in pairs]


def dense_row(name: str, num_tokens: int) -> Row:
    sizes, size = (num_tokens, *DENSE[name]), DENSE[name][0] * DENSE[name][1]
    cases = {OURS: partial(our_linear, *sizes), "cuBLAS BF16": partial(cublas_linear, *sizes)}
    return Row(f"{name}, {num_tokens} rows", cases, 2 * num_tokens * size, size)


def experts_row(num_tokens: int) -> Row:
    cases = {OURS: partial(our_experts, num_tokens)}
    if num_tokens in (1, 64, 8192):  # each size costs Humming four compilations
        for layout, whole in product(("indexed", "grouped_contiguous"), (True, False)):
            column = f"Humming, {layout.partition('_')[0]}{'' if whole else ', GEMMs alone'}"
            cases[column] = partial(humming_experts, num_tokens, layout, whole)
    hits = [int(routing.counts.count_nonzero()) for routing in routings(num_tokens)]
    size = 3 * HIDDEN * WIDTH
    num_bytes = sum(hits) / len(hits) * size * (1 / 2 + 1 / 32)
    return Row(f"{num_tokens} tokens", cases, 2 * num_tokens * NUM_CHOSEN * size, num_bytes)


def tables() -> list[Table]:
    return [
        Table("FP8 linear", [dense_row(name, num_tokens) for name in DENSE for num_tokens in SIZES]),
        Table(f"FP4 experts, {NUM_CHOSEN} of {NUM_EXPERTS}", [experts_row(count) for count in SIZES]),
    ]


if __name__ == "__main__":
    report(tables())
