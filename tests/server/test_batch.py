import gzip
import json
import logging
import subprocess
import sys
from functools import partial

import pytest
from tqdm.auto import tqdm

from intarsia.cli import main
from intarsia.server.batch_files import Results
from tests.conftest import SMALL
from tests.support.payloads import encoded
from tests.support.serving import wait_for

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}


def line(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": GREEDY | body}, ensure_ascii=False)


@pytest.fixture
def batch(llm, folder_of, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_tqdm_on_load"]

    def run():
        main(run.arguments)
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
        line("route", "/v1/score"),
        line("narrow", prompt_embeds=encoded(rows[:, 1:])),
    ]
    batch.source.write_text("\n".join(lines), encoding, newline=newline)
    results = {result["custom_id"]: result for result in batch()}
    assert results["rows"]["response"]["body"]["choices"][0]["token_ids"] == reference.generate(rows, 4)
    assert results["chat"]["response"]["body"]["prompt_token_ids"] == llm.get_tokenizer().encode(f"user:{text}</s><s>")
    errors = {name: result["error"]["message"][:22] for name, result in results.items() if result["error"]}
    assert errors == {
        None: "Line 3: The body is no",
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
    batch.source.write_text("\n".join(line(str(index), prompt="a") for index in range(50)))
    with monkeypatch.context() as broken, pytest.raises(SystemExit, match="The same command resumes"):
        broken.setattr("intarsia.serving.device.jax_device.JaxDevice.forward", None)
        batch()
    assert [result["error"] for result in batch()] == [None] * 50


def test_a_resumed_run_samples_as_an_unbroken_one(batch, monkeypatch, caplog):
    def samples(lines):
        batch.source.write_text("\n".join(lines))
        choices = {result["id"]: result["response"]["body"]["choices"] for result in batch()}
        return [tuple(choice["token_ids"]) for name in sorted(choices) for choice in choices[name]]

    monkeypatch.setattr("intarsia.commands.run_batch.tqdm", partial(tqdm, disable=True))  # as TQDM_DISABLE=1 does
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
