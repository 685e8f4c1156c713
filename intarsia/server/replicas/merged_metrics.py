"""Joins the replicas' Prometheus metrics into one page, on which the label `engine` tells them apart."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families


def merge_metrics(pages: Sequence[bytes]) -> bytes:
    merged: dict[str, Metric] = {}
    for rank, page in enumerate(pages):
        for family in text_string_to_metric_families(page.decode()):
            whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            whole.samples += [one._replace(labels=one.labels | {"engine": str(rank)}) for one in family.samples]
    collector: Any = SimpleNamespace(collect=merged.values)
    return generate_latest(collector)
