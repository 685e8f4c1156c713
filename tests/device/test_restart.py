"""A new process loads every program from the disk cache, and they run."""

import json
import subprocess
import sys
from pathlib import Path

from tests.conftest import SMALL
from tests.support.device import ENGINE

PROMPT = [1, 2, 3]
SCRIPT = """
import json, sys
from intarsia.cli import hide_torch_from_transformers
hide_torch_from_transformers()

import jax
from intarsia import LLM, SamplingParams
from intarsia.compile_cache import events
from tests.support.buckets import one_bucket

folder, options, prompt = json.loads(sys.argv[1])
with one_bucket(), LLM(folder, **options) as llm:
    [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False)
compiled = events.compilations()
jax.jit(lambda x: x + 1)(1)
assert events.compilations() > compiled, "compilations are not counted"
print(json.dumps({"compiled": compiled, "tokens": output.outputs[0].token_ids}))
"""


def test_a_restart_compiles_nothing(start_checked, folder_of, reference_of):
    start_checked("llama").close()
    arguments = json.dumps([str(folder_of("llama")), SMALL | ENGINE, PROMPT])
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT, arguments], cwd=Path(__file__).parents[2])
    reference = reference_of("llama")
    expected = reference.generate(reference.embed(PROMPT), 8)
    assert json.loads(printed.splitlines()[-1]) == {"compiled": 0, "tokens": expected}
