"""Attention over the KV cache: sparse, latent (MLA) and paged (GQA), and the query projection."""
