"""Where `--enable-trace` sends its spans."""

import os
from importlib import metadata

from msgspec import Struct

from finback.config.flags import ServerArgs
from finback.errors import StartupError

PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
EXPORTERS = {
    "grpc": "opentelemetry-exporter-otlp-proto-grpc",
    "http/protobuf": "opentelemetry-exporter-otlp-proto-http",
}


class TraceConfig(Struct, frozen=True):
    endpoint: str
    protocol: str
    service_name: str


def resolve_tracing(flags: ServerArgs) -> TraceConfig | None:
    if not flags.enable_trace:
        return None
    variable = next(filter(os.environ.get, PROTOCOL_VARIABLES), None)
    protocol = os.environ[variable] if variable else "grpc"
    endpoint = flags.otlp_traces_endpoint
    if protocol not in EXPORTERS:
        raise StartupError(f"{variable} cannot be {protocol}; use {' or '.join(EXPORTERS)}")
    if protocol != "grpc" and not endpoint.startswith(("http://", "https://")):
        raise StartupError(f"with {protocol}, --otlp-traces-endpoint is a URL such as http://localhost:4318/v1/traces")
    return TraceConfig(endpoint, protocol, flags.otlp_service_name or os.environ.get("OTEL_SERVICE_NAME") or "finback")


def check_tracing(tracing: TraceConfig | None) -> None:
    if tracing and not any(metadata.distributions(name=EXPORTERS[tracing.protocol])):
        raise StartupError("--enable-trace needs OpenTelemetry; install finback with its `tracing` extra")
