"""The launch flags, resolved and validated once."""

from typing import Any, Literal

import msgspec

from finback.config.flags import KvEventsFlags
from finback.config.keys import Keys
from finback.config.model import ModelConfig
from finback.config.speculation import SpeculativeConfig
from finback.config.storage import StorageConfig
from finback.config.tls import TlsConfig
from finback.config.tracing import TraceConfig
from finback.config.vision import VisionConfig


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """Every field is concrete, except the pool sizes, which the worker settles (`messages.plans.Capacity`)."""

    model: ModelConfig
    model_path: str
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    load_format: Literal["auto", "dummy"] = "auto"
    engram_placement: Literal["gpu", "cpu"] = "gpu"
    dsa_topk_backend: str = "finback"  # as asked for; the worker falls back to its own kernel
    disable_self_test: bool = False
    base_gpu_id: int = 0
    random_seed: int = 0
    return_original_logprob: bool = False
    log_level: str = "info"
    watchdog_timeout: float = 300.0

    json_model_override_args: dict[str, Any] | None = None  # `model` has them; a new checkpoint gets them too
    weight_version: str = "default"  # at start-up
    enable_deterministic_inference: bool = False
    enable_memory_saver: bool = False
    enable_weights_cpu_backup: bool = False
    enable_draft_weights_cpu_backup: bool = False
    enable_return_routed_experts: bool = False
    enable_return_indexer_topk: bool = False
    open_training_routes: bool = False
    load_balance_method: str | None = None  # only shown

    tp_size: int = 1  # the ranks of one replica, or of each of its pipeline stages
    attn_dp_size: int = 1  # its attention groups
    ep_size: int = 1  # the shares that its experts are dealt into
    dp_size: int = 1  # replicas
    pp_size: int = 1  # a replica's pipeline stages
    pp_layer_partition: tuple[int, ...] = ()  # the layers of each; empty if there is one
    pp_async_batch_depth: int = 0  # micro-batches beyond one for each stage
    pp_max_micro_batch_size: int | None = None
    moe_a2a_backend: Literal["none", "megamoe"] = "none"
    enable_eplb: bool = False
    ep_num_redundant_experts: int = 0
    init_expert_location: str = "trivial"
    eplb_rebalance_num_iterations: int = 1000
    eplb_rebalance_layers_per_chunk: int = 1
    eplb_min_rebalancing_utilization_threshold: float = 1.0
    expert_distribution_recorder_mode: str | None = None
    expert_balancedness_report_mode: str = "off"
    disable_custom_all_reduce: bool = False
    loopback_ranks: int = 1
    enable_nccl_nvls: bool = False
    gpu_id_step: int = 1
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None  # "host:port"
    dist_timeout: float = 600.0

    disaggregation_mode: Literal["null", "prefill", "decode"] = "null"
    disaggregation_bootstrap_port: int = 0
    disaggregation_transfer_backend: str = "mooncake"  # only reported: NIXL serves either
    disaggregation_timeout: float = 60.0

    # Sizes and limits are those of one attention group.
    context_length: int
    page_size: int = 16
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    swa_full_tokens_ratio: float | None = None
    swa_prefix_tails: int | None = None
    max_running_requests: int = 32
    max_queued_requests: int | None = None
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    priority_scheduling_preemption_threshold: int = 10
    disable_priority_preemption: bool = False
    chunked_prefill_size: int = 2048  # the most tokens in one step, decode tokens included
    step_time_budget: float = 0.0  # milliseconds, for a step that decoding requests wait for; 0 for none
    disable_radix_cache: bool = False
    enable_hierarchical_cache: bool = False
    hicache_ratio: float = 2.0
    hicache_size: float = 0.0  # GB of each rank; 0 leaves the size to the ratio
    hicache_storage_backend: Literal["file", "mooncake"] | None = None
    hicache_storage_prefetch_policy: str = "timeout"
    storage: StorageConfig | None = None  # that backend's settings
    kv_events: KvEventsFlags | None = None
    disable_overlap_schedule: bool = False
    enable_decoder_swa_bounded_replay: bool = False
    enable_encoder_swa_bounded_replay: bool = False
    speculation: SpeculativeConfig | None = None
    language_model_only: bool = False
    vision: VisionConfig | None = None  # None if no images are served

    # Ascending bucket sizes; empty when that kind of step runs eagerly.
    cuda_graph_bs_decode: tuple[int, ...] = ()  # requests
    cuda_graph_bs_prefill: tuple[int, ...] = ()  # tokens
    cuda_graph_bs_tail: tuple[int, ...] = ()  # tokens of the tail stage under decoder replay
    cuda_graph_max_seq_len_prefill: int | None = None

    # Read by the tokenizer process alone.
    enable_dp_attention: bool = False  # as given: `attn_dp_size` was spelled --dp-size
    served_model_name: str = ""
    tokenizer_path: str = ""
    tokenizer_folder: str = ""
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] = {}
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    sampling_defaults: Literal["model", "openai"] = "model"
    request_seed: int = 0  # seeds the requests that bring no seed; unlike `random_seed`, fresh on each launch
    stream_interval: int = 1
    incremental_streaming_output: bool = False
    allow_auto_truncate: bool = False
    enable_cache_report: bool = False
    enable_metrics: bool = False
    kv_cache_dtype: str = "auto"  # only reported: the model decides
    host: str = "127.0.0.1"
    port: int = 30000
    allowed_origins: list[str] | None = None
    tokenizer_worker_num: int = 1
    timeout_keep_alive: int = 900
    heartbeat_interval: float = 15.0
    shutdown_timeout: float = 600.0
    log_requests: bool = False
    log_requests_level: int = 2
    log_requests_format: Literal["text", "json"] = "text"
    allowed_media_domains: list[str] | None = None
    allow_private_media_hosts: bool = False
    media_url_max_file_size_mb: float = 64.0
    media_url_timeout: float = 3.0
    allowed_local_media_paths: list[str] | None = None
    allow_local_media_files: bool = True
    limit_mm_data_per_request: dict[str, int] | None = None
    default_priority_value: int | None = None
    abort_on_priority_when_disabled: bool = False
    keys: Keys = Keys()
    tls: TlsConfig | None = None  # other nodes' health checks use it too
    tracing: TraceConfig | None = None

    @property
    def shares_pages(self) -> bool:
        """Whether its pages meet another server's, so that it needs a `messages.identity.CacheIdentity`."""
        return self.disaggregation_mode != "null" or self.storage is not None

    @property
    def verify_width(self) -> int:
        """The most tokens of a decoding request in one step: its newest token and its drafts."""
        return 1 if self.speculation is None else self.speculation.num_drafts + 1

    @property
    def decode_buckets(self) -> tuple[int, ...]:
        """The decode graphs' sizes in tokens: for each number of requests, with all their drafts and with none."""
        sizes = self.cuda_graph_bs_decode
        plain = (size for size in sizes if self.speculation and self.speculation.may_shorten(size))
        return tuple(sorted({*plain, *(size * self.verify_width for size in sizes)}))

    @property
    def max_decode_tokens(self) -> int:
        return self.max_running_requests * self.verify_width

    @property
    def max_step_tokens(self) -> int:
        """Decode tokens alone may exceed the chunk size."""
        return max(self.chunked_prefill_size, self.max_decode_tokens)

    @property
    def attn_tp_size(self) -> int:
        return self.tp_size // self.attn_dp_size

    @property
    def places_experts(self) -> bool:
        """Whether choices go through a table of the experts' places, which also counts them."""
        counts = self.expert_distribution_recorder_mode is not None or self.expert_balancedness_report_mode != "off"
        return counts or self.enable_eplb or self.ep_num_redundant_experts > 0 or self.init_expert_location != "trivial"

    @property
    def moe_tp_size(self) -> int:
        return self.tp_size // self.ep_size

    @property
    def ranks_per_replica(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def num_ranks(self) -> int:
        return self.dp_size * self.ranks_per_replica

    @property
    def num_micro_batches(self) -> int:
        """The parts that a pipeline deals its decoding requests into."""
        return self.pp_size + self.pp_async_batch_depth

    @property
    def max_steps_in_flight(self) -> int:
        """Of a replica: one for each micro-batch, and the next."""
        return self.num_micro_batches + (not self.disable_overlap_schedule)

    @property
    def num_groups(self) -> int:
        """The attention groups of all replicas. Each has its own requests and prefix cache."""
        return self.dp_size * self.attn_dp_size

    @property
    def ranks_per_node(self) -> int:
        return self.num_ranks // self.nnodes
