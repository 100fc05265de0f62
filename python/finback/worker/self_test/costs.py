"""What a call of one of the heavy ops must read, write and multiply, for its floor."""

from typing import Any

from finback.roofline import Cost
from finback.worker.self_test.rules import Arguments
from finback_kernels.attention.sparse_attention import PagedKeys
from finback_kernels.formats import Matrix
from finback_kernels.op import tensors_in


def cost_of(op: str, arguments: Arguments, result: Any) -> Cost | None:
    match op:
        case "linear" | "quantized_linear":
            cost = _product(arguments["weight"], len(result), len(arguments["weight"].data)) + _moved(arguments["x"])
        case "project_queries":
            cost = _product(arguments["weights"].query, len(result), 1) + _moved(arguments["latents"])
        case "shared_expert" | "routed_experts":
            counts = arguments["routing"].counts.tolist() if "routing" in arguments else [len(result)]
            matrices = arguments["experts"].gate_up, arguments["experts"].down
            products = (_product(matrix, count, 1) for matrix in matrices for count in counts if count)
            return sum(products, _moved(arguments["x"])) + Cost(sum(counts) * result.shape[-1] * result.itemsize)
        case "plain_linear":
            cost = _moved(arguments) + Cost(bf16_flop=2 * len(result) * arguments["weight"].numel())
        case "advance_streams" | "hc_post_pre":
            cost = _moved((arguments["streams"].values, arguments["streams"][2:]))
        case "sparse_attention" if not isinstance(arguments["entries"], PagedKeys):
            q, lists = arguments["q"], filter(None, (arguments["window"], arguments["entries"]))
            cost = _moved(q) + Cost(bf16_flop=4 * q[0].numel() * sum(int((keys.slots >= 0).sum()) for keys in lists))
        case _:
            return None
    return cost + _moved(result)


def _moved(tree: Any) -> Cost:
    return Cost(sum(tensor.nbytes for tensor in tensors_in(tree)))


def _product(matrix: Matrix, num_rows: int, num_weights: int) -> Cost:
    num_bytes = _moved((matrix.data, matrix.scales)).num_bytes / len(matrix.data)
    return Cost(num_weights * num_bytes, 2 * num_weights * num_rows * matrix.num_outputs * matrix.num_inputs)
