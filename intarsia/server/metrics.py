"""Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from intarsia.serving.engine.counters import SECONDS
from intarsia.serving.generation import Generation
from intarsia.serving.service import Service

_LABELS = ("model_name", "engine")
# Name: its kind, its key in `Service.statistics`, and what it means.
_READINGS = {
    "vllm:num_requests_running": (GaugeMetricFamily, "running", "Requests that hold a slot."),
    "vllm:num_requests_waiting": (GaugeMetricFamily, "waiting", "Requests that wait for a slot or for pages."),
    "vllm:kv_cache_usage_perc": (GaugeMetricFamily, "cache_usage", "The share of KV pages in use, from 0 to 1."),
    "vllm:prompt_tokens": (CounterMetricFamily, "prompt_tokens", "Prompt positions admitted, tokens and rows."),
    "vllm:generation_tokens": (CounterMetricFamily, "generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": (CounterMetricFamily, "cache_queries", "Positions looked up in the prefix cache."),
    "vllm:prefix_cache_hits": (CounterMetricFamily, "cached_tokens", "Positions found in the prefix cache."),
    "vllm:num_preemptions": (CounterMetricFamily, "preemptions", "Times that a request gave up its pages."),
    "intarsia:compilations": (CounterMetricFamily, "compilations", "XLA compilations in this process."),
    "vllm:spec_decode_num_draft_tokens": (CounterMetricFamily, "draft_tokens", "Tokens guessed."),
    "vllm:spec_decode_num_accepted_tokens": (CounterMetricFamily, "accepted_draft_tokens", "Tokens guessed right."),
    "intarsia:encoder_calls": (CounterMetricFamily, "encoder_calls", "Tiles or pictures encoded."),
    "intarsia:relayed_bytes": (CounterMetricFamily, "relayed_bytes", "Bytes of steps sent to other hosts."),
    "intarsia:padding_tokens": (CounterMetricFamily, "padding_tokens", "Positions that only filled a bucket."),
    "intarsia:request_embedding_bytes": (GaugeMetricFamily, "row_bytes", "Bytes of rows held by live requests."),
}
_TOKENS = [10**power * step for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "request_prompt_tokens": "Prompt positions per request.",
    "request_generation_tokens": "Tokens generated per request.",
}


class Metrics(Collector):
    def __init__(self, service: Service, model_name: str) -> None:
        self._service, self._labels = service, (model_name, "0")
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._ended = Counter(
            "vllm:request_success", "Requests ended.", (*_LABELS, "finished_reason"), registry=registry
        )
        for reason in ("stop", "length", "abort", "error"):
            self._ended.labels(*self._labels, reason)
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                about,
                _LABELS,
                registry=registry,
                buckets=SECONDS if "seconds" in name else _TOKENS,
            ).labels(*self._labels)
            for name, about in _HISTOGRAMS.items()
        }

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        statistics = self._service.statistics()
        for name, (family, key, about) in _READINGS.items():
            metric = family(name, about, labels=_LABELS)
            metric.add_metric(self._labels, statistics[key])
            yield metric
        gaps = self._service.thread.engine.token_gaps
        histogram = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds", "Between a request's tokens.", labels=_LABELS
        )
        histogram.add_metric(
            self._labels, list(zip([*map(str, SECONDS), "+Inf"], accumulate(gaps.counts), strict=True)), gaps.total
        )
        yield histogram

    def record(self, generations: Sequence[Generation]) -> None:
        """Once, when their response ends."""
        for generation in generations:
            for request, reason in zip(generation.requests, generation.finish_reasons, strict=True):
                self._ended.labels(*self._labels, reason or "abort").inc()
                if not (count := len(request.output_ids)):
                    continue
                times = request.times
                values = {
                    "time_to_first_token_seconds": times.first_token_ts - times.queued_ts,
                    "e2e_request_latency_seconds": times.last_token_ts - times.queued_ts,
                    "request_queue_time_seconds": times.scheduled_ts - times.queued_ts,
                    "request_prefill_time_seconds": times.first_token_ts - times.scheduled_ts,
                    "request_decode_time_seconds": times.last_token_ts - times.first_token_ts,
                    "request_prompt_tokens": len(request.prompt),
                    "request_generation_tokens": count,
                }
                if count > 1:
                    values["request_time_per_output_token_seconds"] = values["request_decode_time_seconds"] / (
                        count - 1
                    )
                for name, value in values.items():
                    self._histograms[name].observe(value)
