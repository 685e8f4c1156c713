"""Exports Prometheus metrics under vLLM's names, so that its dashboards and autoscalers work."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from intarsia.serving.engine.batch.step import WEIGHTS_TAG
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.stats import SECONDS
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service

_LABELS = ("model_name", "engine")
# This maps each metric's name to its type, its key in `Service.statistics`, and its help text.
_STATISTICS = {
    "vllm:num_requests_running": (GaugeMetricFamily, "running", "Requests that hold a slot."),
    "vllm:num_requests_waiting": (GaugeMetricFamily, "waiting", "Requests that wait for a slot or for pages."),
    "vllm:kv_cache_usage_perc": (GaugeMetricFamily, "cache_usage", "The share of KV pages in use, from 0 to 1."),
    "vllm:prompt_tokens": (CounterMetricFamily, "prompt_tokens", "Prompt positions admitted, tokens and rows."),
    "vllm:generation_tokens": (CounterMetricFamily, "generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": (CounterMetricFamily, "cache_queries", "Positions looked up in the prefix cache."),
    "vllm:prefix_cache_hits": (CounterMetricFamily, "cached_tokens", "Positions found in the prefix cache."),
    "vllm:num_preemptions": (CounterMetricFamily, "preemptions", "Times that a request gave up its pages."),
    "intarsia:compilations": (CounterMetricFamily, "compilations", "XLA compilations in this process."),
    "vllm:spec_decode_num_drafts": (CounterMetricFamily, "drafts", "Drafts proposed, of one token or more."),
    "vllm:spec_decode_num_draft_tokens": (CounterMetricFamily, "draft_tokens", "Draft tokens proposed."),
    "vllm:spec_decode_num_accepted_tokens": (CounterMetricFamily, "accepted_draft_tokens", "Draft tokens accepted."),
    "intarsia:encoder_calls": (CounterMetricFamily, "encoder_calls", "Tiles or pictures encoded."),
    "intarsia:relayed_bytes": (CounterMetricFamily, "relayed_bytes", "Bytes of steps sent to other hosts."),
    "intarsia:padding_tokens": (CounterMetricFamily, "padding_tokens", "Positions that only filled a bucket."),
    "intarsia:request_embedding_bytes": (GaugeMetricFamily, "row_bytes", "Bytes of rows held by live requests."),
    "intarsia:held_bytes": (GaugeMetricFamily, "held_bytes", "What counts against --max-waiting-bytes."),
}
# The edges are 1, 2, 5, 10 and so on, up to 500,000.
_TOKEN_BUCKETS = [10**power * step for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "request_prompt_tokens": "Prompt positions per request.",
    "request_generation_tokens": "Tokens generated per request.",
    "request_max_num_generation_tokens": "Tokens in the longest of a prompt's samples.",
}


class Metrics(Collector):
    """Records requests when they end, and reads the engine's own counters at each scrape."""

    def __init__(self, service: Service, model_name: str, held_bytes: Callable[[], int]) -> None:
        self._service = service
        self._held_bytes = held_bytes
        self._label_values = (model_name, "0")
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._finished_requests = Counter(
            "vllm:request_success", "Requests ended.", (*_LABELS, "finished_reason"), registry=self._registry
        )
        # Make each series now, so that it reads 0 before its first request.
        for reason in ("stop", "length", "abort", "error"):
            self._finished_requests.labels(*self._label_values, reason)
        self._histograms = {name: self._new_histogram(name, help_text) for name, help_text in _HISTOGRAMS.items()}

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        statistics = self._service.statistics()
        statistics["held_bytes"] = self._held_bytes()
        for name, (metric_type, key, help_text) in _STATISTICS.items():
            metric = metric_type(name, help_text, labels=_LABELS)
            metric.add_metric(self._label_values, statistics[key])
            yield metric
        yield self._inter_token_latency()
        yield self._accepted_by_position(statistics["accepted_by_depth"])
        yield self._cache_config()
        yield self._sleep_state()
        if self._service.limits.adapter_slots:
            yield self._adapters_in_use(statistics["running_adapters"], statistics["waiting_adapters"])

    def record(self, generations: Sequence[Generation]) -> None:
        """Adds a response's requests to the counters and histograms. Call it once, when the response ends."""
        for generation in generations:
            for request, reason in zip(generation.requests, generation.finish_reasons, strict=True):
                self._finished_requests.labels(*self._label_values, reason or "abort").inc()
                for name, value in _observations(request).items():
                    self._histograms[name].observe(value)
            if longest := max(len(request.output_ids) for request in generation.requests):
                self._histograms["request_max_num_generation_tokens"].observe(longest)

    def _new_histogram(self, name: str, help_text: str) -> Histogram:
        buckets = SECONDS if "seconds" in name else _TOKEN_BUCKETS
        histogram = Histogram(f"vllm:{name}", help_text, _LABELS, registry=self._registry, buckets=buckets)
        return histogram.labels(*self._label_values)

    def _accepted_by_position(self, counts: Sequence[int]) -> Metric:
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        metric = CounterMetricFamily(name, "Draft tokens accepted, by their place.", labels=(*_LABELS, "position"))
        for position, count in enumerate(counts):
            metric.add_metric((*self._label_values, str(position)), count)
        return metric

    def _cache_config(self) -> Metric:
        limits = self._service.limits
        options = self._service.options
        labels = {
            "engine": 0,
            "block_size": limits.page_size,
            "num_gpu_blocks": limits.pages // limits.kv_groups,
            "kv_cache_size_tokens": limits.pages * limits.page_size // limits.kv_groups,
            "cache_dtype": options.kv_cache_dtype,
            "enable_prefix_caching": bool(options.enable_prefix_caching),
            "gpu_memory_utilization": options.gpu_memory_utilization,
        }
        return _info("vllm:cache_config_info", "The KV cache's settings, as labels.", labels, 1)

    def _sleep_state(self) -> Metric:
        given_up = self._service.engine.sleeping
        # At either level of sleep, the weights are kept on the host.
        states = {"awake": not given_up, "weights_offloaded": WEIGHTS_TAG in given_up, "discard_all": False}
        metric = GaugeMetricFamily(
            "vllm:engine_sleep_state", "1 for the state that the engine is in.", labels=(*_LABELS, "sleep_state")
        )
        for state, is_current in states.items():
            metric.add_metric((*self._label_values, state), int(is_current))
        return metric

    def _adapters_in_use(self, running: list[str], waiting: list[str]) -> Metric:
        labels = {
            "max_lora": self._service.limits.adapter_slots,
            "running_lora_adapters": ",".join(running),
            "waiting_lora_adapters": ",".join(waiting),
        }
        # Gateways take the series with the latest time.
        return _info("vllm:lora_requests_info", "The adapters of running and waiting requests.", labels, time.time())

    def _inter_token_latency(self) -> Metric:
        gaps = self._service.engine.stats().token_gaps
        upper_bounds = [*map(str, SECONDS), "+Inf"]
        buckets = list(zip(upper_bounds, accumulate(gaps.counts), strict=True))
        metric = HistogramMetricFamily(
            "vllm:inter_token_latency_seconds", "Between a request's tokens.", labels=_LABELS
        )
        metric.add_metric(self._label_values, buckets, gaps.total)
        return metric


def _info(name: str, help_text: str, labels: dict[str, object], value: float) -> Metric:
    metric = GaugeMetricFamily(name, help_text, labels=list(labels))
    metric.add_metric([str(label) for label in labels.values()], value)
    return metric


def _observations(request: Request) -> dict[str, float]:
    """Returns what a request adds to each histogram. One that generated no token adds nothing."""
    token_count = len(request.output_ids)
    if token_count == 0:
        return {}
    times = request.times
    decode_seconds = times.last_token_ts - times.first_token_ts
    values = {
        "time_to_first_token_seconds": times.first_token_ts - times.queued_ts,
        "e2e_request_latency_seconds": times.last_token_ts - times.queued_ts,
        "request_queue_time_seconds": times.scheduled_ts - times.queued_ts,
        "request_prefill_time_seconds": times.first_token_ts - times.scheduled_ts,
        "request_decode_time_seconds": decode_seconds,
        "request_prompt_tokens": len(request.prompt),
        "request_generation_tokens": token_count,
    }
    if token_count > 1:
        values["request_time_per_output_token_seconds"] = decode_seconds / (token_count - 1)
    return values
