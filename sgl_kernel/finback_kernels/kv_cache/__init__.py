"""Writes to the KV cache, with the norms, RoPE, compressors and quantisers that precede them."""
