"""Every field of SGLang's, vLLM's, OpenAI's and Anthropic's requests: it works, changes nothing, or is refused.

A field that none of them has on a route is ignored there, as SGLang does. A dot leads into an object.
"""

from collections.abc import Callable
from enum import Flag, auto
from typing import Any, NamedTuple

from finback.errors import RequestError
from finback.tokenizer.extras import TOP_P_IDS, only_asks_for_top_p_ids
from finback.tokenizer.fields import TRUTHS, read_value

Json = dict[str, Any]


class Api(Flag):
    GENERATE = auto()
    SAMPLING = auto()  # the `sampling_params` of `/generate`
    COMPLETIONS = auto()
    CHAT = auto()
    MESSAGES = auto()
    RESPONSES = auto()
    TOKENIZE = auto()
    DETOKENIZE = auto()


OPENAI = Api.COMPLETIONS | Api.CHAT
CHATS = Api.CHAT | Api.MESSAGES | Api.RESPONSES
V1 = Api.COMPLETIONS | CHATS
ALL = Api.GENERATE | V1
SAMPLED = Api.SAMPLING | V1


class Works(NamedTuple):
    """The route reads it."""

    apis: Api
    names: str


class Alias(NamedTuple):
    """Another spelling of `target`, which outranks it."""

    apis: Api
    names: str
    target: str
    kind: type


class Inert(NamedTuple):
    """Neither the prompt nor the reply depends on it."""

    apis: Api
    names: str
    reason: str


class Refused(NamedTuple):
    """It gets 400, unless it is null or asks for nothing: it is one of `off`, or the body `is_off`."""

    apis: Api
    names: str
    feature: str
    off: tuple[Any, ...] = (False, "", [], {})
    is_off: Callable[[Json], bool] = lambda body: False


Row = Works | Alias | Inert | Refused


def _keeps_all(body: Json) -> bool:
    edits = _find(body, "context_management.edits")
    return isinstance(edits, list) and all(isinstance(edit, dict) and edit.get("keep") == "all" for edit in edits)


def _includes_no_logprobs(body: Json) -> bool:
    """All else that it can name belongs to hosted tools, or stands in for reasoning that comes back whole anyway."""
    return isinstance(body["include"], list) and "message.output_text.logprobs" not in body["include"]


TABLE: tuple[Row, ...] = (
    Works(ALL, "stream rid cache_salt extra_key routing_key routed_dp_rank data_parallel_rank max_thinking_tokens"),
    Works(ALL, "bootstrap_host bootstrap_port bootstrap_room priority"),
    Works(Api.GENERATE, "text input_ids sampling_params require_reasoning return_prompt_token_ids return_logprob"),
    Works(Api.GENERATE, "logprob_start_len top_logprobs_num token_ids_logprob return_text_in_logprobs image_data"),
    Works(Api.GENERATE | OPENAI, "return_routed_experts routed_experts_start_len"),
    Works(Api.GENERATE, "external_trace_header"),
    Works(Api.GENERATE | Api.CHAT, "return_indexer_topk return_sampling_mask"),
    Works(Api.SAMPLING, "max_new_tokens min_new_tokens sampling_seed"),
    Works(SAMPLED, "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias"),
    Works(SAMPLED, "stop_regex stop_token_ids ignore_eos no_stop_trim skip_special_tokens stream_interval"),
    Works(SAMPLED, "json_schema regex ebnf"),
    Works(SAMPLED & ~Api.MESSAGES, "stop"),
    Works(Api.SAMPLING | OPENAI, "n"),
    Works(V1, "model seed min_tokens"),
    Works(OPENAI | Api.MESSAGES, "max_tokens"),
    Works(OPENAI, "logprobs response_format return_token_ids"),
    Works(OPENAI, "stream_options.include_usage stream_options.continuous_usage_stats"),
    Works(Api.COMPLETIONS, "prompt echo"),
    Works(CHATS | Api.TOKENIZE, "tools tool_choice chat_template_kwargs"),
    Works(Api.CHAT | Api.MESSAGES | Api.TOKENIZE, "messages thinking"),
    Works(Api.CHAT | Api.MESSAGES, "thinking.budget_tokens"),
    Works(Api.CHAT | Api.TOKENIZE, "reasoning_effort continue_final_message"),
    Works(Api.CHAT | Api.RESPONSES, "parallel_tool_calls"),
    Works(Api.CHAT | Api.RESPONSES | Api.TOKENIZE, "reasoning.effort"),
    Works(Api.CHAT, "max_completion_tokens top_logprobs separate_reasoning stream_reasoning"),
    Works(Api.CHAT, "input_ids return_prompt_token_ids return_meta_info"),
    Works(Api.MESSAGES, "system stop_sequences output_config.effort output_config.format"),
    Works(Api.RESPONSES, "input instructions max_output_tokens text.format metadata"),
    Works(Api.TOKENIZE, "prompt response_format"),
    Works(Api.GENERATE | Api.COMPLETIONS | Api.TOKENIZE, "add_special_tokens"),
    Works(Api.DETOKENIZE, "tokens skip_special_tokens"),
    Alias(V1, "include_stop_str_in_output", "no_stop_trim", bool),
    Alias(V1, "thinking_token_budget", "max_thinking_tokens", int),
    Inert(ALL, "request_id session_id conversation_id user safety_identifier custom_labels", "a label"),
    Inert(Api.CHAT | Api.MESSAGES, "metadata", "a label"),
    Inert(Api.TOKENIZE | Api.DETOKENIZE, "model", "a label"),
    Inert(Api.GENERATE, "received_time http_worker_ipc", "a label"),
    Inert(ALL, "kv_hints service_tier speed prediction", "a hint on speed"),
    Inert(ALL, "bootstrap_pair_key decode_tp_size disagg_prefill_dp_rank", "the two servers tell each other"),
    Inert(CHATS, "prompt_cache_key prompt_cache_retention cache_control diagnostics", "every prefix is cached"),
    Inert(CHATS, "prompt_cache_options.mode prompt_cache_options.ttl", "every prefix is cached"),
    Inert(CHATS, "prompt_cache_options.comparison_response_id", "every prefix is cached"),
    Inert(CHATS, "store storage_routing access_programs inference_geo billing_policy", "for a hosted account"),
    Inert(CHATS, "user_profile_id workspace_id betas fallbacks fallback_credit_token", "for a hosted account"),
    Inert(CHATS, "verbosity text.verbosity reasoning.context", "the models' formats have no such setting"),
    Inert(CHATS, "reasoning.summary reasoning.generate_summary", "the whole thought comes back"),
    Inert(CHATS, "thinking.display thinking.block_binding", "the whole thought comes back"),
    Inert(V1, "stream_options.include_obfuscation", "it only pads events"),
    Inert(SAMPLED, "spaces_between_special_tokens", "only Transformers' slow tokenizers heed it"),
    Inert(
        ALL | Api.TOKENIZE,
        """mm_hashes mm_routing_labels mm_content_hashes mm_processor_kwargs media_io_kwargs images_config
        max_dynamic_patch min_dynamic_patch image_max_dynamic_patch""",
        "an image is known by its pixels, and sized by the model's config",
    ),
    Inert(
        ALL | Api.TOKENIZE,
        """mm_payload return_mm_kwargs use_audio_in_video video_config image doc_split_options
        video_max_dynamic_patch need_wait_for_mm_inputs num_items_assigned encoder_urls
        encoder_handoff return_bytes routed_experts_prompt_start
        return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64 length_penalty truncation_side
        max_tool_calls background_options""",
        "it only qualifies something that is refused",
    ),
    Inert(V1 & ~Api.CHAT | Api.TOKENIZE, "sampling_logprobs_mode", "it only qualifies something that is refused"),
    Inert(Api.GENERATE, "modalities", "every image is read in the same way"),
    Refused(Api.GENERATE, "video_data audio_data", "video or audio"),
    Refused(Api.CHAT, "audio", "audio"),
    Refused(Api.CHAT, "modalities", "any output but text", ([], ["text"])),
    Refused(ALL, "input_embeds prompt_embeds positional_embed_overrides", "embeddings as input"),
    Refused(ALL, "lora_path lora_id", "LoRA"),
    Refused(ALL, "session_params", "sessions"),
    Refused(ALL | Api.SAMPLING, "custom_logit_processor vllm_xargs", "custom logit processors"),
    Refused(ALL, "custom_params", "custom logit processors"),
    Refused(Api.SAMPLING, "custom_params", f"custom parameters but {TOP_P_IDS}", is_off=only_asks_for_top_p_ids),
    Refused(Api.GENERATE | Api.CHAT, "sampling_logprobs_mode", "the logprobs of all kept tokens", ("selected",)),
    Refused(
        Api.MESSAGES | Api.RESPONSES | Api.TOKENIZE,
        "return_routed_experts routed_experts_start_len",
        "this here; use /generate",
        (0,),
    ),
    Refused(V1 & ~Api.CHAT | Api.TOKENIZE, "return_indexer_topk return_sampling_mask", "this here; use /generate"),
    Refused(ALL | Api.SAMPLING, "watermark watermarking", "watermarks"),
    Refused(SAMPLED, "structural_tag", "structural tags; use json_schema, regex, ebnf or strict tools"),
    Refused(
        V1,
        "structured_outputs guided_json guided_regex guided_choice guided_grammar",
        "vLLM's spelling of a grammar; use json_schema, regex or ebnf",
    ),
    Refused(
        Api.SAMPLING,
        "stop_strs stop_regex_strs stop_str_max_len stop_regex_max_len is_normalized ebnf_full_assistant",
        "the values that SGLang derives for itself",
    ),
    Refused(SAMPLED, "use_beam_search", "beam search"),
    Refused(SAMPLED, "beam_width", "beam search", (0, 1)),
    Refused(
        Api.COMPLETIONS, "best_of", "choosing among samples; use n", (1,), lambda body: body["best_of"] == body.get("n")
    ),
    Refused(V1, "allowed_token_ids bad_words", "lists of allowed or banned tokens; use logit_bias"),
    Refused(V1, "repetition_detection", "ending an output that repeats itself"),
    Refused(V1, "truncate_prompt_tokens", "cutting one request's prompt; see --allow-auto-truncate", ()),
    Refused(Api.RESPONSES, "truncation", "dropping items to fit the context", ("disabled",)),
    Refused(Api.COMPLETIONS, "suffix", "text after the completion"),
    Refused(Api.CHAT, "add_special_tokens", "special tokens beyond the chat format's own"),
    Refused(
        Api.CHAT | Api.TOKENIZE,
        "add_generation_prompt",
        "a prompt that opens no reply; see continue_final_message",
        (True,),
        lambda body: bool(body.get("continue_final_message")),
    ),
    Refused(Api.CHAT | Api.TOKENIZE, "chat_template documents", "a request's own template or its documents"),
    Refused(Api.CHAT, "task", "DeepSeek's quick instructions"),
    Refused(Api.CHAT, "echo", "repeating the last message"),
    Refused(CHATS, "include_reasoning", "hiding the reasoning", (True,)),
    Refused(Api.CHAT, "functions function_call", "this older form of tools", ([], "none", "auto")),
    Refused(CHATS, "web_search_options", "web search", (False,)),
    Refused(CHATS, "moderation", "moderation"),
    Refused(CHATS, "prompt_cache_options.prewarm", "a request without a reply; ask for one token"),
    Refused(CHATS, "reasoning.mode reasoning.experimental", "other modes of reasoning", ("standard", {})),
    Refused(CHATS, "compaction context_management", "editing the context", ([], {}), _keeps_all),
    Refused(
        CHATS,
        "previous_response_id previous_input_messages conversation thread",
        "stored conversations; send the earlier turns",
    ),
    Refused(Api.RESPONSES, "prompt", "stored prompts"),
    Refused(Api.GENERATE | Api.RESPONSES, "background", "background responses"),
    Refused(Api.RESPONSES, "top_logprobs", "logprobs on this route; use /v1/chat/completions"),
    Refused(Api.RESPONSES, "include", "logprobs on this route; use /v1/chat/completions", ([],), _includes_no_logprobs),
    Refused(Api.MESSAGES, "mcp_servers container", "tools that the server runs"),
    Refused(Api.MESSAGES, "output_format", "this older field; use output_config.format"),
    Refused(Api.MESSAGES, "output_config.task_budget", "a budget for a whole task"),
    Refused(Api.MESSAGES, "resumption", "resuming a reply", ({"type": "disabled"},)),
    Refused(Api.MESSAGES, "server_timeout_minutes", "a time limit for one request", ()),
    Refused(OPENAI, "prompt_logprobs", "this spelling; use /generate's logprob_start_len", ()),
    Refused(ALL, "logprob_token_ids token_ids_logprob_rows", "this form; use /generate's token_ids_logprob"),
    Refused(
        ALL | Api.TOKENIZE,
        """return_hidden_states return_entropy
        return_flat_raw_sampling_mask return_flat_raw_top_logprobs return_flat_raw_output_top_logprobs
        return_cached_tokens_details return_spec_tokens_details return_input_ids_in_sglext return_output_ids_in_sglext
        return_tokens_as_token_ids return_token_offsets return_token_strs return_prompt_text return_weight_versions
        enable_response_messages stream_options.include_internal_content""",
        "adding this to a reply",
    ),
    Refused(Api.GENERATE, "decision_layout multi_item_delimiter_indices token_indices_to_pool", "scoring models"),
    Refused(Api.GENERATE, "bidir_prefix_len", "attention in both directions", (-1, 0)),
    Refused(Api.GENERATE, "no_logs", "keeping one request out of the log"),
    Refused(Api.GENERATE, "log_metrics", "keeping one request out of the metrics", (True,)),
    Refused(
        ALL,
        "kv_transfer_params ec_transfer_params",
        "vLLM's hand-over between servers; use bootstrap_host, bootstrap_port and bootstrap_room",
        ("", [], {}),
    ),
)
ROWS = {api: {name: row for row in TABLE if api in row.apis for name in row.names.split()} for api in Api}
_CHECKED = {api: {name: row for name, row in ROWS[api].items() if isinstance(row, Alias | Refused)} for api in Api}


def check_fields(body: Json, api: Api) -> Json:
    """Returns the body with its aliases spelled out."""
    for name, row in _CHECKED[api].items():
        if (value := _find(body, name) if "." in name else body.get(name)) is None:
            continue
        if isinstance(row, Refused) and not (_is_among(value, row.off) or row.is_off(body)):
            raise RequestError(name, f"finback does not support {row.feature}")
        if isinstance(row, Alias) and body.get(row.target) is None:
            body = body | {row.target: read_value(name, value, row.kind)}
    return body


def _find(body: Json, name: str) -> Any:
    outer, inner = name.split(".")
    return part.get(inner) if isinstance(part := body.get(outer), dict) else None


def _is_among(value: Any, off: tuple[Any, ...]) -> bool:
    """A batch gives a list, with a value for each prompt."""
    if isinstance(value, list) and value:
        return value in off or all(item in (None, "", [], {}) or (item is False and False in off) for item in value)
    return value in off or (isinstance(value, str) and TRUTHS.get(value.lower(), value) in off)
