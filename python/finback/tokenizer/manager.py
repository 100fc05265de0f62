"""What a running server offers, whether over HTTP or through `Engine`."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from finback import __version__
from finback.config import Config
from finback.config.drafting import speculation_flags
from finback.config.kv_events import describe_kv_events
from finback.errors import RequestError, ServingError, StartupError
from finback.messages.requests import Compile, FlushCache, Ready
from finback.tokenizer.chat import load_chat_encoder
from finback.tokenizer.client import Job, SchedulerClient
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import ChatEncoder, ParserConfig
from finback.tokenizer.fields import in_batch
from finback.tokenizer.grammar_sandbox import GrammarSandbox
from finback.tokenizer.grammars import Constraint
from finback.tokenizer.health import PROBE, is_healthy
from finback.tokenizer.images.canvas import Canvas
from finback.tokenizer.images.loader import ImageLoader, need_vision
from finback.tokenizer.images.sources import Source, is_remote
from finback.tokenizer.input_processor import GenerateRequest, InputProcessor
from finback.tokenizer.limits import PIXEL_BYTES, SERVER_IMAGE_BYTES, SERVER_SEQUENCES, SERVER_TOKENS, Quota
from finback.tokenizer.peers import Peers
from finback.tokenizer.priorities import with_priorities
from finback.tokenizer.request_log import RequestLog
from finback.tokenizer.reservation import Reservation
from finback.tokenizer.state_cache import StateCache

if TYPE_CHECKING:
    from finback.tokenizer.tracing import Tracing

POLL_SECONDS = 0.01
WIND_DOWN_SECONDS = 5.0  # for which sequences that have ended here may still have steps in flight
# SGLang's flags of which finback has one setting.
FIXED = {"schedule_policy": "fcfs", "tokenizer_mode": "auto"}
INTERNAL = (
    *("model", "tokenizer_folder", "request_seed", "engram_placement", "speculation", "vision"),
    *("keys", "storage", "tls", "tracing"),
)


class Sender(NamedTuple):
    """What is known of a request that came over HTTP."""

    reservation: Reservation
    request_id: str
    routing_key: str
    defers_bulk: bool  # whether a later lane is there to take it
    until_gone: Callable[[], Coroutine[Any, Any, None]]  # returns when the client has left
    is_cumulative: bool = False  # whether each event of its stream repeats the output

    def new_quota(self) -> Quota:
        return Quota(is_limited=True, defers_bulk=self.defers_bulk)


def start_tracing(config: Config) -> "Tracing | None":
    """Whoever gets one must close it, after the last request has ended."""
    if config.tracing is None:
        return None
    from finback.tokenizer.tracing import Tracing

    return Tracing(config)


@dataclass(frozen=True)
class TokenizerManager:
    config: Config
    client: SchedulerClient
    limits: Ready
    codec: Codec | None
    chat_encoder: ChatEncoder | None
    processor: InputProcessor
    image_loader: ImageLoader
    state_cache: StateCache
    start_up_seconds: float
    tracing: "Tracing | None"
    grammar_sandbox: GrammarSandbox = field(default_factory=GrammarSandbox)
    _flushing: asyncio.Lock = field(default_factory=asyncio.Lock)  # holds back health probes

    @classmethod
    async def start(
        cls, config: Config, client: SchedulerClient, tracing: "Tracing | None" = None
    ) -> "TokenizerManager":
        """Loads the tokenizer while the worker loads the model."""
        started = time.monotonic()
        codec = None if config.skip_tokenizer_init else await asyncio.to_thread(Codec, Path(config.tokenizer_folder))
        chat_encoder = await asyncio.to_thread(load_chat_encoder, config, codec) if codec else None
        limits = await client.ready()
        processor = InputProcessor(config, codec, limits.max_request_tokens, client.index)
        state_cache = StateCache(client)
        try:
            await state_cache.current()
        except ServingError as error:
            raise StartupError(client.failure or str(error)) from None
        image_loader, seconds = ImageLoader(config, limits.max_request_tokens), time.monotonic() - started
        return cls(config, client, limits, codec, chat_encoder, processor, image_loader, state_cache, seconds, tracing)

    async def submit(
        self,
        request: GenerateRequest,
        sender: Sender | None = None,
        parser_config: ParserConfig | None = None,
        constraint: Constraint | None = None,
        *,
        is_limited: bool = False,
    ) -> Job:
        """A request with a `sender` is held to all the limits, and one that `is_limited` to those of one request."""
        quota = sender.new_quota() if sender else Quota(is_limited=is_limited)
        sources = request.image_sources()
        is_cumulative = sender is not None and sender.is_cumulative
        if sender and sender.defers_bulk and any(is_remote(source) for own in sources for source in own):
            await self._foresee_bulk(request, sources, sender)
        canvases = await self.load_images(sources, quota, sender, is_batch=request.is_batch) if any(sources) else []
        check = partial(self.processor.process, request, constraint, quota, canvases, is_cumulative=is_cumulative)
        reqs = check() if request.is_small and not (constraint or canvases) else await asyncio.to_thread(check)
        reqs = with_priorities(self.config, request, reqs)
        if sender:
            sender.reservation.take(SERVER_SEQUENCES, len(reqs))
            sender.reservation.take(SERVER_TOKENS, sum(req.message.num_prompt_tokens for req in reqs))
        if sender and canvases:
            sender.reservation.take(SERVER_IMAGE_BYTES, sum(req.message.num_pixel_bytes for req in reqs))
        for grammar, req in {req.message.sampling.grammar: req for req in reversed(reqs)}.items():
            if grammar and (problem := await self.grammar_problem(grammar)):
                with in_batch(req.batch_index if isinstance(request.sampling_params, list) else None):
                    raise RequestError(req.grammar_field, f"cannot be enforced: {problem}")
        if parser_config:
            reqs = [msgspec.structs.replace(req, parser_config=parser_config) for req in reqs]
        if sender and sender.routing_key:
            keyed = (msgspec.structs.replace(req.message, routing_key=sender.routing_key) for req in reqs)
            reqs = [msgspec.structs.replace(req, message=each) for req, each in zip(reqs, keyed, strict=True)]
        if sender:
            await sender.reservation.take_rids([req.rid for req in reqs])
        log = None
        if self.config.log_requests:
            log = await asyncio.to_thread(RequestLog, self.config, self.codec, reqs, sender and sender.request_id)
        trace = self.tracing.follow(reqs, request.external_trace_header) if self.tracing else None
        return self.client.submit(reqs, self.codec, log, trace)

    async def _foresee_bulk(self, request: GenerateRequest, sources: list[list[Source]], sender: Sender) -> None:
        """Finds out before any download whether the request is for the last lane, which would download again."""
        quota = sender.new_quota()
        largest = need_vision(self.config, "image_data").largest_canvas
        check = partial(self.processor.process, request, None, quota, is_cumulative=sender.is_cumulative)
        with suppress(RequestError):  # it may be valid once it has its spans
            num_samples = len(await asyncio.to_thread(check)) // len(sources)
            quota.foresee(PIXEL_BYTES, num_samples * sum(map(len, sources)) * 3 * largest.width * largest.height)

    async def load_images(
        self, prompts: Sequence[Sequence[Source]], quota: Quota, sender: Sender | None, *, is_batch: bool = False
    ) -> list[list[Canvas]]:
        """Each prompt's canvases. It gives up when the client does."""
        if sender is None:
            return await self.image_loader.load(prompts, quota, None, is_batch)
        loading = asyncio.create_task(self.image_loader.load(prompts, quota, sender.reservation, is_batch))
        tasks = (loading, asyncio.create_task(sender.until_gone()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if loading.cancelled():
            raise ServingError("the client has gone", 408)
        return loading.result()

    async def grammar_problem(self, grammar: str) -> str:
        """Empty if it can be enforced."""
        self.client.metrics.num_compiling += 1
        try:
            problem = await self.grammar_sandbox.problem(grammar)
            return problem or (await self.client.call(partial(Compile, grammar=grammar)))["problem"]
        finally:
            self.client.metrics.num_compiling -= 1

    async def flush_cache(self, timeout_seconds: float = 0.0, peers: Peers | None = None) -> bool:
        """False if requests are still running when the time is up."""
        deadline = time.monotonic() + timeout_seconds
        while not await self._flush_if_idle(peers):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def _flush_if_idle(self, peers: Peers | None) -> bool:
        async with self._flushing:
            if self.client.status.is_stopped:  # its requests may all have been retracted
                return bool((await self.client.call(FlushCache))["flushed"])
            deadline = time.monotonic() + WIND_DOWN_SECONDS
            while not (await peers.is_busy() if peers else self.client.is_busy) and time.monotonic() < deadline:
                if (await self.client.call(FlushCache))["flushed"]:
                    return True
                await asyncio.sleep(POLL_SECONDS)
        return False

    async def is_healthy(self) -> bool:
        return await is_healthy(self.client, self._submit_probe)

    async def _submit_probe(self) -> Job:
        async with self._flushing:
            return self.client.submit(self.processor.process(PROBE), self.codec, is_probe=True)

    async def server_info(self, *, waits: bool = True) -> dict[str, Any]:
        """Unless it `waits` for the workers, its figures may be the last known ones."""
        state = await (self.state_cache.current() if waits else self.state_cache.last_known())
        config, limits = self.config, self.limits
        flags = msgspec.structs.asdict(config)
        for internal in INTERNAL:
            del flags[internal]
        # Newer routers take the product of these for the number of groups, and older ones `dp_size` alone.
        sizes = (config.num_groups, 1) if config.enable_dp_attention else (config.dp_size, config.attn_dp_size)
        groups = dict(zip(("dp_size", "attn_dp_size"), sizes, strict=True))
        return msgspec.json.decode(msgspec.json.encode(flags)) | {
            **FIXED,
            **groups,
            "num_gpus": config.num_ranks,  # slime numbers a group's ranks by it, and would count one replica
            "kv_events": describe_kv_events(config.kv_events, config.page_size, config.num_groups),
            **speculation_flags(config.speculation, config.model_path),
            "enable_dp_attention": config.attn_dp_size > 1,
            "enable_mixed_chunk": True,
            "enable_trace": config.tracing is not None,
            "engram_config": {"placement": config.engram_placement},
            "cuda_graph_backend_decode": "full" if config.cuda_graph_bs_decode else "disabled",
            "cuda_graph_backend_prefill": "breakable" if config.cuda_graph_bs_prefill else "disabled",
            "cuda_graph_max_bs_decode": max(config.cuda_graph_bs_decode, default=None),
            "cuda_graph_max_bs_prefill": max(config.cuda_graph_bs_prefill, default=None),
            "max_running_requests": limits.max_running_requests * config.attn_dp_size,
            "max_total_num_tokens": limits.max_total_num_tokens,
            "max_req_input_len": limits.max_request_tokens - 1,
            "weight_version": self.client.status.weight_version,
            "status": "ready",
            "version": __version__,
            **state,
            "internal_states": [entry | groups for entry in state["internal_states"]],
        }

    def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.config.model_path,
            "served_model_name": self.config.served_model_name,
            "tokenizer_path": self.config.tokenizer_path,
            "is_generation": True,
            "has_image_understanding": self.config.vision is not None,
            "weight_version": self.client.status.weight_version,
            "architectures": [self.config.model.architecture],
        }
