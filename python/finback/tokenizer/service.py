"""What a running server offers, whether over HTTP or through `Engine`."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from finback import __version__
from finback.config import Config
from finback.config.drafting import speculation_flags
from finback.errors import RequestError
from finback.messages.requests import Compile, FlushCache, GetState, Ready
from finback.tokenizer.chat import load_chat_encoder
from finback.tokenizer.client import Job, SchedulerClient
from finback.tokenizer.codec import Codec
from finback.tokenizer.conversation import ChatEncoder, Reading
from finback.tokenizer.fields import in_batch
from finback.tokenizer.grammars import Constraint
from finback.tokenizer.health import is_healthy
from finback.tokenizer.limits import SERVER_SEQUENCES, SERVER_TOKENS, Place
from finback.tokenizer.orders import GenerateRequest, OrderDesk
from finback.tokenizer.trial import Trials

POLL_SECONDS = 0.01
WIND_DOWN_SECONDS = 5.0  # for which sequences that have ended here may still have steps in flight
WEIGHT_VERSION = "default"
# SGLang's flags of which finback has one setting.
FIXED = {"pp_size": 1, "schedule_policy": "fcfs", "tokenizer_mode": "auto", "tokenizer_worker_num": 1}


@dataclass(frozen=True)
class Service:
    config: Config
    client: SchedulerClient
    limits: Ready
    codec: Codec | None
    chat_encoder: ChatEncoder | None
    desk: OrderDesk
    trials: Trials = field(default_factory=Trials)

    @classmethod
    async def start(cls, config: Config, client: SchedulerClient) -> "Service":
        """Loads the tokenizer while the worker loads the model."""
        codec = None if config.skip_tokenizer_init else await asyncio.to_thread(Codec, Path(config.tokenizer_folder))
        chat_encoder = await asyncio.to_thread(load_chat_encoder, config, codec) if codec else None
        limits = await client.ready()
        return cls(config, client, limits, codec, chat_encoder, OrderDesk(config, codec, limits.max_request_tokens))

    async def submit(
        self,
        request: GenerateRequest,
        place: Place | None = None,
        reading: Reading | None = None,
        constraint: Constraint | None = None,
    ) -> Job:
        """A request with a `place` came over HTTP, and is held to the limits."""
        check = partial(self.desk.orders, request, constraint, is_limited=place is not None)
        orders = check() if request.is_small and not constraint else await asyncio.to_thread(check)
        if place:
            place.take(SERVER_SEQUENCES, len(orders))
            place.take(SERVER_TOKENS, sum(len(order.message.input_ids) for order in orders))
        for grammar, order in {order.message.sampling.grammar: order for order in reversed(orders)}.items():
            if grammar and (problem := await self.grammar_problem(grammar)):
                with in_batch(order.batch_index if isinstance(request.sampling_params, list) else None):
                    raise RequestError(order.grammar_field, f"cannot be enforced: {problem}")
        if reading:
            orders = [msgspec.structs.replace(order, reading=reading) for order in orders]
        return self.client.submit(orders, self.codec)

    async def grammar_problem(self, grammar: str) -> str:
        """Empty if it can be enforced."""
        return (
            await self.trials.problem(grammar) or (await self.client.call(partial(Compile, grammar=grammar)))["problem"]
        )

    async def flush_cache(self, timeout_seconds: float = 0.0) -> bool:
        """False if requests are still running when the time is up."""
        deadline = time.monotonic() + timeout_seconds
        while not (await self.client.call(FlushCache))["flushed"]:
            if time.monotonic() >= deadline + (0 if self.client.is_busy else WIND_DOWN_SECONDS):
                return False
            await asyncio.sleep(POLL_SECONDS)
        return True

    async def is_healthy(self) -> bool:
        return await is_healthy(self.client, self.submit)

    async def server_info(self) -> dict[str, Any]:
        config, limits = self.config, self.limits
        flags = msgspec.structs.asdict(config)
        for internal in ("model", "tokenizer_folder", "request_seed", "engram_placement", "speculation", "keys"):
            del flags[internal]
        return msgspec.json.decode(msgspec.json.encode(flags)) | {
            **FIXED,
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
            "status": "ready",
            "version": __version__,
            **await self.client.call(GetState),
        }

    def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.config.model_path,
            "served_model_name": self.config.served_model_name,
            "tokenizer_path": self.config.tokenizer_path,
            "is_generation": True,
            "weight_version": WEIGHT_VERSION,
            "architectures": [self.config.model.architecture],
        }
