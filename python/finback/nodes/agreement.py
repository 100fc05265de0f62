"""What must be equal on every node of a server."""

from typing import Any

import msgspec

from finback import __version__
from finback.config import Config
from finback.config.parsing import spelling

# Everything else must be equal, so that a new setting is compared unless it is listed here.
LOCAL_SETTINGS = frozenset(
    (
        *("node_rank", "dist_init_addr", "dist_timeout", "host", "port", "log_level"),
        *("model_path", "base_gpu_id", "gpu_id_step", "mem_fraction_static", "storage", "tls"),
        # Node 0 alone reads these.
        *("served_model_name", "tokenizer_path", "tokenizer_folder", "skip_tokenizer_init", "chat_template"),
        *("sampling_defaults", "request_seed", "stream_interval", "incremental_streaming_output"),
        *("allow_auto_truncate", "enable_cache_report", "enable_metrics", "kv_cache_dtype"),
        *("default_chat_template_kwargs", "reasoning_parser", "tool_call_parser", "keys"),
        *("tokenizer_worker_num", "weight_version", "open_training_routes", "json_model_override_args"),
        *("enable_dp_attention", "allowed_origins", "timeout_keep_alive", "heartbeat_interval", "shutdown_timeout"),
        *("default_priority_value", "abort_on_priority_when_disabled", "tracing"),
        *("load_balance_method", "log_requests", "log_requests_level", "log_requests_format"),
        *("allowed_media_domains", "allow_private_media_hosts", "media_url_max_file_size_mb", "media_url_timeout"),
        *("disaggregation_bootstrap_port", "disaggregation_transfer_backend", "kv_events"),
        *("allowed_local_media_paths", "allow_local_media_files", "limit_mm_data_per_request"),
    )
)
MAX_NAMED = 4  # one flag can change several resolved sizes
ABSENT = "absent"


def shared_settings(config: Config) -> dict[str, Any]:
    """By the names that a user knows them by, causes before their effects."""
    flags = msgspec.json.decode(msgspec.json.encode(config))
    model = flags.pop("model")["settings"]
    del flags["vision"]  # which follows from the model and --language-model-only
    flags["engram_config"] = flags.pop("engram_placement")
    return {
        "finback's version": __version__,
        **{f"the model's {key}": value for key, value in model.items()},
        **{spelling(name): value for name, value in flags.items() if name not in LOCAL_SETTINGS},
    }


def describe_mismatch(own: dict[str, Any], theirs: dict[str, Any], node_rank: int) -> str | None:
    pairs = {name: (own.get(name, ABSENT), theirs.get(name, ABSENT)) for name in own | theirs}
    found = [f"{name} is {a} on node 0 and {b} on node {node_rank}" for name, (a, b) in pairs.items() if a != b]
    if not found:
        return None
    more = f" and {len(found) - MAX_NAMED} more" if len(found) > MAX_NAMED else ""
    return f"the nodes differ: {', '.join(found[:MAX_NAMED])}{more}; launch each with the same flags and model"
