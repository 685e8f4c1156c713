"""Claude Code and Codex, as their makers ship them. Their instructions or prompts are cut to fit the context."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.docs import ROOT
from tests.support.scripted import hermes_call

pytestmark = pytest.mark.clients

PROGRAMS = Path(sys.prefix) / "node_modules/.bin"
MANUAL = (ROOT / "docs/agents.md").read_text()
CODEX_CONFIG = """
model = "{model}"
model_provider = "intarsia"
model_instructions_file = "{folder}/instructions.md"
check_for_update_on_startup = false
analytics.enabled = false
features.goals = false
skills.include_instructions = false

[model_providers.intarsia]
name = "Intarsia"
base_url = "{url}/v1"
env_key = "INTARSIA_API_KEY"
stream_idle_timeout_ms = 900000
"""


@pytest.fixture
def run(tmp_path):
    """Runs an agent in an empty home and folder, with none of the user's settings or keys."""
    assert os.environ.get("LOOPBACK_ALONE") == "1", "Run this under .ci/offline, as the Makefile does."

    def run(program, *arguments, **variables):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | variables
        command = [PROGRAMS / program, *arguments]
        return subprocess.run(
            command, env=environment, cwd=tmp_path, input="", capture_output=True, text=True, timeout=900
        )

    return run


@pytest.fixture
def claude(run, server):
    variables = {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "key", "ANTHROPIC_MODEL": "smol"}
    return lambda *arguments: run("claude", *arguments, **variables, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1")


@pytest.fixture
def codex(run, server, tmp_path):
    def codex(model, prompt):
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, folder=tmp_path, url=server.url))
        (tmp_path / "instructions.md").write_text("Be brief.")
        return run(
            "codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", prompt, INTARSIA_API_KEY="key"
        )

    return codex


def settings_in_the_manual(pattern, server):
    return re.findall(pattern, MANUAL.replace("http://127.0.0.1:8000", server.url).replace("Qwen/Qwen3-8B", "smol"))


@pytest.mark.parametrize("arguments", [(), ("--model", "haiku")], ids=["default", "haiku"])
def test_claude_code_as_the_manual_sets_it_up(server, run, arguments):
    server.script, server.added_fields = ["Hi."], {"truncate_prompt_tokens": 64}
    variables = dict(settings_in_the_manual(r"export (\w+)=(.*)", server)) | {"ANTHROPIC_API_KEY": "key"}
    done = run("claude", "--print", "Hello", "--output-format", "json", *arguments, **variables)
    result = json.loads(done.stdout)
    assert (result["result"], server.statuses) == ("Hi.", [200]), done.stderr
    assert result["modelUsage"]["smol"]["contextWindow"] == int(variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])


def test_codex_as_the_manual_sets_it_up(server, run, tmp_path):
    server.script, server.added_fields = ["Hi."], {"truncate_prompt_tokens": 64}
    [config] = settings_in_the_manual(r"```toml\n([^`]*)", server)
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(config)
    quiet = ("--config", "analytics.enabled=false", "--config", "check_for_update_on_startup=false")
    done = run("codex", "exec", *quiet, "--skip-git-repo-check", "Hello", INTARSIA_API_KEY="key")
    assert (done.stdout.strip(), server.statuses) == ("Hi.", [200]), done.stderr
    assert {"function", "web_search"} <= {tool["type"] for tool in server.bodies[0]["tools"]}


def test_claude_code_reads_a_file(server, claude, tmp_path):
    (tmp_path / "note.txt").write_text("The cat is called Miso.")
    server.script = [hermes_call("Read", file_path=str(tmp_path / "note.txt")), "It is Miso."]
    done = claude("--print", "What is the cat called?", "--system-prompt", "Be brief.", "--tools", "Read")
    assert (done.stdout.strip(), server.statuses) == ("It is Miso.", [200, 200]), done.stderr
    assert "The cat is called Miso." in str(server.bodies[1]["messages"])


def test_claude_code_finds_a_deferred_tool(server, claude):
    server.script = [
        hermes_call("ToolSearch", query="select:CronList", max_results=1),
        hermes_call("CronList"),
        "None.",
    ]
    done = claude("--print", "Which jobs are there?", "--system-prompt", "Be brief.", "--tools", "ToolSearch,CronList")
    assert (done.stdout.strip(), server.statuses) == ("None.", [200, 200, 200]), done.stderr
    assert "tool_reference" in str(server.bodies[1]["messages"])


def test_claude_code_understands_that_its_whole_prompt_is_too_long(server, claude):
    assert "Prompt is too long" in claude("--print", "Hello").stdout
    counted = httpx.post(f"{server.url}/v1/messages/count_tokens", json=server.bodies[0], headers={"x-api-key": "key"})
    assert counted.json()["input_tokens"] > 8192 and "x-ignored-fields" not in counted.headers


def test_codex_applies_a_patch_and_finds_a_namespace(server, codex, tmp_path):
    """Codex offers its custom tool and its search only to a model whose name it knows."""
    patch = "*** Begin Patch\n*** Add File: note.txt\n+Miso\n*** End Patch\n"
    server.script = [
        hermes_call("apply_patch", input=patch),
        hermes_call("tool_search", query="close_agent", limit=1),
        hermes_call("multi_agent_v1__close_agent", target="nobody"),
        "Done.",
    ]
    done = codex("gpt-5.5", "Write down the cat's name.")
    assert (done.stdout.strip(), server.statuses) == ("Done.", [200] * 4), done.stderr
    assert {"custom", "tool_search", "web_search"} <= {tool["type"] for tool in server.bodies[0]["tools"]}
    assert (tmp_path / "note.txt").read_text() == "Miso\n"
    *_, call, result = server.bodies[-1]["input"]
    assert (call["namespace"], call["name"]) == ("multi_agent_v1", "close_agent")
    assert "invalid agent id" in result["output"]
