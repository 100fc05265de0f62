"""What it means for each op's kernel to agree with its twin. An op that is not named here gets the plain `Rule`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finback.worker.self_test.measures import Tolerance, compare_results, compare_writes
from finback.worker.self_test.verdicts import Measure
from finback_kernels.formats import Format, Rows, from_e8m0
from finback_kernels.gemm.linear import linear, quantize_rows
from finback_kernels.kv_cache.kv_store import store_window
from finback_kernels.mhc.streams import Advanced, MixSums, finish_mix, mix_coefficients
from finback_kernels.moe.router import Routing, group_by_expert, route
from finback_kernels.op import Op
from finback_kernels.sampling.tokens import TEMPERATURE

Arguments = dict[str, Any]

MAX_EXPERTS, MAX_SAMPLED_ROWS, MAX_TIES = 24, 32, 16  # that a twin goes through, one at a time
TIE = 1e-4  # between two experts' scores. Their float32 sums differ by about 1e-6


class Side(NamedTuple):
    """A finished call."""

    arguments: Arguments
    result: Any


@dataclass(frozen=True)
class Rule:
    """Integers are equal and rows are close, in the result and in every argument that either side wrote."""

    tolerance: Tolerance = Tolerance()  # noqa: RUF009

    def for_twin(self, arguments: Arguments) -> Arguments:
        """The twin may be given a part of the work."""
        return arguments

    def run_twin(self, op: Op[..., Any], arguments: Arguments) -> Any:
        return op.twin(**arguments)

    def specified(self, arguments: Arguments, result: Any) -> Any:
        """The result, with zeros or a fixed order wherever the op's contract leaves it open."""
        if isinstance(result, MixSums):
            return finish_mix(result)
        return _in_order(result) if isinstance(result, Routing) else result

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        actual, expected = (self.specified(twin.arguments, side.result) for side in (kernel, twin))
        yield from compare_results("result", actual, expected, self.tolerance)
        yield from compare_writes("", kernel.arguments, twin.arguments, before, self.tolerance)


def with_kernel_rows(result: Any) -> Any:
    """A twin's result, with its `Rows` as a kernel gives them: E4M3 values under one scale for each group."""
    if isinstance(result, Advanced):
        return result._replace(rows=with_kernel_rows(result.rows))
    if not isinstance(result, Rows):
        return result
    codes, scales = Format.Q8R.encode(result.dequantize())
    return Rows(codes.flatten(1).view(torch.float8_e4m3fn), from_e8m0(scales[..., 0]))


def _listed(routing: Routing) -> Tensor:
    return torch.arange(routing.pairs.shape[1], device=routing.counts.device) < routing.counts[:, None]


def _in_order(routing: Routing) -> Routing:
    pairs = torch.where(_listed(routing), routing.pairs, -1).sort().values
    return routing._replace(weights=torch.where(routing.experts >= 0, routing.weights, 0), pairs=pairs)


def _spread(indices: Tensor, count: int) -> Tensor:
    """At most so many, with the first and the last."""
    return indices[torch.linspace(0, len(indices) - 1, min(count, len(indices))).long().to(indices.device)]


class QuantizedLinear(Rule):
    """Its input is rounded as `Rows` says that a kernel's is. `finback doctor` measures what that rounding costs."""

    def run_twin(self, op: Op[..., Any], arguments: Arguments) -> Any:
        x, weight, _ = arguments.values()
        return linear.twin(with_kernel_rows(quantize_rows.twin(x, False, x.shape[1] // weight.num_inputs)), weight)


class Queries(Rule):
    """Likewise for the query latent."""

    def run_twin(self, op: Op[..., Any], arguments: Arguments) -> Any:
        latents, (q_norm, kv_norm, eps, query), rope, cache, slots, _ = arguments.values()
        latent = store_window.twin(latents, q_norm, kv_norm, rope, cache, slots, eps, False)
        return linear.twin(with_kernel_rows(latent), query)


class Experts(Rule):
    """Only the pairs that the routing lists have an output."""

    def for_twin(self, arguments: Arguments) -> Arguments:
        routing = arguments["routing"]
        kept, counts = _spread(routing.counts.nonzero()[:, 0], MAX_EXPERTS), torch.zeros_like(routing.counts)
        counts[kept] = routing.counts[kept]
        return arguments | {"routing": routing._replace(counts=counts)}

    def specified(self, arguments: Arguments, result: Any) -> Any:
        routing = arguments["routing"]
        spare = routing.experts.numel()
        pairs = torch.where(_listed(routing), routing.pairs, spare).flatten().long()
        is_listed = torch.zeros(spare + 1, dtype=torch.bool, device=pairs.device).index_fill_(0, pairs, True)
        return torch.where(is_listed[:-1].view(*routing.experts.shape, 1), result, 0)

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        part = kernel.arguments | {"routing": twin.arguments["routing"]}
        yield from super().measures(Side(part, kernel.result), twin, before)


class Exchange(Rule):
    """The result is in the receive buffers, which the peers write."""

    def for_twin(self, arguments: Arguments) -> Arguments:
        recv = arguments["recv"]
        results = torch.empty_like(recv.results[: len(arguments["x"].values)])
        return arguments | {"recv": recv._replace(results=results)}

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        chosen = before["routing"].experts[..., None] >= 0
        sides = (torch.where(chosen, side.arguments["recv"].results[: len(chosen)], 0) for side in (kernel, twin))
        yield from compare_results("result", next(sides), next(sides), self.tolerance)


class Boundary(Rule):
    """A kernel may leave the next mix out, or add it where the twin does not."""

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        actual, expected, mix = kernel.result, twin.result, None
        if actual.mix is not None:
            values = before["streams"].values if actual.values is None else actual.values
            mix = mix_coefficients.twin(values, before["weights"], before["eps"])
        sides = kernel._replace(result=actual), twin._replace(result=expected._replace(mix=mix))
        yield from super().measures(*sides, before)


class Router(Rule):
    """A row may choose other experts only at a tie: the twin must agree once the bias leans that way by a hair."""

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        actual, expected = _in_order(kernel.result), _in_order(twin.result)
        differing = (actual.experts != expected.experts).any(1)
        if not differing.any():
            yield from super().measures(kernel, twin, before)
            return
        rows = _spread(differing.nonzero()[:, 0], MAX_TIES).tolist()
        num_wrong = sum(not _is_tie(before, row, actual.experts[row], expected.experts[row]) for row in rows)
        yield Measure("rows with other experts and no tie", num_wrong, 0)
        yield from compare_results(
            "result.weights", actual.weights[~differing], expected.weights[~differing], self.tolerance
        )
        lists = _in_order(group_by_expert(actual.experts, actual.weights, len(actual.counts)))
        yield from compare_results("result.lists", actual[2:], lists[2:], self.tolerance)


def _is_tie(arguments: Arguments, row: int, chosen: Tensor, expected: Tensor) -> bool:
    gate = arguments["gate"]
    if not ((chosen >= 0) & (chosen < len(gate.bias))).all():
        return False
    leaning = torch.zeros_like(gate.bias)
    leaning[expected] = -TIE
    leaning[chosen] = TIE * torch.arange(len(chosen), 0, -1, device=chosen.device)
    x, usage = arguments["x"][row, None], torch.zeros_like(arguments["usage"])
    is_marked = gate.marked_bias is not None and (marks := arguments.get("marks")) is not None and marks[row]
    bias = gate.marked_bias if is_marked else gate.bias
    again = route.twin(x, gate._replace(bias=bias + leaning), chosen.new_ones(1), usage)
    return again.experts[0].equal(chosen)


class Indexer(Rule):
    """A last bit can flip one of a query's codes, and so swap entries whose scores are close to the k-th."""

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        yield from self._overlap("entries", kernel.arguments["out"], twin.arguments["out"])
        if before["candidates"] is not None:
            yield from self._overlap("blocks", *(side.arguments["candidates"].blocks for side in (kernel, twin)))

    def _overlap(self, name: str, actual: Tensor, expected: Tensor) -> Iterator[Measure]:
        yield Measure(f"{name} too many or too few", int(((actual < 0) != (expected < 0)).sum()), 0)
        ranked, width = actual.sort().values, actual.shape[1]
        found = ranked.gather(1, torch.searchsorted(ranked, expected.contiguous()).clamp(max=width - 1))
        missed, median, worst = (found != expected).sum(1), *self.tolerance
        yield Measure(f"{name} missed", int(missed.sum()), 2 + median * int((expected >= 0).sum()))
        yield Measure(f"{name} that one row missed", int(missed.max()), 3 + worst * width)


class Sampling(Rule):
    """Greedy rows agree exactly. One draw may differ, since the two sides' logarithms round differently."""

    def for_twin(self, arguments: Arguments) -> Arguments:
        req_indices = arguments["req_indices"]
        kept = _spread(torch.arange(len(req_indices), device=req_indices.device), MAX_SAMPLED_ROWS)
        fewer = torch.zeros_like(req_indices)
        fewer[kept] = req_indices[kept]
        return arguments | {"req_indices": fewer}

    def measures(self, kernel: Side, twin: Side, before: Arguments) -> Iterator[Measure]:
        req_indices = twin.arguments["req_indices"]
        agree, is_greedy = kernel.result == twin.result, before["tables"].reals[req_indices, TEMPERATURE] == 0
        yield Measure("other greedy tokens", int((~agree & is_greedy & (req_indices > 0)).sum()), 0)
        yield Measure("other draws", int((~agree & ~is_greedy).sum()), 1)
        tallies = (side.arguments["tables"].tallies[req_indices[agree]] for side in (kernel, twin))
        yield from compare_results("tallies", next(tallies), next(tallies), self.tolerance)


# Each is about twice the bound of the op's own test, which sees hundreds of rows where this sees up to a million.
# Where a quantiser lies inside the op, a last bit flips codes: E4M3's step is up to an eighth.
LINEAR, ATTENTION, FLIPS = Tolerance(0.01, 0.02), Tolerance(0.015, 0.03), Tolerance(0.05, 0.15)
RULES: dict[str, Rule] = {
    "linear": Rule(LINEAR),
    "quantized_linear": QuantizedLinear(LINEAR),
    "project_queries": Queries(Tolerance(0.016, FLIPS.worst)),
    "shared_expert": Rule(FLIPS),
    "routed_experts": Experts(FLIPS),
    "exchange_experts": Exchange(FLIPS),
    "mega_moe": Rule(FLIPS),
    "plain_experts": Experts(ATTENTION),
    "sparse_attention": Rule(LINEAR),
    "latent_attention": Rule(Tolerance(0.03, 0.06)),
    "paged_attention": Rule(ATTENTION),
    "advance_streams": Boundary(),
    "hc_post_pre": Boundary(),
    "route": Router(),
    "select_entries": Indexer(Tolerance(0.02, 0.15)),
    "sample": Sampling(),
}
