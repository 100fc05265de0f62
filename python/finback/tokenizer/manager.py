"""What a running server offers, whether over HTTP or through `Engine`."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from finback import __version__
from finback.config import Config
from finback.config.drafting import speculation_flags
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
from finback.tokenizer.input_processor import GenerateRequest, InputProcessor
from finback.tokenizer.limits import SERVER_SEQUENCES, SERVER_TOKENS, Quota
from finback.tokenizer.peers import Peers
from finback.tokenizer.request_log import RequestLog
from finback.tokenizer.reservation import Reservation
from finback.tokenizer.state_cache import StateCache

POLL_SECONDS = 0.01
WIND_DOWN_SECONDS = 5.0  # for which sequences that have ended here may still have steps in flight
# SGLang's flags of which finback has one setting.
FIXED = {"pp_size": 1, "schedule_policy": "fcfs", "tokenizer_mode": "auto"}


class Sender(NamedTuple):
    """What is known of a request that came over HTTP."""

    reservation: Reservation
    request_id: str
    routing_key: str
    defers_bulk: bool  # whether a later lane is there to take it
    is_cumulative: bool = False  # whether each event of its stream repeats the output


@dataclass(frozen=True)
class TokenizerManager:
    config: Config
    client: SchedulerClient
    limits: Ready
    codec: Codec | None
    chat_encoder: ChatEncoder | None
    processor: InputProcessor
    state_cache: StateCache
    start_up_seconds: float
    grammar_sandbox: GrammarSandbox = field(default_factory=GrammarSandbox)
    _flushing: asyncio.Lock = field(default_factory=asyncio.Lock)  # holds back health probes

    @classmethod
    async def start(cls, config: Config, client: SchedulerClient) -> "TokenizerManager":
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
        return cls(config, client, limits, codec, chat_encoder, processor, state_cache, time.monotonic() - started)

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
        check = partial(self.processor.process, request, constraint)
        if sender:
            quota = Quota(is_limited=True, defers_bulk=sender.defers_bulk)
            check = partial(check, quota, is_cumulative=sender.is_cumulative)
        elif is_limited:
            check = partial(check, Quota(is_limited=True))
        reqs = check() if request.is_small and not constraint else await asyncio.to_thread(check)
        if sender:
            sender.reservation.take(SERVER_SEQUENCES, len(reqs))
            sender.reservation.take(SERVER_TOKENS, sum(req.message.num_prompt_tokens for req in reqs))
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
        return self.client.submit(reqs, self.codec, log)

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
        for internal in ("model", "tokenizer_folder", "request_seed", "engram_placement", "speculation", "keys"):
            del flags[internal]
        # Newer routers take the product of these for the number of groups, and older ones `dp_size` alone.
        sizes = (config.num_groups, 1) if config.enable_dp_attention else (config.dp_size, config.attn_dp_size)
        groups = dict(zip(("dp_size", "attn_dp_size"), sizes, strict=True))
        return msgspec.json.decode(msgspec.json.encode(flags)) | {
            **FIXED,
            **groups,
            **speculation_flags(config.speculation, config.model_path),
            "enable_dp_attention": config.attn_dp_size > 1,
            "enable_mixed_chunk": True,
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
            "weight_version": self.client.status.weight_version,
            "architectures": [self.config.model.architecture],
        }
