// FP8 activations times FP8 or FP4 weights on Hopper, for dense GEMMs, output groups and routed experts.
//
// The weights are the 64-row side of the tensor core's product and the tokens its N side, so a few tokens waste
// nothing. They arrive in fragment order (see tiles.py), 128 outputs to a unit, and FP4 is widened to E5M2 in
// registers with its block's exponent added: no scale is left inside the loop. The rare FP8 unit whose scales are too
// far apart for that takes a slower loop, which rescales its sums from record to record.
//
// A tile is at most TOKENS rows by UNITS units, and CONSUMERS warpgroups multiply it. There are three kinds of block,
// each in a header below. They are made of the parts in the headers named gemm_*.cuh.
//
// Macros: FP4, GATED (SwiGLU on interleaved rows), LANE_EXPERTS (the routed experts over 32, or 0), RAGGED (K is no
// multiple of 128), TOKENS, UNITS, CONSUMERS, EXCHANGE (the experts' tokens come from all ranks; see exchange.cuh),
// HELD_CHUNKS (if not 0, x is BF16 and a lane holds this many chunks of a row; see gemm_inputs.cuh), NORMS (x is the
// latents of `store_window`), RUN (see dense_block.cuh).

#if LANE_EXPERTS  // a name of its own, for profiles
#define tiled_gemm tiled_experts
#endif

#if CONSUMERS > 1 && LANE_EXPERTS
#include "gemm/experts_block.cuh"
#elif CONSUMERS > 1
#include "gemm/dense_block.cuh"
#else
#include "gemm/narrow_block.cuh"
#endif
