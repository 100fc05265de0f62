"""One decoder for Llama, Qwen3, Qwen3-MoE, Mixtral and GraniteMoE."""

from finback.models.gqa.allocation import allocate, skipped_patterns
from finback.models.gqa.sample import sample_settings

__all__ = ["allocate", "sample_settings", "skipped_patterns"]
