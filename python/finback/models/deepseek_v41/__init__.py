"""DeepSeek-V4.1."""

from finback.models.deepseek_v41.model import allocate, skipped_patterns
from finback.models.deepseek_v41.sample import sample_settings

__all__ = ["allocate", "sample_settings", "skipped_patterns"]
