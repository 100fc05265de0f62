"""DeepSeek-V4-Flash and V4-Pro."""

from finback.models.deepseek_v4.model import allocate, skipped_patterns
from finback.models.deepseek_v4.sample import sample_settings

__all__ = ["allocate", "sample_settings", "skipped_patterns"]
