"""Tests that run on whatever device JAX has. `make gpu-report` runs them, and shows the properties that they record."""

import os
from contextlib import ExitStack

import pytest

from intarsia.model.towers.built_in import BuiltInTower
from tests.support.device import ENGINE

# Several processes share the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def start_checked(start, record_property):
    """Starts an engine for one test. It fails if the start-up check has put XLA in a kernel's place."""

    def start_checked(model, **options):
        llm = engines.enter_context(start(model, **ENGINE | options))
        served = llm._service.model
        towers = [tower.attention for tower in served.towers if isinstance(tower, BuiltInTower)]
        names = {kernel.name for kernel in (served.attention, served.experts, served.recurrent, *towers)}
        record_property("back end", ", ".join(sorted(names)))
        assert "xla" not in names, "a kernel fell back"
        return llm

    with ExitStack() as engines:
        yield start_checked
