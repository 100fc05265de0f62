"""DeepSeek-V3.2."""

from finback.models.deepseek_v32.model import allocate, skipped_patterns
from finback.models.deepseek_v32.sample import sample_settings

__all__ = ["allocate", "sample_settings", "skipped_patterns"]
