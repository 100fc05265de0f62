"""What a layer of each DeepSeek family reads and computes."""

from finback.bench.floors import BF16, FP4_WEIGHT, FP8_WEIGHT, FP32, CostModel, linear
from finback.bench.presets import Workload
from finback.config.vision import VisionConfig
from finback.roofline import Cost

# Bytes for each cached value, scales included.
FP8_ROW, FP4_ENTRY, FP4_KEY = 1 + 1 / 32, 1 / 2 + 1 / 16, 1 / 2 + 1 / 32


class _WindowedCosts(CostModel, frozen=True, kw_only=True):
    """V4 and V4.1: a window and compressed entries, inside hyper-connections."""

    head_dim: int
    o_groups: int
    o_lora_rank: int
    sliding_window: int
    compress_ratios: list[int]
    hc_mult: int

    def _expert_value_bytes(self, layer: int) -> float:
        return FP4_WEIGHT

    def _dense(self, layer: int, num_rows: int) -> Cost:
        hidden, streams, heads = self.hidden_size, self.hc_mult, self.num_attention_heads * self.head_dim
        fp8 = (hidden + heads) * self.q_lora_rank + hidden * self.head_dim + self._expert_values()
        fp8 += (heads + self.o_groups * hidden) * self.o_lora_rank
        router = linear(self.n_routed_experts * hidden, BF16, num_rows)
        mixers = linear(2 * streams * (streams + 2) * streams * hidden, FP32, num_rows)
        return linear(fp8, FP8_WEIGHT, num_rows) + router + mixers

    def _attend(self, num_requests: int, num_rows: int, context: float, entry_bytes: float, num_entries: float) -> Cost:
        """A request reads `entry_bytes` a channel beyond its window, and a row attends to `num_entries`."""
        read = min(context, self.sliding_window) * FP8_ROW + entry_bytes
        flop = 4 * self.num_attention_heads * self.head_dim * (self.sliding_window + num_entries)
        return Cost(num_requests * read * self.head_dim, bf16_flop=num_rows * flop)


class V41Costs(_WindowedCosts, frozen=True, kw_only=True):
    kv_source_layer_ids: list[int]
    index_source_layer_ids: list[int]
    candidate_source_layer_id: int
    candidate_topk_blocks: int
    candidate_block_size: int
    engram_layer_ids: list[int]
    engram_num_embeddings: list[int]
    engram_max_ngram_size: int
    engram_n_heads: int
    engram_head_dim: int

    def stages(self, workload: Workload, *, decoder_replay: bool, verify_width: int = 1) -> list[Cost]:
        if workload.num_decoding or not decoder_replay:
            return super().stages(workload, decoder_replay=False, verify_width=verify_width)
        layers, length = range(self.num_hidden_layers), workload.num_tokens
        split, num_tail = max(self.kv_source_layer_ids), min(length, self.sliding_window)
        tail = self._layers(layers[split:], 1, num_tail, length - num_tail / 2) + self._head(1)
        return [self._layers(layers[:split], 1, length, length / 2), tail]

    def all_reduces(self, workload: Workload, *, decoder_replay: bool, verify_width: int = 1) -> list[int]:
        sizes = super().all_reduces(workload, decoder_replay=decoder_replay, verify_width=verify_width)
        engram_width = (self.engram_max_ngram_size - 1) * self.engram_n_heads * self.engram_head_dim
        engram = [sizes[0] // self.hidden_size * engram_width] * len(self.engram_layer_ids)
        if decoder_replay and not workload.num_decoding:
            first_tail = 1 + 2 * max(self.kv_source_layer_ids)
            tail_bytes = min(workload.num_tokens, self.sliding_window) * self.hidden_size * BF16
            sizes = sizes[:first_tail] + [tail_bytes] * len(sizes[first_tail:])
        return sizes + engram

    def packed_bytes(self) -> float:
        num_rows = sum(self.engram_num_embeddings[: len(self.engram_layer_ids)])
        return super().packed_bytes() + num_rows * self.engram_head_dim * FP8_ROW

    def _dense(self, layer: int, num_rows: int) -> Cost:
        cost, hidden = super()._dense(layer, num_rows), self.hidden_size
        if layer in self.kv_source_layer_ids:
            cost += linear((self.compress_ratios[layer] * hidden + self.index_head_dim) * self.head_dim, BF16, num_rows)
        if layer in self.index_source_layer_ids:
            cost += self._index_queries(num_rows)
        if layer in self.engram_layer_ids:
            num_inputs = (self.engram_max_ngram_size - 1) * self.engram_n_heads * self.engram_head_dim
            cost += linear((self.hc_mult + 1) * hidden * num_inputs, FP8_WEIGHT, num_rows)
        return cost

    def _attention(self, layer: int, num_requests: int, num_rows: int, context: float) -> Cost:
        ratio = self.compress_ratios[layer]
        num_entries, top_k = (context / ratio, self.index_topk) if ratio else (0, 0)
        cost = self._attend(num_requests, num_rows, context, min(num_entries, top_k) * FP4_ENTRY, top_k)
        if layer not in self.index_source_layer_ids:
            return cost
        if 0 <= self.candidate_source_layer_id < layer:
            num_entries = min(num_entries, self.candidate_topk_blocks * self.candidate_block_size)
        return cost + self._index_scores(num_entries, FP4_KEY, num_requests, num_rows)


class V4Costs(_WindowedCosts, frozen=True, kw_only=True):
    """Layers of ratio 4 have overlapping blocks and an indexer; those of ratio 128 attend to all their entries."""

    def _dense(self, layer: int, num_rows: int) -> Cost:
        ratio = self.compress_ratios[layer]
        columns = {0: 0, 4: 2 * (self.head_dim + self.index_head_dim)}.get(ratio, self.head_dim)
        cost = super()._dense(layer, num_rows) + linear(2 * columns * self.hidden_size, BF16, num_rows)
        return cost + self._index_queries(num_rows) if ratio == 4 else cost

    def _attention(self, layer: int, num_requests: int, num_rows: int, context: float) -> Cost:
        ratio = self.compress_ratios[layer]
        num_entries = context / ratio if ratio else 0
        if ratio != 4:
            return self._attend(num_requests, num_rows, context, num_entries * FP8_ROW, num_entries)
        read = min(num_entries, self.index_topk) * FP8_ROW
        scores = self._index_scores(num_entries, FP4_KEY, num_requests, num_rows)
        return self._attend(num_requests, num_rows, context, read, self.index_topk) + scores


class V32Costs(CostModel, frozen=True, kw_only=True):
    """Attention is in its absorbed form, over the tokens that there are: a top-k exceeds most workloads' context."""

    first_k_dense_replace: int
    intermediate_size: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    def _expert_value_bytes(self, layer: int) -> float:
        return 0 if layer < self.first_k_dense_replace else FP8_WEIGHT

    def _dense(self, layer: int, num_rows: int) -> Cost:
        hidden, rotated = self.hidden_size, self.qk_rope_head_dim
        head = (self.qk_nope_head_dim + rotated) * self.q_lora_rank + self.v_head_dim * hidden
        head += (self.qk_nope_head_dim + self.v_head_dim) * self.kv_lora_rank
        fp8 = (self.q_lora_rank + self.kv_lora_rank + rotated + self.index_head_dim) * hidden
        cost = linear(fp8 + self.num_attention_heads * head, FP8_WEIGHT, num_rows) + self._index_queries(num_rows)
        if layer < self.first_k_dense_replace:
            return cost + linear(3 * hidden * self.intermediate_size, FP8_WEIGHT, num_rows)
        router = linear(self.n_routed_experts * hidden, BF16, num_rows)
        return cost + router + linear(self._expert_values(), FP8_WEIGHT, num_rows)

    def _attention(self, layer: int, num_requests: int, num_rows: int, context: float) -> Cost:
        num_read = num_keys = min(context, self.index_topk)
        if num_rows == 2 * context > self.index_topk:  # a whole prompt, whose later rows are capped
            num_keys = self.index_topk * (1 - self.index_topk / (4 * context))
        token_bytes = self.kv_lora_rank + 1 + self.qk_rope_head_dim * BF16
        flop = 2 * self.num_attention_heads * (2 * self.kv_lora_rank + self.qk_rope_head_dim) * num_keys
        scores = self._index_scores(context, 1 + 1 / self.index_head_dim, num_requests, num_rows)
        return Cost(num_requests * num_read * token_bytes, bf16_flop=num_rows * flop) + scores


def tower_cost(vision: VisionConfig, hidden_size: int) -> Cost:
    """V4.1's image tower and aligner on the largest image."""
    width, canvas = vision.hidden_size, vision.largest_canvas
    num_cells = canvas.width * canvas.height // vision.cell_size**2
    num_patches = num_cells * vision.downsample_ratio**2
    tower = (vision.num_hidden_layers * (4 * width + 3 * vision.intermediate_size) + 3 * vision.patch_size**2) * width
    aligner = (vision.downsample_ratio**2 * width + hidden_size) * hidden_size
    attention = vision.num_hidden_layers * 4 * num_patches**2 * width
    return Cost((tower + aligner) * BF16, bf16_flop=2 * (num_patches * tower + num_cells * aligner) + attention)


COST_MODELS: dict[str, type[CostModel]] = {"deepseek_v41": V41Costs, "deepseek_v4": V4Costs, "deepseek_v32": V32Costs}
