"""Spans are sent to a collector on loopback, over each of OTLP's protocols."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from intarsia.cli import main
from intarsia.server.settings import Settings
from tests.support.serving import serve_in_thread

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
BODY = {"prompt": "SECRET", "max_tokens": 3, "ignore_eos": True, "temperature": 0.5, "top_p": 0.75}


@contextmanager
def grpc_collector(exports):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


@contextmanager
def http_collector(exports):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            exports.append(trace_service_pb2.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        finally:
            server.shutdown()


def attributes_of(holder):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in holder.attributes}


@pytest.mark.parametrize(("protocol", "collector"), [("grpc", grpc_collector), ("http/protobuf", http_collector)])
def test_each_request_has_a_span_in_its_callers_trace(llm, monkeypatch, protocol, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exports = []
    with (
        collector(exports) as endpoint,
        serve_in_thread(llm._service, Settings(["tiny"], otlp_traces_endpoint=endpoint)) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):

        def post(request_id, traceparent, **fields):
            headers = {"X-Request-Id": request_id, "traceparent": traceparent}
            return client.post("/v1/completions", json=BODY | fields, headers=headers).raise_for_status()

        # This many samples are recorded on another thread.
        post("many", f"00-{TRACE}-{PARENT}-01", n=50, max_tokens=1, stream=True)
        usage = post("one", f"00-{TRACE}-{PARENT}-01").json()["usage"]
        post("unsampled", f"00-{TRACE}-{PARENT}-00")
        post("garbled", "no trace")

    batches = [batch for export in exports for batch in export.resource_spans]
    assert {attributes_of(batch.resource)["service.name"] for batch in batches} == {"intarsia"}
    spans = {attributes_of(span)["gen_ai.request.id"]: span for batch in batches for span in batch.scope_spans[0].spans}
    assert spans.keys() == {"many", "one", "garbled"} and "SECRET" not in str(exports)
    for span in (spans["many"], spans["one"]):
        assert (span.name, span.kind) == ("llm_request", span.SPAN_KIND_SERVER)
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert spans["garbled"].trace_id.hex() != TRACE and not spans["garbled"].parent_span_id
    assert attributes_of(spans["many"])["gen_ai.usage.completion_tokens"] == 50

    found = attributes_of(spans["one"])
    expected = {
        "gen_ai.request.max_tokens": 3,
        "gen_ai.request.n": 1,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.response.model": "tiny",
        "gen_ai.usage.prompt_tokens": usage["prompt_tokens"],
        "gen_ai.usage.completion_tokens": 3,
    }
    assert {name: found[name] for name in expected} == expected
    queue, prefill, decode, inference, first_token, whole = (
        found[f"gen_ai.latency.{name}"]
        for name in (
            "time_in_queue",
            "time_in_model_prefill",
            "time_in_model_decode",
            "time_in_model_inference",
            "time_to_first_token",
            "e2e",
        )
    )
    assert min(queue, prefill, decode) > 0
    assert (first_token, inference) == pytest.approx((queue + prefill, prefill + decode))
    assert queue + inference <= whole <= (spans["one"].end_time_unix_nano - spans["one"].start_time_unix_nano) / 1e9


@pytest.mark.parametrize(
    ("protocol", "message"),
    [("http/json", "choose grpc or http/protobuf"), ("http/protobuf", "must be a URL"), ("grpc", "`otel` extra")],
)
def test_tracing_that_cannot_work_is_refused_before_the_model_is_looked_for(monkeypatch, tmp_path, protocol, message):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc.trace_exporter", None)
    with socket.create_server(("127.0.0.1", 0)) as own, pytest.raises(SystemExit, match=message):
        main(["serve", str(tmp_path / "no-model"), f"--otlp-traces-endpoint=127.0.0.1:{own.getsockname()[1]}"])
