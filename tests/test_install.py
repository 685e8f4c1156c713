"""Installed outside the checkout, with no torch, it serves."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from intarsia.ops import host
from intarsia.ops.cpu import prebuilt
from tests.support.payloads import encoded
from tests.support.serving import serve_in_process

pytestmark = pytest.mark.install
ROOT = Path(__file__).parents[1]
UNOPTIMISED = """sh -c 'c++ "$@" -O0' sh"""


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder / "bin"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_rows(scripts, source, folder_of, reference, tmp_path):
    def pip(*arguments):
        return subprocess.run([scripts / "pip", "--quiet", *arguments], cwd=tmp_path).returncode

    pip("uninstall", "--yes", "intarsia")
    environment = dict(os.environ)
    if source == "wheel":  # This one has neither a compiler nor a cache.
        instruction_set = prebuilt.best_for(host.processor(), platform.machine())
        make = ["make", "wheel", f"VENV={sys.prefix}", f"DIST={tmp_path}", f"ARGS={instruction_set}"]
        subprocess.run(
            [*make, f"--old-file={sys.prefix}/.has-cpu"], cwd=ROOT, check=True, env=os.environ | {"CXX": UNOPTIMISED}
        )
        assert pip("install", "--no-compile", *tmp_path.glob(f"intarsia-*-py3-none-*_{platform.machine()}.whl")) == 0
        environment |= {"CXX": "false", "INTARSIA_CACHE_DIR": str(tmp_path / "cache")}
    else:
        assert pip("install", f"git+{ROOT.as_uri()}") == 0
    assert pip("show", "torch") != 0

    rows, log = reference.random_rows(20), tmp_path / "log"
    command = [scripts / "intarsia", "serve", folder_of("llama"), "--max-num-batched-tokens", "16"]
    with serve_in_process(command, log, cwd=tmp_path, env=environment) as url:
        body = {"prompt_embeds": encoded(rows), "temperature": 0, "max_tokens": 4, "return_token_ids": True}
        response = httpx.post(f"{url}/v1/completions", json=body).json()
    assert response["choices"][0]["token_ids"] == reference.generate(rows, 4)
    assert "with the cpu back end" in log.read_text()
