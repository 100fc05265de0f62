"""`--enable-trace`: OpenTelemetry spans for each sequence. Only a server that traces imports this."""

import time
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from finback import __version__
from finback.config import Config
from finback.config.tracing import TraceConfig
from finback.errors import RequestError, ServingError
from finback.messages.requests import Output
from finback.tokenizer.fields import read_value
from finback.tokenizer.sequence import RequestOutput, TokenizedRequest

EXPORT_SECONDS = 2  # for a batch of spans. It bounds how long a dead collector delays the server's exit
NANOSECONDS = 10**9
W3C = TraceContextTextMapPropagator()


class Tracing:
    """One process's. A thread sends the spans, and drops them if the collector does not keep up."""

    def __init__(self, config: Config) -> None:
        assert config.tracing is not None
        self._model = config.served_model_name
        about = {
            "service.name": config.tracing.service_name,
            "service.version": __version__,
            "finback.disaggregation_mode": config.disaggregation_mode,
        }
        self._provider = TracerProvider(resource=Resource.create(about), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(config.tracing)))
        self.tracer = self._provider.get_tracer("finback", __version__)

    def follow(self, reqs: list[TokenizedRequest], external_trace_header: Any) -> "RequestTrace":
        """Without such a header, the spans go under the caller's current one."""
        headers = read_value("external_trace_header", external_trace_header, dict[str, str] | None)
        return RequestTrace(self, self._model, reqs, W3C.extract(headers) if headers else None)

    def close(self) -> None:
        """Sends what is left."""
        self._provider.shutdown()


def _exporter(config: TraceConfig) -> SpanExporter:
    if config.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        is_plain = not config.endpoint.startswith("https://")
        return grpc.OTLPSpanExporter(config.endpoint, insecure=is_plain, timeout=EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(config.endpoint, timeout=EXPORT_SECONDS)


@dataclass
class _Times:
    """Nanoseconds since the epoch."""

    admitted: int | None = None
    first_token: int | None = None


class RequestTrace:
    """For the sequences of one request. Each gets a span, with one inside for each phase that it reached."""

    def __init__(self, tracing: Tracing, model: str, reqs: list[TokenizedRequest], parent: Context | None) -> None:
        self._tracer = tracing.tracer
        self._model = model
        self._reqs = reqs
        self._parent = parent
        self._times = {req.message.key: _Times() for req in reqs}  # of the open sequences

    def begin(self) -> None:
        self._started = time.time_ns()
        self._spans = [
            self._tracer.start_span("generate", self._parent, attributes=self._describe(req), start_time=self._started)
            for req in self._reqs
        ]

    def note(self, output: Output) -> None:
        """A sequence that is not streamed has no update until its end, so the times come from its outputs."""
        if (times := self._times.get(output.key)) is None:
            return
        if times.admitted is None and output.queue_seconds is not None:
            times.admitted = min(self._started + int(output.queue_seconds * NANOSECONDS), time.time_ns())
        if times.first_token is None and output.token_ids:
            times.first_token = time.time_ns()

    def observe(self, update: RequestOutput) -> None:
        if update.finish_reason and self._reqs[update.index].message.key in self._times:
            results = {
                "gen_ai.response.finish_reasons": [update.finish_reason.kind],
                "gen_ai.usage.completion_tokens": update.num_output_tokens,
                "gen_ai.usage.cached_tokens": update.cached_tokens,
                "finback.dp_rank": update.dp_rank,
                "finback.num_retractions": update.num_retractions,
            }
            self._spans[update.index].set_attributes(results)  # type: ignore[arg-type]
            self._end(update.index)

    def fail(self, error: Exception) -> None:
        """The error's message may quote the prompt, so no span has it."""
        code = error.status_code if isinstance(error, ServingError) else 400 if isinstance(error, RequestError) else 500
        for index, req in enumerate(self._reqs):
            if req.message.key in self._times:
                self._spans[index].set_attribute("error.type", str(code))
                self._spans[index].set_status(StatusCode.ERROR)
                self._end(index)

    def _describe(self, req: TokenizedRequest) -> dict[str, Any]:
        message, sampling = req.message, req.message.sampling
        attributes = {
            "gen_ai.request.id": req.rid,
            "gen_ai.response.model": self._model,
            "gen_ai.request.max_tokens": sampling.max_new_tokens,
            "gen_ai.request.temperature": sampling.temperature,
            "gen_ai.request.top_p": sampling.top_p,
            "gen_ai.usage.prompt_tokens": message.num_prompt_tokens,
            "finback.priority": message.priority,
            "finback.bootstrap_room": message.room and message.room.number,
        }
        return {name: value for name, value in attributes.items() if value is not None}

    def _end(self, index: int) -> None:
        span = self._spans[index]
        times = self._times.pop(self._reqs[index].message.key)
        now = time.time_ns()
        phases = (
            ("queue", self._started, times.admitted),
            ("prefill", times.admitted, times.first_token),
            ("decode", times.first_token, now),
        )
        for name, start, stop in phases:
            if start is not None:
                self._tracer.start_span(name, set_span_in_context(span), start_time=start).end(stop or now)
        span.set_attribute("gen_ai.latency.e2e", (now - self._started) / NANOSECONDS)
        if times.first_token:
            span.set_attribute("gen_ai.latency.time_to_first_token", (times.first_token - self._started) / NANOSECONDS)
        span.end(now)
