"""The least time that a step can take, from the geometry and the device's ceilings.

A stage takes the longer of its reads at the copy rate and its arithmetic at the GEMM rates: FP8 for linear layers and
the indexer, BF16 for attention. Routing is taken as uniform. The families' own terms are in `costs`.
"""

from msgspec import Struct

from finback.bench.presets import Workload
from finback.roofline import Cost

# Bytes for each value, scales included.
FP8_WEIGHT, FP4_WEIGHT, BF16, FP32 = 1 + 1 / 1024, 1 / 2 + 1 / 32, 2, 4


class CostModel(Struct, frozen=True, kw_only=True):
    """What the families have in common. The fields are keys of `config.json`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    q_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    n_routed_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int

    def stages(self, workload: Workload, *, decoder_replay: bool, verify_width: int = 1) -> list[Cost]:
        """The costs of a decode step, without any drafting, or a whole prefill. Their times add up to the floor."""
        layers, length = range(self.num_hidden_layers), workload.num_tokens
        if num_requests := workload.num_decoding:
            num_rows = num_requests * verify_width
            return [self._layers(layers, num_requests, num_rows, length) + self._head(num_rows)]
        return [self._layers(layers, 1, length, length / 2) + self._head(1)]

    def all_reduces(self, workload: Workload, *, decoder_replay: bool, verify_width: int = 1) -> list[int]:
        """The bytes of each under TP, without any drafting: the embedding's, and then two for each layer."""
        num_rows = workload.num_decoding * verify_width or workload.num_tokens
        return [num_rows * self.hidden_size * BF16] * (1 + 2 * self.num_hidden_layers)

    def experts_hit(self, num_rows: int) -> float:
        """The expected number of a layer's experts that any of the rows chooses."""
        return self.n_routed_experts * (1 - (1 - self.num_experts_per_tok / self.n_routed_experts) ** num_rows)

    def packed_bytes(self) -> float:
        """The size of the weights in the released formats."""
        layers = range(self.num_hidden_layers)
        experts = self.n_routed_experts * self._expert_values() * sum(map(self._expert_value_bytes, layers))
        return sum(self._dense(layer, 0).num_bytes for layer in layers) + experts + 2 * self._head(0).num_bytes

    def _layers(self, layers: range, num_requests: int, num_rows: int, context: float) -> Cost:
        """`context` is the mean over the rows."""
        costs = (
            self._dense(i, num_rows) + self._experts(i, num_rows) + self._attention(i, num_requests, num_rows, context)
            for i in layers
        )
        return sum(costs, Cost())

    def _experts(self, layer: int, num_rows: int) -> Cost:
        value_bytes = self._expert_value_bytes(layer)
        values = self._expert_values() if value_bytes else 0
        return Cost(self.experts_hit(num_rows) * values * value_bytes, 2 * num_rows * self.num_experts_per_tok * values)

    def _expert_values(self) -> int:
        return 3 * self.hidden_size * self.moe_intermediate_size

    def _head(self, num_rows: int) -> Cost:
        return linear(self.vocab_size * self.hidden_size, BF16, num_rows)

    def _index_queries(self, num_rows: int) -> Cost:
        queries = linear(self.index_n_heads * self.index_head_dim * self.q_lora_rank, FP8_WEIGHT, num_rows)
        return queries + linear(self.index_n_heads * self.hidden_size, BF16, num_rows)

    def _index_scores(self, num_keys: float, value_bytes: float, num_requests: int, num_rows: int) -> Cost:
        values = num_keys * self.index_head_dim
        return Cost(num_requests * values * value_bytes, 2 * num_rows * self.index_n_heads * values)

    def _expert_value_bytes(self, layer: int) -> float:
        """0 if the layer has no routed experts."""
        raise NotImplementedError

    def _dense(self, layer: int, num_rows: int) -> Cost:
        """The linear layers that every row goes through."""
        raise NotImplementedError

    def _attention(self, layer: int, num_requests: int, num_rows: int, context: float) -> Cost:
        """Reading the cache and attending to it, with any indexer's scores."""
        raise NotImplementedError


def linear(num_values: int, value_bytes: float, num_rows: int) -> Cost:
    return Cost(num_values * value_bytes, 2 * num_rows * num_values)
