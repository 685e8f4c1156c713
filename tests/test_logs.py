"""The log of a command, as an operator's collector reads it."""

import json
import logging
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from intarsia.commands.logs import TextFormatter
from intarsia.progress import progress_bar
from tests.conftest import SMALL
from tests.support.serving import wait_for

NOISY_COMMAND = """
import logging, sys, threading, types, warnings
from intarsia.cli import run_command

def run():
    logging.getLogger("intarsia.engine").info("ours")
    logging.getLogger("huggingface_hub.file").warning("a library's")
    warnings.warn("Python's")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    raise ValueError("the last")

logging.getLogger("huggingface_hub").addHandler(logging.StreamHandler())
sys.modules["intarsia.commands.bench"] = types.SimpleNamespace(run=run)
run_command("bench", {"log_format": "json"}, is_own_process=True)
"""


def test_libraries_warnings_and_errors_are_json_lines_on_one_stream():
    done = subprocess.run([sys.executable, "-c", NOISY_COMMAND], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    ours, library, warning, uncaught, last = map(json.loads, done.stderr.splitlines())
    assert abs(datetime.fromisoformat(ours.pop("time")) - datetime.now(UTC)) < timedelta(minutes=5)
    assert ours == {"level": "INFO", "logger": "intarsia.engine", "message": "ours"}
    assert (library["level"], library["message"]) == ("WARNING", "a library's")
    assert "UserWarning: Python's" in warning["message"] and "ZeroDivisionError" in uncaught["exception"]
    assert (last["level"], last["message"]) == ("ERROR", "the last")


@pytest.mark.parametrize("prefix", ["", "Request r-1: "])
def test_a_text_entry_names_its_replica_and_request_once_and_cannot_forge_another(prefix):
    fields = {"levelname": "INFO", "msg": prefix + "%s", "args": ("a\nb\rc",), "correlation_id": "r-1"}
    time, rest = TextFormatter(replica=0).format(logging.makeLogRecord(fields)).split(" ", 1)
    assert datetime.fromisoformat(time).tzinfo and rest == "INFO [replica 0] Request r-1: a\n  b\n  c"


@pytest.mark.parametrize(("is_terminal", "is_notebook"), [(False, False), (True, False), (False, True)])
def test_a_progress_bar_is_shown_only_to_somebody(monkeypatch, capsys, is_terminal, is_notebook):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    if not is_notebook:
        monkeypatch.delitem(sys.modules, "ipykernel")
    assert list(progress_bar(range(2))) == [0, 1]
    assert ("2/2" in capsys.readouterr().err) == (is_terminal or is_notebook)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_servers_whole_log_is_json_with_the_ids_of_requests(folder_of, tmp_path, replicas):
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_tqdm_on_load"]
    flags += [f"--data-parallel-size={replicas}", "--port=0", "--log-format=json", "--root-path=/llm"]
    flags += ["--disable-access-log-for-endpoints=/health,/load", "--api-key=key", "--public-metrics"]
    command, log = [sys.executable, "-m", "intarsia", "serve", folder_of("llama"), *flags], tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r'Serving on ([^"]+)"', log.read_text())

        try:
            url = wait_for(address, 300)[1]
            assert httpx.get(f"{url}/health?full", timeout=60).status_code == 200
            assert httpx.get(f"{url}/llm/load", timeout=60).json() == {"server_load": 0}
            body = {"prompt": "SECRET", "n": 50, "max_tokens": 1}
            headers = {"X-Request-Id": "r-1", "Authorization": "Bearer key"}
            assert httpx.post(f"{url}/llm/v1/completions", json=body, headers=headers, timeout=60).status_code == 200
        finally:
            process.terminate()
        assert process.communicate(timeout=60) == (b"", None) and process.returncode == 0

    entries = [json.loads(line) for line in log.read_text().splitlines()]
    of_requests = {entry["logger"]: entry for entry in entries if "request_id" in entry}
    assert of_requests.keys() == {"uvicorn.access", "intarsia.server.routes.reply"}
    assert [entry["request_id"] for entry in entries if "request_id" in entry] == ["r-1", "r-1"]
    assert "50 tokens out" in of_requests["intarsia.server.routes.reply"]["message"]
    assert {entry.get("replica") for entry in entries} == ({None} if replicas == 1 else {None, 0, 1})
    assert "SECRET" not in log.read_text()
