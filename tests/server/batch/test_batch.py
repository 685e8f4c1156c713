import gzip
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from intarsia.cli import main, parse_arguments
from intarsia.client import encode_rows
from intarsia.server.batch.fingerprint import RunIdentity, fingerprint_of
from intarsia.server.batch.input_file import read_lines
from intarsia.server.batch.results import Results
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.service import Service
from tests.conftest import SMALL
from tests.support.payloads import encoded
from tests.support.serving import wait_for

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}


def line(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": GREEDY | body}, ensure_ascii=False)


@pytest.fixture
def batch(llm, folder_of, tmp_path, monkeypatch):
    """Runs the command on the shared engine, and returns the output's results."""
    monkeypatch.setattr("intarsia.commands.run_batch.Service", lambda options: llm._service)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_tqdm_on_load"]

    def run(*more_flags):
        main([*run.arguments, *map(str, more_flags)])
        return [json.loads(text) for text in target.read_bytes().splitlines()]

    run.source, run.target = source, target
    run.arguments = ["run-batch", "-i", str(source), "-o", str(target), "--model", str(folder_of("llama")), *flags]
    return run


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_good_lines_are_answered_and_bad_ones_explained(batch, llm, reference, encoding, newline):
    rows, text = reference.random_rows(9), "é\u2028"
    lines = [
        line("rows", prompt_embeds=encoded(rows), stream=True),
        "  ",
        '{"custom_id": "cut',
        line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": text}]),
        line("route", "/v1/moderations"),
        line("narrow", prompt_embeds=encoded(rows[:, 1:])),
    ]
    batch.source.write_text("\n".join(lines), encoding, newline=newline)
    results = {result["custom_id"]: result for result in batch()}
    assert results["rows"]["response"]["body"]["choices"][0]["token_ids"] == reference.generate(rows, 4)
    assert results["chat"]["response"]["body"]["prompt_token_ids"] == llm.get_tokenizer().encode(f"user:{text}</s><s>")
    errors = {name: result["error"]["message"][:22] for name, result in results.items() if result["error"]}
    assert errors == {
        None: "Line 3: The line is no",
        "route": "Line 5: A line must PO",
        "narrow": "Line 6: prompt_embeds ",
    }


@pytest.mark.slow
def test_after_a_kill_no_line_is_lost_or_repeated(batch):
    batch.source.write_text("\n".join(line(str(index % 500), prompt="a", max_tokens=20) for index in range(600)))
    process = subprocess.Popen([sys.executable, "-m", "intarsia", *batch.arguments], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: batch.target.exists() and batch.target.stat().st_size > 9000, 200)
    finally:
        process.kill()
        process.wait()
    before = batch.target.read_bytes()[:-7]  # as if the kill had come within a write
    batch.target.write_bytes(before)
    assert before.count(b"\n") < 590
    results = batch()
    assert sorted(int(result["custom_id"]) for result in results) == sorted(index % 500 for index in range(600))
    assert batch.target.read_bytes().startswith(before[: before.rindex(b"\n")]) and batch() == results


@pytest.mark.parametrize(
    ("content", "message"),
    [("notes", "something other than results"), ('{"id":"batch1-' + "0" * 32 + '-1"}\n', "results of another input")],
)
def test_an_output_file_with_other_content_is_left_alone(batch, content, message):
    batch.source.write_text(line("a", prompt="a"))
    batch.target.write_text(content)
    with pytest.raises(SystemExit, match=message):
        batch()
    assert batch.target.read_text() == content


def test_two_runs_cannot_share_an_output_and_format_1_resumes(batch):
    batch.source.write_text("{}")
    batch.target.write_text('{"id":"batch1-44136fa355b3678a1146ad16f7e8649e-1","custom_id":"kept"}\n')
    other = Results(batch.target)
    with pytest.raises(SystemExit, match="Another run"):
        batch()
    other.close()
    assert [result["custom_id"] for result in batch()] == ["kept"]


def test_lines_that_meet_a_failed_engine_are_left_for_the_next_run(batch, monkeypatch):
    monkeypatch.setattr("intarsia.commands.run_batch.Service", Service)
    batch.source.write_text("\n".join(line(str(index), prompt="a") for index in range(50)))
    with monkeypatch.context() as broken, pytest.raises(SystemExit, match="The same command resumes"):
        broken.setattr("intarsia.serving.engine.core.EngineCore._launch_backbone", None)
        batch()
    assert [result["error"] for result in batch()] == [None] * 50


def test_a_resumed_run_samples_as_an_unbroken_one(batch, caplog):
    def samples(lines):
        batch.source.write_text("\n".join(lines))
        choices = {result["id"]: result["response"]["body"]["choices"] for result in batch()}
        return [tuple(choice["token_ids"]) for name in sorted(choices) for choice in choices[name]]

    caplog.set_level(logging.INFO, "intarsia")
    lines = [line("same", prompt=["a", "a"], n=2, temperature=2, max_tokens=12)] * 4
    samples(lines[:1])
    resumed = samples(lines)
    assert len(set(resumed)) == 4 * 2 * 2
    assert "Wrote 3 results" in caplog.text
    batch.target.unlink()
    assert samples(lines) == resumed


def test_a_compressed_input_is_called_that(batch):
    batch.source.write_bytes(gzip.compress(line("a", prompt="a").encode()))
    with pytest.raises(SystemExit, match="compressed with gzip"):
        batch()


def tokens_by_name(results):
    tokens = [(result["custom_id"], result["response"]["body"]["choices"][0]["token_ids"]) for result in results]
    return sorted(tokens)


def test_a_run_in_which_all_fails_says_so_and_runs_again_once_mended(batch, reference):
    batch.source.write_text(line("a", prompt=[5], model="mine"))
    with pytest.raises(SystemExit, match="Every line failed. Line 1: The model `mine`"):
        batch()
    assert tokens_by_name(batch("--served-model-name=mine")) == [("a", reference.generate(reference.embed([5]), 4))]


def test_a_line_that_stays_bad_keeps_one_error(batch):
    batch.source.write_text(line("good", prompt="a") + "\n" + line("bad", prompt="a", model="mine"))
    assert sorted(batch(), key=str) == sorted(batch(), key=str)
    assert len(batch.target.read_text().splitlines()) == 2


@pytest.mark.parametrize("through_a_pipe", [False, True])
def test_an_edited_line_has_one_result_and_a_removed_one_keeps_its_own(batch, reference, through_a_pipe):
    batch.source.write_text("\n".join(line(name, prompt=[5]) for name in ("edited", "removed", "same")))
    batch.target.symlink_to(linked := batch.target.with_name("linked"))
    linked.touch(0o640)
    batch()
    batch.source.write_text(line("edited", prompt=[6]) + "\n" + line("same", prompt=[5]))
    reading, writing = os.pipe()
    os.write(writing, batch.source.read_bytes())
    os.close(writing)
    results = batch("-i", f"/dev/fd/{reading}" if through_a_pipe else batch.source)
    os.close(reading)
    old, new = (reference.generate(reference.embed([token]), 4) for token in (5, 6))
    assert old != new and tokens_by_name(results) == [("edited", new), ("removed", old), ("same", old)]
    assert batch.target.is_symlink() and linked.stat().st_mode & 0o777 == 0o640


def test_the_only_line_may_be_edited_but_another_input_with_the_same_ids_replaces_nothing(batch):
    for prompt in ("a", "b"):
        batch.source.write_text(line("1", prompt=prompt))
        assert len(batch()) == 1
    batch.source.write_text(line("1", prompt="b") + "\n" + line("2", prompt="b"))
    batch()
    batch.source.write_text(line("1", prompt="c") + "\n" + line("2", prompt="c"))
    with pytest.raises(SystemExit, match="results of another input"):
        batch()


def test_results_that_another_input_supersedes_are_kept_beside_the_output(batch, caplog):
    def run(prompt):
        batch.source.write_text(
            "\n".join([line("r0", prompt="a"), line("r1", prompt=prompt), line("r2", prompt=prompt)])
        )
        batch()
        return set(batch.target.read_text().splitlines())

    batch.target.touch(0o640)
    first, second, third = run("b"), run("c"), run("d")
    for number, superseded in enumerate([first - second, second - third], start=1):
        aside = batch.target.with_name(f"out.jsonl.superseded-{number}")
        assert set(aside.read_text().splitlines()) == superseded
        assert aside.stat().st_mode & 0o777 == 0o640
        assert f"2 superseded results to {aside}" in caplog.text


@pytest.mark.parametrize("named", [{}, {"custom_id": ["a", 1]}])
def test_a_batch_that_was_begun_without_custom_ids_is_finished(batch, named):
    lines = [json.dumps(named | {"url": "/v1/completions", "body": GREEDY | {"prompt": text}}) for text in "ab"]
    batch.source.write_text("\n".join(lines))
    begun = {"id": next(read_lines(batch.source)).id, "custom_id": named.get("custom_id"), "error": None}
    batch.target.write_text(json.dumps(begun, separators=(",", ":")) + "\n")
    kept, added = batch()
    assert kept == begun
    assert (added["custom_id"], added["response"]["status_code"]) == (begun["custom_id"], 200)


def test_a_rewrite_that_breaks_off_loses_nothing_and_one_that_ends_keeps_the_lock(batch, monkeypatch):
    batch.source.write_text(line("good", prompt="a") + "\n" + line("bad"))
    batch()
    before = batch.target.read_bytes()

    def stop(draft, target):
        assert batch.target.read_bytes() == before  # which is what a kill would leave
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(SystemExit, match="130"):
        patched.setattr(Path, "replace", stop)
        batch()
    assert batch.target.read_bytes() == before

    batch.target.with_name(".out.jsonl.partial").write_text("left by a kill")
    other = Results(batch.target)
    other.remove_outdated(set())
    with pytest.raises(SystemExit, match="Another run"):
        batch()
    other.close()
    assert json.loads(batch.target.read_text())["custom_id"] == "good"
    assert sorted(file.name for file in batch.target.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def change_one_weight(folder):
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-100] ^= 1
    (folder / "model.safetensors").write_bytes(weights)


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_a_copy_of_the_model_resumes_and_another_model_is_refused(batch, folder_of, tmp_path, has_fingerprint):
    batch.source.write_text(line("a", prompt="a"))
    [result] = batch()
    if not has_fingerprint:
        del result["fingerprint"]
        batch.target.write_text(json.dumps(result, separators=(",", ":")) + "\n")
    copy = shutil.copytree(folder_of("llama"), tmp_path / "copy")
    (copy / "trainer_state.json").write_text("{}")
    assert batch("--model", copy, "--max-num-seqs=2", "--max-model-len=99", "--dtype=float") == [result]
    change_one_weight(copy)
    before = batch.target.read_bytes()
    with pytest.raises(SystemExit, match="holds the results of another model"):
        batch("--model", copy)
    assert batch.target.read_bytes() == before


USERS_CODE = """
import numpy as np
from intarsia import Encoder, Hook

table, shift = np.load("table.npy"), np.load("shift.npy")
encoder = Encoder(name="look-up", module=lambda ids: table[ids], on_host=True)
hook = Hook(name="shift", at=1, function=lambda weights, x, at: x + weights, weights=shift)
"""


@pytest.mark.slow
def test_a_retrained_encoder_or_hook_does_not_resume(batch, llm, tmp_path, monkeypatch):
    def save(name, value):
        np.save(name, np.full((3, hidden) if name == "table" else hidden, value, np.float32))

    monkeypatch.setattr("intarsia.commands.run_batch.Service", Service)
    monkeypatch.chdir(tmp_path)
    hidden = llm.model_config.get_hidden_size()
    Path("mine.py").write_text(USERS_CODE)
    flags = ["--encoders=mine.py:encoder", "--hooks=mine.py:hook"]
    part = {"type": "encoder", "name": "look-up", "data": encode_rows(np.array([0, 2]))}
    batch.source.write_text(line("a", prompt_parts=[part], hooks={"shift": None}))
    save("table", 0.1), save("shift", 0.1)
    [result] = batch(*flags)
    assert result["error"] is None and batch(*flags) == [result]
    for name, flag in (("table", "--encoders"), ("shift", "--hooks")):
        save(name, 0.2)
        with pytest.raises(SystemExit, match=f"results of {flag} with other weights"):
            batch(*flags)
        save(name, 0.1)


CHAT = {"messages": [{"role": "user", "content": "a"}]}
BODIES = {
    "text": {"prompt": "a"},
    "embedding": {"input": "a"},
    "chat": CHAT,
    "tools": CHAT | {"tools": [{"type": "function"}]},
    "picture": {"prompt_parts": [{"type": "image_url"}]},
    "adapted": {"prompt": "a", "model": "lora"},
    "soft": {"prompt_parts": [{"type": "soft_prompt", "name": "p"}]},
}


@pytest.mark.parametrize(
    ("flags", "outdated"),
    [
        ("--max-loras 2 --served-model-name x --lora-modules new=b --enable-auto-tool-choice", set()),
        ("--quantization int8", set(BODIES)),
        ("--hf-overrides.rope_theta 5", set(BODIES)),
        ("--tokenizer model", set(BODIES)),
        ("--seed 1", set(BODIES) - {"embedding"}),
        ("--override-generation-config.top_k 2", set(BODIES) - {"embedding"}),
        ("--chat-template {{messages}}", {"chat", "tools"}),
        ("--default-chat-template-kwargs.thinking false", {"chat", "tools"}),
        ("--tool-call-parser mistral", {"tools"}),
        ("--mm-processor-kwargs.size 2", {"picture"}),
        ("--served-model-name lora", {"adapted"}),
        ("a/adapter_model.safetensors", {"adapted"}),
        ("p.npy", {"soft"}),
        ("model/chat_template.jinja", {"chat", "tools"}),
        ("model/generation_config.json", set(BODIES) - {"embedding"}),
        ("model/tokenizer.json", set(BODIES)),
    ],
)
def test_a_flag_or_an_edited_file_outdates_the_results_that_use_it(folder_of, tmp_path, monkeypatch, flags, outdated):
    def fingerprints(more):
        usual = "run-batch model --enable-lora --lora-modules lora=a --soft-prompts p=p.npy --tool-call-parser hermes"
        _, options = parse_arguments(f"{usual} {more}".split())
        settings = Settings.take_from(options)
        digests = RunIdentity(EngineConfig.from_arguments(**options), settings).digests
        return {name: fingerprint_of(body, name != "embedding", digests) for name, body in BODIES.items()}

    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder_of("llama"), "model")
    for name in (
        "p.npy",
        *(f"{folder}/adapter_{end}" for folder in "ab" for end in ("config.json", "model.safetensors")),
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("{}")
    before = fingerprints("")
    if not flags.startswith("--"):
        Path(flags).write_text(Path(flags).read_text() + " ")
        flags = ""
    after = fingerprints(flags)
    assert {name for name in BODIES if before[name] != after[name]} == outdated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([json.loads(line("a"))], indent=2), "Line 1 .* one request per line"),
        (f"[{line('a')}]", "Line 1 .* one request per line"),
        ("```json\n" + json.dumps(json.loads(line("a")), indent=2), "Line 2 .* one request per line"),
        (line("a", prompt="a") + "\n\n" + line("a", prompt="b"), "Lines 1 and 3 .* the same custom_id, 'a'"),
    ],
    ids=["indented array", "array", "indented object", "one id twice"],
)
def test_a_fault_of_the_whole_input_is_refused_once(batch, text, message):
    batch.source.write_text(text)
    with pytest.raises(SystemExit, match=message):
        batch()
    assert batch.target.read_text() == ""


def test_what_is_mistyped_in_a_line_is_named(batch, caplog):
    good = json.loads(line("good", prompt="a"))
    lines = {
        json.dumps(good | {"my_own_note": 1}): None,
        "# my requests": "one request per line",
        json.dumps(good | {"custom_id": "beside", "max_tokens": 2}): "max_tokens is beside the body",
        json.dumps(good).replace("custom_id", "id"): "needs a text as its custom_id",
        line("Windows", prompt="café"): "not UTF-8",
    }
    batch.source.write_text("\n".join(lines), "cp1252")
    errors = sorted(result["error"]["message"] for result in batch() if result["error"])
    for error, expected in zip(errors, filter(None, lines.values()), strict=True):
        assert expected in error
    assert "my_own_note" in caplog.text
