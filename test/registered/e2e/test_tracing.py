"""`--enable-trace`, with a collector on loopback that speaks both of OTLP's protocols."""

import asyncio
import secrets
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from finback import Engine
from finback.config import resolve_config
from finback.entrypoints.tracing import TracingMiddleware
from finback.entrypoints.tracking import HttpCounts, TrackingMiddleware
from finback.errors import ServingError, StartupError
from finback.tokenizer.input_processor import InputProcessor, read_request
from finback.tokenizer.limits import LANE_BYTES
from finback.tokenizer.tracing import Tracing
from support import parrot
from support.fleet import LOOPBACK
from support.register import register_cpu_ci, run_tests
from support.routes import PROMPTS, request_to
from support.server import TINY_V41, launch_server, wait_until

register_cpu_ci(est_time=10)

PARENT = "00f067aa0ba902b7"
ERROR = 2  # a span's status


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context=None):
        for part in request.resource_spans:
            self.services.add(attributes(part.resource)["service.name"])
            self.spans += [span for scope in part.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def children(self, trace_id, parent_id, count=1):
        """Waits for them, and returns them in order of time."""

        def found():
            ids = bytes.fromhex(trace_id), bytes.fromhex(parent_id)
            return [span for span in self.spans if (span.trace_id, span.parent_span_id) == ids]

        wait_until(lambda: len(found()) == count)
        return sorted(found(), key=lambda span: span.start_time_unix_nano)

    def below(self, span, count=1):
        return self.children(span.trace_id.hex(), span.span_id.hex(), count)


def attributes(owner):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in owner.attributes}


def traceparent(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT}-{flags}"}


def traced_server(endpoint, *flags, delay_ms):
    flags = "--enable-trace", "--otlp-traces-endpoint", endpoint, *flags
    env = parrot.ENV | {"OTEL_BSP_SCHEDULE_DELAY": str(delay_ms)}
    return launch_server(TINY_V41, *flags, command=parrot.COMMAND, env=env)


@pytest.fixture(scope="module")
def collector():
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, listener)
    collector.address = f"{LOOPBACK}:{listener.add_insecure_port(f'{LOOPBACK}:0')}"
    listener.start()
    yield collector
    listener.stop(None).wait()


@pytest.fixture(scope="module")
def server(collector):
    with traced_server(collector.address, "--otlp-service-name", "fin", delay_ms=20) as server:
        yield server
        assert "Traceback" not in server.log()


def post(server, path, body, status=200):
    trace_id = secrets.token_hex(16)
    assert server.http.post(path, json=body, headers=traceparent(trace_id)).status_code == status
    return trace_id


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PROMPTS)
def test_every_route_continues_the_callers_trace(server, collector, path, stream):
    (request,) = collector.children(post(server, path, request_to(path, 5, {"stream": stream})), PARENT)
    assert request.name == f"POST {path}" and attributes(request)["http.response.status_code"] == 200
    (sequence,) = collector.below(request)
    assert attributes(sequence)["gen_ai.usage.completion_tokens"] == 5 and sequence.status.code != ERROR
    assert "fin" in collector.services and b"Hello" not in request.SerializeToString() + sequence.SerializeToString()


def test_a_large_request_keeps_its_trace_in_the_bulk_process(server, collector):
    body = request_to("/generate", 2, {"user": "x" * 2 * LANE_BYTES[0]}, n=2)
    (request,) = collector.children(post(server, "/generate", body), PARENT)
    (relayed,) = collector.below(request)
    assert [span.name for span in collector.below(relayed, 2)] == ["generate"] * 2


def test_a_refusal_and_a_client_that_leaves(server, collector):
    (refused,) = collector.children(post(server, "/generate", {}, 400), PARENT)
    assert attributes(refused)["error.type"] == "400"
    trace_id, body = secrets.token_hex(16), request_to("/generate", 2900, {"stream": True})
    with server.http.stream("POST", "/generate", json=body, headers=traceparent(trace_id)) as reply:
        next(reply.iter_lines())
    assert collector.below(*collector.children(trace_id, PARENT))[0].status.code == ERROR


def test_no_span_has_an_errors_message(collector):
    """A crash may quote the prompt, and so may the refusal that the other half of a hand-over passes on."""
    config = resolve_config(
        model_path=TINY_V41, device="cpu", enable_trace=True, otlp_traces_endpoint=collector.address
    )
    tracing, trace_id, secret = Tracing(config), secrets.token_hex(16), secrets.token_hex(16)

    async def app(scope, receive, send):
        trace = tracing.follow(InputProcessor(config, None, 1000).process(read_request({"input_ids": [5]})), None)
        trace.begin()
        trace.fail(ServingError(secret, 400))
        raise KeyError(secret)

    headers = [(name.encode(), value.encode()) for name, value in traceparent(trace_id).items()]
    scope = {"type": "http", "method": "POST", "path": "/generate", "headers": headers}
    with pytest.raises(KeyError):
        asyncio.run(TrackingMiddleware(TracingMiddleware(app, tracing, str), HttpCounts(), str)(scope, None, None))
    tracing.close()
    (request,) = collector.children(trace_id, PARENT)
    for span, code in ((request, "500"), (*collector.below(request), "400")):
        assert secret.encode() not in span.SerializeToString()
        assert (span.status.code, attributes(span)["error.type"]) == (ERROR, code)


def test_the_caller_decides_whether_to_sample_and_a_bad_header_starts_a_trace(server, collector):
    unsampled = secrets.token_hex(16)
    for rid, headers in (("quiet", traceparent(unsampled, "00")), ("lost", {"traceparent": "nonsense"})):
        assert server.http.post("/generate", json=request_to("/generate", 2, {"rid": rid}), headers=headers).is_success
    wait_until(lambda: any(attributes(span).get("gen_ai.request.id") == "lost" for span in collector.spans))
    assert not any(span.trace_id.hex() == unsampled for span in collector.spans)


def test_the_last_spans_are_sent_when_the_server_stops(collector):
    with traced_server(collector.address, delay_ms=600_000) as server:
        trace_id = post(server, "/generate", request_to("/generate", 2))
    assert collector.below(*collector.children(trace_id, PARENT))


@pytest.mark.slow
def test_a_frozen_collector_costs_only_spans():
    silent = socket.create_server((LOOPBACK, 0))
    with silent, traced_server(f"{LOOPBACK}:{silent.getsockname()[1]}", delay_ms=20) as server:
        for _ in range(20):
            post(server, "/generate", request_to("/generate", 2))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(15) == 0 and "Traceback" not in server.log()


@pytest.mark.slow
def test_an_engines_phases_over_http(monkeypatch):
    collector, trace_id = Collector(), secrets.token_hex(16)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
    with HTTPServer((LOOPBACK, 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        flags = {"enable_trace": True, "otlp_traces_endpoint": f"http://{LOOPBACK}:{listener.server_port}/v1/traces"}
        with Engine(model_path=TINY_V41, device="cpu", dtype="float32", max_running_requests=1, **flags) as engine:
            params = {"max_new_tokens": 3, "ignore_eos": True, "n": 2}
            engine.generate(input_ids=[5, 6], sampling_params=params, external_trace_header=traceparent(trace_id))
        listener.shutdown()
    sequences = sorted(collector.children(trace_id, PARENT, 2), key=lambda span: span.end_time_unix_nano)
    first, second = (collector.below(sequence, 3) for sequence in sequences)
    assert [span.name for span in first] == [span.name for span in second] == ["queue", "prefill", "decode"]
    assert all(span.start_time_unix_nano < span.end_time_unix_nano for span in first + second)
    assert first[0].end_time_unix_nano < second[0].end_time_unix_nano  # which had to wait for the only place
    assert first[2].end_time_unix_nano < second[2].start_time_unix_nano


@pytest.mark.parametrize(("protocol", "words"), [("http/json", "use grpc or"), ("http/protobuf", "is a URL")])
def test_a_bad_protocol_is_refused(monkeypatch, protocol, words):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
    with pytest.raises(StartupError, match=words):
        resolve_config(model_path=TINY_V41, device="cpu", enable_trace=True)


if __name__ == "__main__":
    run_tests(__file__)
