"""Strict fakes of the library functions that serve Blackwell.

Each has the library's signature, refuses what the library's own checks refuse, decodes the bytes as the library
documents them, and computes in float32. None uses finback's code for a layout, so that a mistake there shows.
"""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist

from finback_kernels.formats import Format, from_e2m1, from_e4m3, from_e8m0
from finback_kernels.gpu import cards
from finback_kernels.libraries import entries

E4M3, TOKEN_ALIGNMENT = torch.float8_e4m3fn, 1920
LOGIT_TYPE = torch.bfloat16


def expect(tensor, dtype, shape, contiguous=True):
    assert (tensor.dtype, tuple(tensor.shape)) == (dtype, tuple(shape)), (tensor.dtype, tensor.shape, dtype, shape)
    assert tensor.is_contiguous() or not contiguous
    assert tensor.data_ptr() % 16 == 0


def scaled(values, scales):
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def get_mla_metadata(*args, **kwargs):
    return SimpleNamespace(have_initialized=False), None


def _cache_rows(cache, indices, lengths):
    """The keys [T, K, D] that a query lists, and which of them count."""
    (num_pages, page_size, _, row_bytes), (num_queries, _, count) = cache.shape, indices.shape
    expect(cache, torch.uint8, (num_pages, page_size, 1, row_bytes))
    expect(indices, torch.int32, (num_queries, 1, count))
    assert count > 0 and count % 64 == 0 and cache.stride()[:2] == (page_size * row_bytes, row_bytes)
    slots = indices[:, 0]
    if lengths is not None:
        expect(lengths, torch.int32, (num_queries,), contiguous=True)
        assert lengths.min() >= 1 and lengths.max() <= count
        slots = torch.where(torch.arange(count, device=slots.device) < lengths[:, None], slots, -1)
    assert slots.min() >= -1 and slots.max() < num_pages * page_size, "nothing in the library checks these bounds"
    slots = slots[:, : max(int((slots >= 0).any(0).cumsum(0).argmax()) + 1, 1)]
    rows = cache.flatten(0, 2)[slots.clamp(min=0)]
    if row_bytes == 528:
        keys = scaled(from_e4m3(rows[..., :512]), from_e8m0(rows[..., 512:]))
    elif row_bytes == 288:
        keys = scaled(from_e2m1(rows[..., :256]), from_e4m3(rows[..., 256:]))
    else:
        latents = scaled(from_e4m3(rows[..., :512]), rows[..., 512:528].contiguous().view(torch.float32))
        keys = torch.cat([latents, rows[..., 528:].contiguous().view(torch.bfloat16).float()], -1)
    return torch.where(slots[..., None] >= 0, keys, 0), slots >= 0


def flash_mla_with_kvcache(
    q,
    k_cache,
    block_table,
    cache_seqlens,
    head_dim_v,
    tile_scheduler_metadata,
    num_splits=None,
    softmax_scale=None,
    causal=False,
    is_fp8_kvcache=None,
    indices=None,
    attn_sink=None,
    extra_k_cache=None,
    extra_indices_in_kvcache=None,
    topk_length=None,
    extra_topk_length=None,
    enable_batch_invariant=False,
    use_legacy=False,
    kv_format=None,
    descale_q=None,
    descale_k=None,
):
    num_queries, num_heads = len(q), q.shape[2]
    expect(q, torch.bfloat16, (num_queries, 1, num_heads, 576 if use_legacy else 512))
    assert num_queries > 0 and num_heads in (64, 128) and head_dim_v == 512 and is_fp8_kvcache and not causal
    assert k_cache.shape[3] == (656 if use_legacy else 528) and len(indices) == num_queries
    assert not tile_scheduler_metadata.have_initialized, "an old schedule would be used unchecked"
    assert num_splits is kv_format is descale_q is descale_k is None and not (use_legacy and enable_batch_invariant)
    tile_scheduler_metadata.have_initialized = True
    lists = [_cache_rows(k_cache, indices, topk_length)]
    if extra_k_cache is not None:
        assert extra_k_cache.shape[3] in (528, 288) and not use_legacy
        lists.append(_cache_rows(extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    else:
        assert extra_indices_in_kvcache is extra_topk_length is None
    keys, seen = (torch.cat(parts, 1) for parts in zip(*lists, strict=True))
    logits = torch.where(seen[:, None], q[:, 0].float() @ keys.mT * softmax_scale, -torch.inf)
    log_sums = logits.logsumexp(-1)
    out = logits.softmax(-1).nan_to_num() @ keys[..., :head_dim_v]
    if attn_sink is not None:
        expect(attn_sink, torch.float32, (num_heads,))
        out *= (log_sums - attn_sink).sigmoid()[..., None]
    return out[:, None].bfloat16(), log_sums[..., None]


def tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits=None):
    (m, k), n = a.shape, len(b)
    expect(a, torch.bfloat16, (m, k))
    expect(b, torch.float32, (n, k))
    expect(d, torch.float32, (num_splits, m, n))
    expect(sqr_sum, torch.float32, (num_splits, m))
    assert n <= 32 and n % 8 == 0 and k % 64 == 0 and num_splits <= k // 64
    truncated = (b.view(torch.int32) & -(2**13)).view(torch.float32)
    for split, columns in enumerate(torch.arange(k, device=a.device).view(-1, 64).tensor_split(num_splits)):
        part = a[:, columns.flatten()].float()
        d[split], sqr_sum[split] = part @ truncated[:, columns.flatten()].T, part.square().sum(1)


def _block_scaled(codes, words, shape):
    expect(words, torch.int32, shape)
    expect(codes, codes.dtype, (*shape, {torch.int8: 64, E4M3: 128}[codes.dtype]))
    values = codes.float() if codes.dtype == E4M3 else from_e2m1(codes.view(torch.uint8))
    return scaled(values, from_e8m0(words[..., None].view(torch.uint8)))


def sum_heads(products, weights):
    """As the kernel does: [T, H, N] is rounded to BF16, and so is each step of four running sums."""
    terms, sums = products.relu().to(LOGIT_TYPE).float() * weights[..., None], 0
    for four in terms.split(4, 1):
        sums = (sums + four).to(LOGIT_TYPE)
    pairs = sums[:, :2] + sums[:, 2:]
    return pairs[:, 0] + pairs[:, 1]


def fp8_fp4_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k, schedule_meta=None):
    """What lies outside a row's range is left as it was found, which here is the highest of scores."""
    (num_rows, num_heads), starts, ends = weights.shape, cu_seq_len_k_start, cu_seq_len_k_end
    expect(weights, torch.bfloat16, (num_rows, num_heads))
    expect(starts, torch.int32, (num_rows,))
    expect(ends, torch.int32, (num_rows,))
    assert q[0].dtype == kv[0].dtype and 128 % num_heads == num_heads % 8 == 0 and schedule_meta is None
    assert not starts.any() and ends.min() >= 0 and ends.max() <= min(len(kv[0]), max_seqlen_k)
    queries, keys = _block_scaled(*q, weights.shape), _block_scaled(*kv, kv[1].shape[:1])[: ends.max()]
    logits = weights.new_full((num_rows, -(-max_seqlen_k // 512) * 512), 1e30, dtype=LOGIT_TYPE)
    for rows in ends.nonzero()[:, 0].split(64) if len(keys) else ():
        sums = sum_heads(queries[rows] @ keys.T, weights[rows].float())
        logits[rows, : len(keys)] = torch.where(
            torch.arange(len(keys), device=ends.device) < ends[rows, None], sums, 1e30
        )
    return logits[:, :max_seqlen_k]


def _untiled(scales, num_rows, num_inputs):
    """From cuBLAS's tiles of 128 rows by 4 scales."""
    expect(scales, torch.uint8, (-(-num_rows // 128) * 128 * num_inputs // 32,))
    tiles = scales.view(-1, num_inputs // 128, 32, 4, 4)
    return from_e8m0(tiles.permute(0, 3, 2, 1, 4).reshape(-1, num_inputs // 32)[:num_rows])


def mm_mxfp8(a, b, a_descale, b_descale, out=None, out_dtype=torch.bfloat16, use_8x4_sf_layout=False, backend="auto"):
    (m, k), n = a.shape, b.shape[1]
    expect(a, E4M3, (m, k))
    expect(b.T, E4M3, (n, k))
    expect(out, out_dtype, (m, n))
    assert min(n, k) >= 128 and k % 128 == 0 and backend == "cute-dsl" and not use_8x4_sf_layout
    return out.copy_(scaled(a.float(), _untiled(a_descale, m, k)) @ scaled(b.T.float(), _untiled(b_descale, n, k)).T)


def _buffer_parts(num_chosen, hidden):
    return {
        "x": (E4M3, hidden),
        "x_sf": (torch.int32, hidden // 128),
        "topk_idx": (torch.int64, num_chosen),
        "topk_weights": (torch.float32, num_chosen),
    }


def get_symm_buffer_size_for_mega_moe(
    num_ranks,
    num_experts,
    num_max_tokens_per_rank,
    num_topk,
    hidden,
    intermediate_hidden,
    mma_type,
    activation,
    num_shared_experts,
):
    assert num_experts % num_ranks == num_max_tokens_per_rank % TOKEN_ALIGNMENT == 0 and num_topk <= 32
    assert hidden % 512 == intermediate_hidden % 128 == 0
    assert (mma_type, activation, num_shared_experts) == ("fp8xfp4", "swiglu", 0)
    parts = _buffer_parts(num_topk, hidden).values()
    return sum(num_max_tokens_per_rank * width * dtype.itemsize for dtype, width in parts)


class SymmBuffer:
    def __init__(
        self,
        group,
        num_experts,
        num_max_tokens_per_rank,
        num_topk,
        hidden,
        intermediate_hidden,
        num_shared_experts=0,
        mma_type="fp8xfp4",
        activation="swiglu",
        base=None,
    ):
        self.max_tokens = -(-num_max_tokens_per_rank // TOKEN_ALIGNMENT) * TOKEN_ALIGNMENT
        self.group, self.num_experts, self.sizes = group, num_experts, (hidden, intermediate_hidden)
        sizes = num_experts, self.max_tokens, num_topk, hidden, intermediate_hidden
        needed = get_symm_buffer_size_for_mega_moe(group.size(), *sizes, mma_type, activation, num_shared_experts)
        assert base.group is group and base.buffer.dtype == torch.int8 and base.buffer.nbytes >= needed
        pointers, rest = base.handle.buffer_ptrs, base.buffer
        assert len(pointers) == group.size() and pointers[group.rank()] == base.buffer.data_ptr()
        for name, (dtype, width) in _buffer_parts(num_topk, hidden).items():
            own, rest = rest.tensor_split([self.max_tokens * width * dtype.itemsize])
            setattr(self, name, own.view(dtype).view(self.max_tokens, width))


def _expert(weights, index):
    """Undoes `_transpose_sf_for_utccp`."""
    codes, words = weights
    in_order = words[index].reshape(-1, 32, 4, words.shape[2]).transpose(1, 2).reshape(words.shape[1:])
    scales = in_order.flatten().clone().view(torch.uint8).view(len(in_order), -1)
    return scaled(from_e2m1(codes[index].view(torch.uint8)), from_e8m0(scales))


def fp8_fp4_mega_moe(
    y,
    l1_weights,
    l2_weights,
    sym_buffer,
    shared_l1_weights=None,
    shared_l2_weights=None,
    cumulative_local_expert_recv_stats=None,
    recipe=(1, 1, 32),
    activation="swiglu",
    activation_clamp=None,
    fast_math=True,
    use_x_scales=False,
    l1_alphas=None,
    l2_alphas=None,
    l2_act_scales=None,
    weight_layout="megamoe",
    global_num_tokens=None,
    post_expert_norm=False,
    post_expert_norm_weight=None,
    post_expert_norm_eps=1e-6,
    post_expert_norm_weight_first=False,
):
    """Several ranks meet in the default process group."""
    buffer, (hidden, width), num_tokens = sym_buffer, sym_buffer.sizes, len(y)
    rank, num_ranks = buffer.group.rank(), buffer.group.size()
    num_held = buffer.num_experts // num_ranks
    expect(y, torch.bfloat16, (num_tokens, hidden))
    assert 0 < num_tokens <= buffer.max_tokens and 0 <= global_num_tokens <= num_ranks * buffer.max_tokens
    assert (recipe, activation, weight_layout) == ((1, 1, 32), "swiglu", "megamoe") and activation_clamp >= 0
    for (codes, words), (n, k) in ((l1_weights, (2 * width, hidden)), (l2_weights, (hidden, width))):
        expect(codes, torch.int8, (num_held, n, k // 2))
        expect(words.mT, torch.int32, (num_held, k // 128, n))

    x = scaled(buffer.x[:num_tokens].float(), from_e8m0(buffer.x_sf[:num_tokens].view(torch.uint8)))
    sent = [(x, buffer.topk_idx[:num_tokens].clone(), buffer.topk_weights[:num_tokens].clone())] * num_ranks
    if num_ranks > 1:
        dist.all_gather_object(sent, sent[0])
    x, choices, factors = (torch.cat(parts) for parts in zip(*sent, strict=True))
    assert choices.min() >= -1 and choices.max() < buffer.num_experts
    total = torch.zeros_like(x)
    for index in range(num_held):
        rows, places = (choices == rank * num_held + index).nonzero().unbind(1)
        if len(rows):
            products = (x[rows] @ _expert(l1_weights, index).T).bfloat16().float()
            gate, up = (half.flatten(1) for half in products.unflatten(1, (-1, 2, 8)).unbind(2))
            gate, up = gate.clamp(max=activation_clamp), up.clamp(-activation_clamp, activation_clamp)
            inner = Format.Q8.round(torch.nn.functional.silu(gate) * up * factors[rows, places, None])
            total[rows] += (inner @ _expert(l2_weights, index).T).bfloat16()
    if num_ranks > 1:
        dist.all_reduce(total)
    y.copy_(total.split([len(parts[0]) for parts in sent])[rank])


FAKES = {
    "flash_mla": SimpleNamespace(get_mla_metadata=get_mla_metadata, flash_mla_with_kvcache=flash_mla_with_kvcache),
    "flashinfer": SimpleNamespace(mm_mxfp8=mm_mxfp8),
    "deep_gemm": SimpleNamespace(
        tf32_hc_prenorm_gemm=tf32_hc_prenorm_gemm,
        fp8_fp4_mqa_logits=fp8_fp4_mqa_logits,
        SymmBuffer=SymmBuffer,
        fp8_fp4_mega_moe=fp8_fp4_mega_moe,
        destroy_localizer=lambda: None,
        _C=SimpleNamespace(
            get_token_alignment_for_mega_moe=lambda: TOKEN_ALIGNMENT,
            get_symm_buffer_size_for_mega_moe=get_symm_buffer_size_for_mega_moe,
        ),
    ),
}


def use_fakes(patch):
    """Returns the list of the entries that are then called."""
    from finback_kernels.gpu import nvrtc

    called = []
    patch.setattr(entries, "is_installed", lambda entry: True)
    patch.setattr(entries, "_import", FAKES.__getitem__)
    patch.setattr(
        nvrtc, "watchers", [*nvrtc.watchers, lambda name, variant: called.extend([name] * (name in entries.ENTRIES))]
    )
    return called


def choose_as_blackwell(patch, device):
    """The table gives Blackwell's choices, but for the CUDA C++ kernels if there is no card to run them."""
    from finback_kernels import providers
    from finback_kernels.indexer import indexer_portable

    patch.setitem(cards.FEATURES, cards.capability(device), cards.FEATURES[10, 0])
    patch.setattr(cards, "_withdrawn", functools.cache(lambda device: set()))
    if device.type == "cpu":
        on_cpu = {
            op: tuple(row._replace(partners=()) for row in rows if not row.name.endswith(".cu"))
            for op, rows in providers.PROVIDERS.items()
        }
        patch.setattr(providers, "PROVIDERS", on_cpu)
        patch.setattr(providers.indexer, "select", indexer_portable.select)
