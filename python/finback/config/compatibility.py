"""SGLang's flags that finback has no setting for: those that it passes over, and those that it refuses."""

# These change nothing here: it is always so, or they choose among kernels that finback does not have.
IGNORED_SWITCHES = (
    "trust_remote_code",
    "enable_mixed_chunk",
    "enable_dp_lm_head",
    "skip_server_warmup",
    "disable_flashinfer_autotune",
    "disable_shared_experts_fusion",
    "disable_chunked_prefix_cache",
    "enable_flashinfer_allreduce_fusion",
    "enable_flashinfer_mla",
    "enable_flashmla",
    "enable_symm_mem",
    "enable_torch_symm_mem",
    "enable_mscclpp",
    "enable_p2p_check",
    "enable_torch_compile",
    "enable_two_batch_overlap",
    "enable_single_batch_overlap",
    "weight_loader_disable_mmap",
    "enable_metrics_for_all_schedulers",
    "sleep_on_idle",
)
IGNORED_OPTIONS = (
    "attention_backend",
    "decode_attention_backend",
    "prefill_attention_backend",
    "nsa_prefill_backend",
    "nsa_decode_backend",
    "dsa_prefill_backend",
    "dsa_decode_backend",
    "dsa_paged_mqa_logits_backend",
    "dsv4_prefill_backend",
    "bf16_gemm_backend",
    "speculative_dsa_topk_backend",
    "sampling_backend",
    "grammar_backend",
    "moe_runner_backend",
    "fp8_gemm_backend",
    "fp4_gemm_backend",
    "deepep_mode",
    "deepep_config",
    "torch_compile_max_bs",
    "model_loader_extra_config",
    "moe_dense_tp_size",
    "load_balance_method",
    "schedule_conservativeness",
    "log_level_http",
    "decode_log_interval",
    "max_prefill_tokens",
    "speculative_attention_mode",
    "speculative_draft_attention_backend",
    "speculative_moe_runner_backend",
    "speculative_moe_a2a_backend",
    "speculative_dspark_sps_table_path",
    "speculative_dspark_confidence_sts_path",
)

# By flag and value: finback's own way to the same result.
SUBSTITUTES = {("moe_a2a_backend", "deepep"): "megamoe", ("dsa_topk_backend", "torch"): "finback"}

# What finback lacks, and how the names of the flags that ask for it begin.
_LACKING = {
    "TLS": ("ssl_",),
    "image input": ("allowed_media_domains", "media_url_", "enable_multimodal", "mm_", "limit_mm_"),
    "LoRA": ("enable_lora", "lora_", "max_lora", "max_loaded_loras"),
    "disaggregated serving": ("disaggregation_",),
    "cache outside the GPU": ("enable_hierarchical_cache", "hicache_", "enable_lmcache"),
    "weight offloading": ("cpu_offload_gb", "offload_"),
    "expert rebalancing": ("enable_eplb", "eplb_", "ep_num_redundant_experts", "init_expert_location"),
    "context parallelism": ("attn_cp_size", "enable_nsa_prefill_context_parallel"),
    "results that are the same in every batch": ("enable_deterministic_inference",),
    "priorities": ("enable_priority_scheduling",),
    "custom logit processors": ("enable_custom_logit_processor",),
    "embeddings or hidden states": ("is_embedding", "enable_return_hidden_states"),
    "request log": ("log_requests",),
    "tracing": ("enable_trace", "otlp_"),
    "way to release memory": ("enable_memory_saver",),
}


def lacking_feature(name: str) -> str | None:
    return next((feature for feature, beginnings in _LACKING.items() if name.startswith(beginnings)), None)
