"""The launch flags, declared once for the command line and for `Engine`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_BOOTSTRAP_PORT = 8998

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Index = Annotated[int, Meta(ge=0, lt=2**31)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
Fraction = Annotated[float, Meta(gt=0, le=1)]
Seconds = Annotated[float, Meta(ge=0, le=1e6)]
Origin = Annotated[str, Meta(pattern=r"^(\*|null|[\w+.-]+://[^/\s]*/?)$")]
Host = Annotated[str, Meta(pattern=r"^([\w.-]+|\[?[0-9a-fA-F.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*\]?)$")]
Folder = Annotated[str, Meta(min_length=1)]
Buckets = Annotated[list[Count], Meta(min_length=1)]


def about(description: str, *aliases: str, group: str | None = None) -> Meta:
    """Describes a flag. A `group` starts a section of `--help`."""
    return Meta(description=description, extra={"aliases": aliases, "group": group})


class EngramFlags(Struct, frozen=True, forbid_unknown_fields=True):
    placement: Literal["gpu", "cpu"] | None = None
    # These two choose among SGLang's ways to shard and read the tables, which give the same results.
    replication: Literal["none", "per_node", "group_shards"] = "none"
    lookup: Literal["auto", "all_reduce", "reduce_scatter", "all_to_all", "peer_read"] = "auto"


class GraphStageFlags(Struct, frozen=True, forbid_unknown_fields=True):
    backend: Literal["full", "breakable", "disabled"] | None = None
    max_bs: Count | None = None
    bs: Buckets | None = None


class GraphFlags(Struct, frozen=True, forbid_unknown_fields=True):
    decode: GraphStageFlags = GraphStageFlags()
    prefill: GraphStageFlags = GraphStageFlags()


class KvEventsFlags(Struct, frozen=True, forbid_unknown_fields=True):
    publisher: Literal["null", "zmq"] = "null"
    endpoint: str | None = None
    bind: bool | None = None
    replay_endpoint: str | None = None
    buffer_steps: Annotated[int, Meta(ge=0, le=10**8)] = 10_000  # the batches that can be replayed
    hwm: Index = 100_000
    topic: str = ""
    # SGLang's queue is not needed, and its two formats differ only in what finback has no use for.
    max_queue_size: Index = 100_000
    format: Literal["default", "dynamo"] = "default"


class ServerArgs(Struct, frozen=True, kw_only=True):
    """The flags as given. `None` leaves the choice to `resolve_config`."""

    model_path: Annotated[str, about("a folder or a Hugging Face id", "model", group="model")] = DEFAULT_MODEL
    revision: Annotated[str | None, about("the branch, tag or commit of a Hugging Face model")] = None
    download_dir: Annotated[str | None, about("the cache folder for Hugging Face models")] = None
    tokenizer_path: Annotated[str | None, about("a folder or id with tokenizer.json, if not the model's")] = None
    skip_tokenizer_init: Annotated[bool, about("load no tokenizer: ids in, ids out")] = False
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], about("dummy gives random weights")] = "auto"
    json_model_override_args: Annotated[dict[str, Any] | None, about("JSON laid over config.json")] = None
    context_length: Annotated[Count | None, about("the limit on prompt plus output, if below the model's")] = None
    device: Annotated[Literal["auto", "cuda", "cpu"], about("auto takes a GPU if torch can use one")] = "auto"
    base_gpu_id: Annotated[Index, about("the first visible GPU to use")] = 0
    dtype: Annotated[
        Literal["auto", "bfloat16", "bf16", "float32", "float"], about("auto is bfloat16; float32 is exact and slow")
    ] = "auto"
    quantization: Annotated[Literal["auto", "fp8", "modelopt_fp4"] | None, about("must be the checkpoint's own")] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8_e4m3", "bfloat16", "bf16"], about("must be the model's own: fp8_e4m3 for DeepSeek")
    ] = "auto"
    engram_config: Annotated[
        EngramFlags | None, about('{"placement": "cpu"} or "gpu"; by default in host memory if it does not fit')
    ] = None
    dsa_topk_backend: Annotated[
        Literal["finback", "sgl-kernel", "flashinfer"], about("whose top-k kernel the indexer uses; same results")
    ] = "finback"
    disable_self_test: Annotated[bool, about("do not compare the GPU kernels with their twins at start-up")] = False

    tp_size: Annotated[
        Ranks, about("the ranks of one replica, or of a stage", "tp", "tensor_parallel_size", group="parallelism")
    ] = 1
    attn_dp_size: Annotated[
        Ranks, about("attention groups in a replica, each with its own requests", "attention_data_parallel_size")
    ] = 1
    ep_size: Annotated[Ranks, about("the shares that experts are dealt into", "ep", "expert_parallel_size")] = 1
    pp_size: Annotated[Ranks, about("pipeline stages, each of --tp-size ranks", "pp", "pipeline_parallel_size")] = 1
    pp_layer_partition: Annotated[
        list[int | str] | str | None, about("the layers of each stage, such as 9,9,9,9,7")
    ] = None
    pp_async_batch_depth: Annotated[int, Meta(ge=0, le=16), about("micro-batches beyond one for each stage")] = 0
    pp_max_micro_batch_size: Annotated[Count | None, about("the most decoding requests of a micro-batch")] = None
    dp_size: Annotated[Ranks, about("whole replicas", "dp", "data_parallel_size")] = 1
    enable_dp_attention: Annotated[bool, about("the older spelling: --dp-size then means --attn-dp-size")] = False
    enable_ep_moe: Annotated[bool, about("the older spelling of an --ep-size equal to --tp-size")] = False
    moe_a2a_backend: Annotated[
        Literal["none", "megamoe"], about("how tokens reach experts; megamoe sets --ep-size to --tp-size")
    ] = "none"
    enable_deepep_moe: Annotated[bool, about("the older spelling of --moe-a2a-backend deepep, here megamoe")] = False
    enable_eplb: Annotated[bool, about("move and copy experts while serving, to even out the ranks' loads")] = False
    ep_num_redundant_experts: Annotated[Index, about("slots for copies of busy experts, in a layer of a replica")] = 0
    init_expert_location: Annotated[str, about("the experts' first places, or their loads: JSON, .json or .pt")] = (
        "trivial"
    )
    eplb_rebalance_num_iterations: Annotated[Count, about("the steps over which experts' loads are counted")] = 1000
    eplb_rebalance_layers_per_chunk: Annotated[Count, about("the layers whose experts move after one step")] = 1
    eplb_min_rebalancing_utilization_threshold: Annotated[
        float, Meta(ge=0, le=1), about("leave a layer alone if its mean load over its busiest rank's is above this")
    ] = 1.0
    expert_distribution_recorder_mode: Annotated[
        Literal["stat", "stat_approx"] | None, about("count the experts' loads for /server_info; both are exact")
    ] = None
    expert_balancedness_report_mode: Annotated[
        Literal["off", "server_log", "prometheus", "both"], about("where to report each count's balance")
    ] = "off"
    disable_custom_all_reduce: Annotated[bool, about("leave every all-reduce to NCCL")] = False
    loopback_ranks: Annotated[Ranks, about("for benchmarks: one rank runs the all-reduces of so many, alone")] = 1
    enable_nccl_nvls: Annotated[bool, about("let NCCL reduce in the NVLink switches")] = False
    gpu_id_step: Annotated[Index, about("from one rank's GPU to the next; with 0 the ranks share one")] = 1
    nnodes: Annotated[Ranks, about("the machines that the ranks are spread over")] = 1
    node_rank: Annotated[Index, about("which of them this is; node 0 serves the API")] = 0
    dist_init_addr: Annotated[str | None, about("node 0's HOST:PORT; the next port is used too", "nccl_init_addr")] = (
        None
    )
    dist_timeout: Annotated[float, Meta(gt=0, le=1e6), about("seconds to wait for the other nodes to join")] = 600.0

    host: Annotated[str, about("the address to listen on", group="serving")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), about("the port to listen on; 0 takes a free one")] = 30000
    allowed_origins: Annotated[
        list[Origin] | None, about("origins whose pages may call the server, besides loopback ones; * allows all")
    ] = None
    tokenizer_worker_num: Annotated[int, Meta(ge=1, le=64), about("processes that take HTTP requests")] = 1
    timeout_keep_alive: Annotated[Count, about("seconds for which an idle connection stays open")] = 900
    heartbeat_interval: Annotated[Seconds, about("seconds of silence before a stream's heartbeat; 0 sends none")] = 15.0
    shutdown_timeout: Annotated[Seconds, about("seconds that SIGTERM gives open requests to finish")] = 600.0
    api_key: Annotated[str | None, about("the bearer key of every route but those for health and metrics")] = None
    admin_api_key: Annotated[str | None, about("the bearer key for aborting, flushing, profiling and training")] = None
    ssl_certfile: Annotated[str | None, about("serve HTTPS with this PEM certificate and its chain")] = None
    ssl_keyfile: Annotated[str | None, about("its private key, unless that is in the same file")] = None
    ssl_keyfile_password: Annotated[str | None, about("the password of an encrypted key")] = None
    ssl_ca_certs: Annotated[str | None, about("certificates that complete the chain; clients are not checked")] = None
    enable_ssl_refresh: Annotated[bool, about("load those files again when they change")] = False
    served_model_name: Annotated[str | None, about("the model's name in the API, if not --model-path")] = None
    chat_template: Annotated[str | None, about("a Jinja file to use in place of the model's template")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None, about("JSON laid under each chat's chat_template_kwargs")
    ] = None
    reasoning_parser: Annotated[
        Literal["auto", "deepseek-v3", "deepseek-v4", "deepseek-v41"] | None,
        about("how thinking is marked; DeepSeek models need no flag"),
    ] = None
    tool_call_parser: Annotated[
        Literal["auto", "deepseekv32", "deepseekv4", "deepseekv41"] | None,
        about("how tool calls are written; DeepSeek models need no flag"),
    ] = None
    sampling_defaults: Annotated[
        Literal["model", "openai"], about("whether chats take their defaults from generation_config.json")
    ] = "model"
    return_original_logprob: Annotated[bool, about("output logprobs ignore temperature, penalties and masks")] = False
    stream_interval: Annotated[Count, about("tokens per streamed event")] = 1
    incremental_streaming_output: Annotated[
        bool, about("/generate streams what is new, not all so far", "stream_output")
    ] = False
    allow_auto_truncate: Annotated[bool, about("cut an over-long request down instead of refusing it")] = False
    enable_cache_report: Annotated[bool, about("report cached tokens in OpenAI usage")] = False
    enable_metrics: Annotated[bool, about("serve Prometheus metrics at /metrics")] = False
    enable_trace: Annotated[bool, about("send OpenTelemetry spans of each request")] = False
    otlp_traces_endpoint: Annotated[str, Meta(min_length=1), about("the collector's address")] = "localhost:4317"
    otlp_service_name: Annotated[str | None, about("the spans' service; default OTEL_SERVICE_NAME or finback")] = None
    random_seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)] | None, about("seeds dummy weights and requests without a seed")
    ] = None
    log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"], about("what to log")] = "info"
    log_requests: Annotated[bool, about("log each request when it begins and when it ends")] = False
    log_requests_level: Annotated[
        int, Meta(ge=0, le=3), about("0: ids and counts; 1: sampling parameters too; 2: some of the text; 3: all")
    ] = 2
    log_requests_format: Annotated[Literal["text", "json"], about("the form of those lines")] = "text"
    watchdog_timeout: Annotated[float, Meta(gt=0, le=1e6), about("seconds before a stuck step ends the server")] = 300.0

    language_model_only: Annotated[
        bool, about("load no image tower, and refuse images", "disable_multimodal", group="images")
    ] = False
    allowed_media_domains: Annotated[
        list[Host] | None, about("the only hosts of image URLs, which may be private; by default any public host")
    ] = None
    allow_private_media_hosts: Annotated[bool, about("download images from private addresses too")] = False
    media_url_max_file_size_mb: Annotated[float, Meta(ge=0, le=1e6), about("of one download; 0 for no limit")] = 64.0
    media_url_timeout: Annotated[float, Meta(gt=0, le=1e6), about("seconds for one download, with redirects")] = 3.0
    allowed_local_media_paths: Annotated[
        list[Folder] | None, about("the folders whose images an HTTP request may name; by default none")
    ] = None
    allow_local_media_files: Annotated[bool, about("with --no-, not even those, nor any under Engine")] = True
    limit_mm_data_per_request: Annotated[
        dict[Literal["image", "video", "audio"], Index] | None, about('such as {"image": 8}; default 600 a prompt')
    ] = None

    mem_fraction_static: Annotated[
        Fraction | None, about("the share of GPU memory for weights and cache", group="memory and scheduling")
    ] = None
    max_total_tokens: Annotated[Count | None, about("the size of the cache in tokens")] = None
    page_size: Annotated[
        Count | None, about("a power of two from 16; default 64 for V4.1; 128, the least, for V4; else 16")
    ] = None
    swa_full_tokens_ratio: Annotated[Fraction | None, about("the window pool's size over the main pool's")] = None
    swa_prefix_tails: Annotated[Index | None, about("cached window tails to keep room for")] = None
    max_running_requests: Annotated[Count | None, about("for a replica; default 256 on CUDA, 32 on CPU")] = None
    max_queued_requests: Annotated[Count | None, about("waiting requests beyond this get 503")] = None
    enable_priority_scheduling: Annotated[bool, about("admit and preempt by each request's priority")] = False
    schedule_low_priority_values_first: Annotated[bool, about("the lowest value is the most urgent")] = False
    default_priority_value: Annotated[
        Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None,
        about("of requests with none, which otherwise come last"),
    ] = None
    priority_scheduling_preemption_threshold: Annotated[
        Annotated[int, Meta(ge=0, le=2**63 - 1)], about("a request preempts those that it outranks by more than this")
    ] = 10
    disable_priority_preemption: Annotated[bool, about("priorities only order the queue")] = False
    abort_on_priority_when_disabled: Annotated[bool, about("refuse a priority that would be ignored")] = False
    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=-1, lt=2**31)] | None,
        about("tokens per step of a replica; -1 fits any prompt; default 8192 on CUDA or less to fit, 2048 on CPU"),
    ] = None
    step_time_budget: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)] | None,
        about("milliseconds that prompt chunks may fill a decode step up to; 0 for no limit; default 53 on CUDA"),
    ] = None
    disable_radix_cache: Annotated[bool, about("reuse no prefixes")] = False
    enable_hierarchical_cache: Annotated[
        bool, about("keep evicted KV cache pages in host memory", "enable_hicache")
    ] = False
    hicache_ratio: Annotated[float, Meta(gt=0, le=1e6), about("the host KV cache's size over the device's")] = 2.0
    hicache_size: Annotated[
        float, Meta(ge=0, le=1e6), about("the host KV cache's GB for each rank, in place of the ratio")
    ] = 0.0
    hicache_storage_backend: Annotated[
        Literal["file", "mooncake"] | None, about("a store behind the host KV cache, which servers share")
    ] = None
    hicache_storage_backend_extra_config: Annotated[
        str | dict[str, Any] | None, about("the store's settings: JSON, or @ and a JSON, TOML or YAML file")
    ] = None
    hicache_storage_prefetch_policy: Annotated[
        Literal["best_effort", "timeout", "wait_complete"], about("how long a request may wait for the store")
    ] = "timeout"
    file_storage_path: Annotated[str | None, about("the file store's folder; default ~/.cache/finback")] = None
    kv_events_config: Annotated[
        KvEventsFlags | None, about('tell routers what is cached, such as {"publisher": "zmq"}')
    ] = None
    disable_overlap_schedule: Annotated[bool, about("keep one step in flight, not two")] = False
    enable_decoder_swa_bounded_replay: Annotated[
        bool | None, about("late layers prefill only the prompt's last window; approximate; default on for V4.1")
    ] = None
    enable_encoder_swa_bounded_replay: Annotated[
        bool, about("V4.1: cache no window state and rebuild it on a prefix hit; approximate")
    ] = False

    speculative_algorithm: Annotated[
        Literal["dspark", "eagle", "nextn"] | None,
        about("the checkpoint's drafter: DSPARK, or EAGLE or NEXTN for an MTP layer", group="speculation"),
    ] = None
    speculative_dspark_block_size: Annotated[Count | None, about("DSpark's drafts a step, if not the model's")] = None
    speculative_full_verify_rows: Annotated[
        Index | None,
        about(
            "a step with more tokens runs only the drafts that pay; default 1 on CUDA, 128 on CPU; 0 verifies all",
            "speculative_dspark_full_verify_rows",
        ),
    ] = None
    speculative_num_steps: Annotated[Count | None, about("MTP's drafts a step; default 3")] = None
    speculative_num_draft_tokens: Annotated[
        Annotated[int, Meta(ge=2, lt=2**31)] | None, about("the drafts of a step, plus 1")
    ] = None
    speculative_eagle_topk: Annotated[Count | None, about("must be 1")] = None
    speculative_draft_model_path: Annotated[str | None, about("must be the model", "speculative_draft_model")] = None
    speculative_accept_threshold_single: Annotated[float, about("must be 1")] = 1.0
    speculative_accept_threshold_acc: Annotated[float, about("must be 1")] = 1.0
    disable_draft_cuda_graph: Annotated[bool, about("draft eagerly, while the model keeps its graphs")] = False

    cuda_graph_backend_decode: Annotated[
        Literal["full", "disabled"] | None, about("default full on CUDA in bfloat16", group="CUDA graphs")
    ] = None
    cuda_graph_backend_prefill: Annotated[
        Literal["breakable", "disabled"] | None, about("default breakable on CUDA in bfloat16")
    ] = None
    cuda_graph_max_bs_decode: Annotated[Count | None, about("the largest decode bucket", "cuda_graph_max_bs")] = None
    cuda_graph_bs_decode: Annotated[Buckets | None, about("the decode buckets, in requests", "cuda_graph_bs")] = None
    cuda_graph_max_bs_prefill: Annotated[
        Count | None, about("the largest prefill bucket", "piecewise_cuda_graph_max_tokens")
    ] = None
    cuda_graph_bs_prefill: Annotated[
        Buckets | None, about("the prefill buckets, in tokens", "piecewise_cuda_graph_tokens")
    ] = None
    cuda_graph_bs_tail: Annotated[Buckets | None, about("the late layers' buckets under decoder replay")] = None
    cuda_graph_max_seq_len_prefill: Annotated[
        Count | None, about("longer contexts prefill eagerly", "cuda_graph_prefill_max_context", "context_bucket")
    ] = None
    cuda_graph_config: Annotated[
        GraphFlags | None, about('"backend", "max_bs" and "bs" for "decode" and "prefill"; overrides the above')
    ] = None
    disable_cuda_graph: Annotated[bool, about("run every step eagerly")] = False
    disable_decode_cuda_graph: Annotated[bool, about("run decode eagerly")] = False
    disable_prefill_cuda_graph: Annotated[bool, about("run prefill eagerly", "disable_piecewise_cuda_graph")] = False
    enable_piecewise_cuda_graph: Annotated[
        bool, about("the same as --cuda-graph-backend-prefill breakable", "enable_breakable_cuda_graph")
    ] = False

    disaggregation_mode: Annotated[
        Literal["null", "prefill", "decode"],
        about("serve one half of each request, behind a router", group="separate prefill and decode"),
    ] = "null"
    disaggregation_bootstrap_port: Annotated[
        int, Meta(ge=1, le=65535), about("where decode servers reach a prefill server, on --host")
    ] = DEFAULT_BOOTSTRAP_PORT
    disaggregation_transfer_backend: Annotated[Literal["mooncake", "nixl"], about("NIXL serves either")] = "mooncake"
    disaggregation_timeout: Annotated[
        float, Meta(ge=1, le=1e6), about("seconds to wait for a request's other half, or for a silent server")
    ] = 60.0

    weight_version: Annotated[str, about("the weights' name in replies, until an update", group="training")] = "default"
    enable_deterministic_inference: Annotated[bool, about("give a request the same bits in every batch")] = False
    enable_memory_saver: Annotated[bool, about("let a trainer have the GPU's memory released")] = False
    enable_weights_cpu_backup: Annotated[bool, about("keep released weights in host memory")] = False
    enable_draft_weights_cpu_backup: Annotated[bool, about("the same for the drafter's weights alone")] = False
    enable_return_routed_experts: Annotated[bool, about("record each token's experts, for requests that ask")] = False
    enable_return_indexer_topk: Annotated[bool, about("likewise the entries that its indexers select")] = False
    open_training_routes: Annotated[bool, about("serve the training routes beyond loopback with no admin key")] = False
    load_balance_method: Annotated[str | None, about("changes nothing but /server_info, which trainers check")] = None


SECRETS = ("api_key", "admin_api_key", "ssl_keyfile_password")  # no message or reply may show their values
