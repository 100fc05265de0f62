"""SGLang's flags that finback has no setting for: those that it passes over, and those that it refuses."""

from fnmatch import fnmatchcase
from typing import NamedTuple

# These change nothing here. `name=` takes a value, and `name*` stands for all that begin so.
_HARMLESS = (
    # It is always so.
    """trust_remote_code enable_mixed_chunk enable_dp_lm_head moe_dense_tp_size= enable_dense_mlp_attn_tp
    enable_fp32_lm_head skip_server_warmup sleep_on_idle enable_metrics_for_all_schedulers enable_multimodal
    speculative_use_rejection_sampling enable_tokenizer_batch_encode""",
    # They choose among SGLang's kernels, some of which round more coarsely than finback's.
    """attention_backend= decode_attention_backend= prefill_attention_backend= nsa_prefill_backend= nsa_decode_backend=
    dsa_prefill_backend= dsa_decode_backend= dsa_paged_mqa_logits_backend= dsa_triton_union= dsv4_prefill_backend=
    dsv4_attn_backend= bf16_gemm_backend= fp8_gemm_* fp4_gemm_* sampling_backend= grammar_backend= moe_runner_backend=
    flashinfer_* triton_attention_* disable_flashinfer_* enable_flashinfer_* enable_flashmla* enable_flashindexer
    enable_fused_* enable_lean_attention enable_tf32_matmul enable_nvidia_megakernel enable_amd_monokernel
    enable_deepseek_v4_fp4_indexer enable_fp4_indexer enable_dsa_fp4_indexer enable_dsa_fused_indexer
    enable_w4a4_mxfp4_megamoe disable_shared_experts_fusion enforce_shared_experts_fusion disable_chunked_prefix_cache
    prefill_kv_cache_dequant_dtype= enable_torch_compile* torch_compile_max_bs= model_impl= model_config_parser=
    disable_cuda_graph_padding cuda_graph_persistence* enable_cudagraph_gc""",
    # They choose how SGLang's ranks communicate and share small layers.
    """nccl_port= pre_warm_nccl deepep_* fuseep_mode= mooncake_ib_device= enable_symm_mem enable_torch_symm_mem
    enable_mscclpp enable_p2p_check enforce_disable_flashinfer_allreduce_fusion enable_aiter_* disable_aiter_*
    enable_two_batch_overlap enable_single_batch_overlap tbo_* boundary_reduction= enable_quant_communications
    enable_dp_attention_local_control_broadcast enable_tp_lm_head_all_to_all lm_head_vp_size= enable_waterfill
    enable_attn_tp_input_scattered disable_attn_tp_gather enable_shared_experts_attn_tp shared_experts_tp_size=
    enable_layernorm_sp layernorm_sp_* enable_megamoe_for_layernorm_sp""",
    # They choose how SGLang balances experts.
    """eplb_algorithm= ep_dispatch_algorithm= expert_distribution_recorder_buffer_size=""",
    # They tune SGLang's scheduler and the layout of its cache.
    """schedule_policy= schedule_conservativeness= max_prefill_tokens= prefill_max_requests=
    prefill_decode_interval* enable_prefill_delayer prefill_delayer_* min_free_slots_delay= enable_dynamic_chunking
    shortest_prefill_aging_factor= uniboost_gamma= enable_uniboost_gamma_ada retraction_policy= scheduler_recv_interval=
    num_continuous_decode_steps= radix_eviction_policy* radix_cache_backend= strip_thinking_cache c128_page_size=
    disable_hybrid_swa_memory enable_page_major_kv_layout enable_unified_memory hicache_*""",
    # They tune SGLang's hand-over from prefill to decode.
    "disaggregation_* num_reserved_decode_tokens= optimistic_prefill_attempts=",
    # They tune SGLang's drafting, which changes no output.
    """speculative_attention_mode= speculative_draft_attention_backend= speculative_moe_* speculative_dsa_topk_backend=
    speculative_dspark_sps_table_path= speculative_dspark_confidence_sts_path= speculative_dspark_lm_head_dtype=
    speculative_dspark_align_verify_tokens_to_graph_tier speculative_use_block_verification speculative_adaptive*
    speculative_token_map= speculative_draft_model_revision= speculative_draft_load_format= speculative_draft_sink_size=
    speculative_draft_window_size= speculative_draft_kv_cache_dtype= speculative_draft_model_quantization=
    speculative_enable_w4a4_mxfp4_megamoe""",
    # They tune SGLang's loader, processes and log.
    """model_loader_extra_config= weight_loader_* startup_weight_load_mode= checkpoint_prepare_on_startup warmups=
    detokenizer_worker_num= tokenizer_backend= enable_dynamic_batch_tokenizer dynamic_batch_*
    disable_tokenizer_batch_decode batch_notify_size= enable_http_worker_reuseport numa_node= gc_* log_level_http=
    soft_watchdog_timeout= decode_log_interval= uvicorn_access_log_* show_time_cost disable_outlines_disk_cache
    trace_modules=""",
    # They are for other kinds of model.
    """mamba_* enable_mamba_* max_mamba_* enable_int8_mamba_checkpoint int8_mamba_* linear_* enable_linear_* ple_*
    hybrid_cache_* inkling2_* enable_scattered_sconv qsa_* asr_* disable_normalize_embedding moe_ascend_* dllm_fdfo
    enable_precise_embedding_interpolation""",
    # They tune a feature that one of the flags below would have to turn on.
    """hisparse_config= hi_engram_config= lmcache_* flexkv_* unified_cache_* enable_linker_*
    encoder_bootstrap_port= encoder_transfer_backend=
    lora_backend= lora_target_modules= lora_eviction_policy= lora_use_virtual_experts lora_strict_loading
    lora_drain_wait_threshold= max_lora* max_loaded_loras= max_host_loras= max_device_loras= device_lora_*
    enable_lora_overlap_loading
    experts_shared_outer_loras elastic_ep_*
    max_ep_size= offload_* kt_* paged_experts_* cp_strategy=
    cp_kv_layout= dcp_comm_backend= dcp_replicate_q_proj mm_* image_processor_backend=
    enable_mm_* enable_prefix_mm_cache enable_broadcast_mm_*
    enable_token_space_processor trust_mm_* disable_fast_image_processor speculative_ngram_* speculative_dflash_*
    speculative_dfly_* speculative_domino_* http2_* grpc_response_timeout_secs= sidecar_args=
    watermark_* return_aux_hidden_state_layer_ids= sampling_mask_max_tokens= weight_cache_* remote_instance_*
    engine_info_bootstrap_port= forward_pass_metrics_*
    load_snapshot_publish_interval= tokenizer_metrics_custom_labels_header= export_metrics_to_file_dir= kv_canary_*""",
)

# What finback lacks, and the flags that ask for it. `name=value` gives the value that does not.
_LACKING = {
    "HTTP/2 or gRPC": "enable_http2 grpc_mode grpc_port sidecar",
    "path prefix": "fastapi_root_path",
    "separate server for the image tower": """encoder_only language_only encoder_urls encoder_register_urls
        enable_adaptive_dispatch_to_encoder""",
    "LoRA": "enable_lora lora_paths uno_lora_path",
    "way to change a server's role": "enable_pd_role_switch",
    "separate server for the drafter": "decoupled_spec_*",
    "socket for loads, but /v1/loads": "load_publish_endpoint",
    "cache outside the GPU but that of --enable-hierarchical-cache": """enable_lmcache enable_flexkv
        enable_hisparse enable_unified_cache_external_linker""",
    "weight offloading": "cpu_offload_gb offload_group_size=-1 enable_paged_experts kt_weight_path enable_hi_engram",
    "elastic expert parallelism": "elastic_ep_backend elastic_ep_join_* ep_join_* enable_elastic_expert_backup",
    "context parallelism": """attn_cp_size=1 dcp_size=1 enable_prefill_cp enable_nsa_prefill_context_parallel
        enable_dsa_prefill_context_parallel enable_cp_decode_attn_tp enable_dsa_cache_layer_split
        enable_kv_cache_sharding""",
    "data parallelism for weights": "moe_dp_size=1 dwdp_size=1 dense_dwdp_size=1 shared_experts_dwdp_size=1",
    "kernels that imitate a trainer's": "rl_on_policy_target",
    "second limit on running requests": "max_running_requests_cap",
    "sessions or stored responses": "enable_streaming_session enable_session_radix_cache enable_response_store",
    "tools of its own": "tool_server",
    "custom logit processors or watermarks": "enable_custom_logit_processor enable_watermark",
    "embeddings or hidden states": """is_embedding enable_mis prefill_only_disable_kv_cache enable_return_hidden_states
        return_hidden_states_mode enable_return_aux_hidden_states""",
    "server-wide defaults for these request fields": """preferred_sampling_params return_input_ids return_output_ids
        stream_response_default_include_usage""",
    "setting for the white space of JSON": "constrained_json_*",
    "filter on tokens while thinking": "enable_strict_thinking",
    "other source of templates than --chat-template": """trust_request_chat_template hf_chat_template_name
        completion_template""",
    "tokenizer but that of tokenizer.json": "tokenizer_mode=auto",
    "quantization at load": """quantization_param_path quantize_and_serve modelopt_* rl_quant_profile torchao_config
        indexer_kv_cache_dtype""",
    "other source of weights than files": """custom_weight_loader modelexpress_config weight_cache_mode decrypted_*
        checkpoint_engine_wait_weights_before_ready remote_instance_weight_loader_seed_instance_ip""",
    "way to verify or delete a checkpoint": "model_checksum delete_ckpt_after_loading",
    "record of each token's weight version": "enable_prefill_weight_versions",
    "other kinds of decoding": "dllm_algorithm* enable_multi_layer_eagle training_free_loop",
    "other launcher or platform": "use_ray gated_launch_port custom_sigquit_handler mlx_enable_sampling",
    "record of each draft": "spec_trace_dir",
    "log but standard error": "log_requests_target crash_dump_folder",
    "metrics but those of docs/metrics.md": """enable_mfu_metrics enable_forward_pass_metrics extra_metric_labels
        tokenizer_metrics_allowed_custom_labels bucket_* prompt_tokens_buckets generation_tokens_buckets
        export_metrics_to_file stat_loggers""",
    "equivalent of this debugging aid": """debug_* forward_hooks msprobe_dump_config kv_canary enable_profile_cuda_graph
        enable_layerwise_nvtx_marker log_schedule_decisions enable_request_time_stats_logging""",
}

OTHER_SPELLINGS = {
    "attention_context_parallel_size": "attn_cp_size",
    "decode_context_parallel_size": "dcp_size",
    "moe_data_parallel_size": "moe_dp_size",
    "disable_decoder_bounded_replay": "no_enable_decoder_swa_bounded_replay",
}

_EXPERT_TRANSPORTS = ("deepep", "deepep_v2", "mooncake", "nixl", "pplx", "flashinfer_megamoe")
# By flag and value: finback's own way to the same result.
SUBSTITUTES = {
    **{("moe_a2a_backend", name): "megamoe" for name in (*_EXPERT_TRANSPORTS, "flashinfer_nvlink_one_sided")},
    **{("load_format", name): "safetensors" for name in ("fastsafetensors", "instanttensor")},
    ("dsa_topk_backend", "torch"): "finback",
    ("log_level", "warn"): "warning",
}


class SglangFlag(NamedTuple):
    """One entry of the tables above."""

    pattern: str
    is_switch: bool = False  # known to take no value
    lacking: str = ""  # the feature that it asks for; empty if it is harmless
    off_value: str = ""


SGLANG_FLAGS = (
    *(
        SglangFlag(word.partition("=")[0], lacking=feature, off_value=word.partition("=")[2])
        for feature, words in _LACKING.items()
        for word in words.split()
    ),
    *(SglangFlag(word.rstrip("="), word[-1] not in "=*") for words in _HARMLESS for word in words.split()),
)


def find_sglang_flag(name: str) -> SglangFlag | None:
    """A flag that asks for something outranks a pattern that would pass over it."""
    return next((entry for entry in SGLANG_FLAGS if fnmatchcase(name, entry.pattern)), None)
