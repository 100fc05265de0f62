"""SGLang's environment variables. finback reads one, and says what to pass for each other that is set and matters."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple

from finback.config.flags import ServerArgs
from finback.config.pipeline import PARTITION_VARIABLE

logger = logging.getLogger(__name__)

_OFF = ("", "0", "false", "no", "n")


class _Advice(NamedTuple):
    text: str
    is_met: Callable[[ServerArgs], object] = lambda _: False  # by the flags as they are
    idle_values: tuple[str, ...] = _OFF  # those that ask for what finback does anyway


def _template_sets(*names: str) -> Callable[[ServerArgs], bool]:
    return lambda flags: any(name in (flags.default_chat_template_kwargs or {}) for name in names)


_ENGRAM = _Advice(
    """pass --engram-config '{"placement": "cpu"}'""",
    lambda flags: flags.engram_config and flags.engram_config.placement == "cpu",
)
_EFFORT = _Advice(
    """pass --default-chat-template-kwargs '{"reasoning_effort": "LEVEL"}'""", _template_sets("reasoning_effort")
)
_LIMIT_OFF = ("", "-1")
_TIMEOUT = _Advice("no request times out; --max-queued-requests bounds the queue", idle_values=(*_LIMIT_OFF, "0"))

ADVICE = {
    "SGLANG_ENABLE_DSV41_ENGRAM_HOST_TABLE": _ENGRAM,
    "SGLANG_DSV41_ENGRAM_HOST_TABLE_LAYOUT": _ENGRAM,
    "SGLANG_RETURN_ORIGINAL_LOGPROB": _Advice(
        "pass --return-original-logprob", lambda flags: flags.return_original_logprob
    ),
    "SGLANG_DEFAULT_THINKING": _Advice(
        """pass --default-chat-template-kwargs '{"thinking": true}'""", _template_sets("thinking", "enable_thinking")
    ),
    "SGLANG_DSV4_REASONING_EFFORT": _EFFORT,
    "SGLANG_DSV41_REASONING_EFFORT": _EFFORT,
    "SGLANG_ADMIN_API_KEY": _Advice(
        "that key guards no route until you pass --admin-api-key", lambda flags: flags.admin_api_key, ("",)
    ),
    "SGLANG_TIMEOUT_KEEP_ALIVE": _Advice("pass --timeout-keep-alive"),
    "SGLANG_RAGGED_VERIFY_MODE": _Advice(
        "pass --speculative-full-verify-rows: 0 verifies every draft, as static does",
        lambda flags: flags.speculative_full_verify_rows is not None,
    ),
    "SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH": _Advice(
        "pass --disable-draft-cuda-graph", lambda flags: flags.disable_draft_cuda_graph
    ),
    "SGLANG_DSV4_DECODER_TAIL_GRAPH_MAX_ROWS": _Advice(
        "pass --cuda-graph-bs-tail", lambda flags: flags.cuda_graph_bs_tail, ("",)
    ),
    "SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK": _Advice(
        "MegaMoE's buffers follow --chunked-prefill-size", lambda flags: flags.chunked_prefill_size
    ),
    "SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE": _Advice(
        "pass --moe-a2a-backend megamoe", lambda flags: flags.moe_a2a_backend == "megamoe"
    ),
    "SGLANG_RADIX_FORCE_MISS": _Advice("pass --disable-radix-cache", lambda flags: flags.disable_radix_cache),
    "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": _Advice(
        """pass --json-model-override-args '{"max_position_embeddings": N}'""",
        lambda flags: "max_position_embeddings" in (flags.json_model_override_args or {}),
    ),
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": _Advice("pass --disaggregation-timeout"),
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": _Advice("pass --disaggregation-timeout"),
    "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": _Advice(
        "pass --file-storage-path", lambda flags: flags.file_storage_path
    ),
    "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE": _Advice(
        """pass --hicache-storage-backend-extra-config '{"max_size": "SIZE"}'"""
    ),
    "SGLANG_HICACHE_MOONCAKE_CONFIG_PATH": _Advice("pass --hicache-storage-backend-extra-config @FILE"),
    "SGLANG_USE_MODELSCOPE": _Advice("ids are fetched from Hugging Face; pass --model-path with a folder"),
    # finback has no flag for these.
    "SGLANG_MAX_THINK_TOKENS": _Advice("send max_thinking_tokens with each request", idle_values=_LIMIT_OFF),
    "SGLANG_MAX_NEW_TOKENS_LIMIT": _Advice("only --context-length limits a request's max_tokens"),
    "SGLANG_TOOL_STRICT_LEVEL": _Advice('send "strict": true with each tool'),
    "SGLANG_REQ_WAITING_TIMEOUT": _TIMEOUT,
    "SGLANG_REQ_RUNNING_TIMEOUT": _TIMEOUT,
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE": _Advice("pass --enable-deterministic-inference"),
    "SGLANG_SIMULATE_ACC_LEN": _Advice(
        "no server simulates acceptance; run `finback bench speculation`", idle_values=_LIMIT_OFF
    ),
    "SGLANG_DSV4_FP4_EXPERTS": _Advice(
        "the checkpoint's tensors say what its experts are", idle_values=(*_OFF, "true", "1")
    ),
}


def report_environment(flags: ServerArgs) -> None:
    """No value is shown, since it may be a key."""
    others = []
    for name in sorted(name for name in os.environ if name.startswith("SGLANG_") and name != PARTITION_VARIABLE):
        if (advice := ADVICE.get(name)) is None:
            others.append(name)
        elif os.environ[name].strip().lower() not in advice.idle_values and not advice.is_met(flags):
            logger.warning("finback does not read %s; %s", name, advice.text)
    if others:
        logger.warning("finback does not read %s", ", ".join(others))
