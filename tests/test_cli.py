import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from intarsia.cli import main, parse_arguments
from intarsia.commands import doctor
from intarsia.commands.listening import Address
from intarsia.compile_cache import events
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from tests.conftest import SMALL
from tests.support.serving import serve_in_thread

ROOT = Path(__file__).parents[1]


def test_a_vllm_command_line():
    line = """serve org/model --dtype half --max_model_len 8K --max-num-batched-tokens=1k -tp 1 --enforce-eager
        --no-enable-prefix-caching --enable-prompt-embeds --trust-remote-code --max-cpu-loras 4 --disable-log-stats
        --gpu-memory-utilization 0.8 --hf-overrides {"rope_theta":5} --block-size 32 --num-gpu-blocks-override 9"""
    assert EngineConfig.from_arguments(**parse_arguments(line.split())[1]) == EngineConfig(
        "org/model",
        dtype="half",
        max_model_len=8192,
        max_num_batched_tokens=1000,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.8,
        hf_overrides={"rope_theta": 5},
        block_size=32,
        num_gpu_blocks_override=9,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_the_config_file(tmp_path, encoding):
    text = """model: from/file\r
port: 9000
served_model_name: [a, b]
enable-prefix-caching: false
override-generation-config: {temperature: 0.5}
revision:
"""
    (tmp_path / "c.yaml").write_text(text, encoding)
    assert parse_arguments(["serve", "from/line", "--port", "1", "--config", str(tmp_path / "c.yaml")])[1] == {
        "model": "from/line",
        "port": 1,
        "served_model_name": ["a", "b"],
        "enable_prefix_caching": False,
        "override_generation_config": {"temperature": 0.5},
    }


@pytest.mark.parametrize("preset", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_presets_are_valid(preset):
    assert EngineConfig.from_arguments(**parse_arguments(["serve", "--config", str(preset)])[1]).model


@pytest.mark.parametrize(
    ("text", "message"),
    [("max-len: 3", "unknown.*max-len"), ("- a", "must map"), ("a: [", "not valid YAML"), (None, "No such file")],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        main(["serve", "m", "--config", str(tmp_path / "c.yaml")])


@pytest.mark.parametrize("words", ['={"image":2}', ".image 2", ".image=2"])
def test_vllms_spellings_of_a_mapping(words):
    assert parse_arguments(f"serve m --limit_mm_per_prompt{words}".split())[1]["limit_mm_per_prompt"] == {"image": 2}


def test_what_is_lacking_is_refused_by_name():
    with pytest.raises(SystemExit, match="quantization 'gguf' is not supported"):
        main(["serve", "m", "--quantization", "gguf"])


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(SystemExit, match="Choose another --host or --port"),
    ):
        main(["serve", "/no/such/model", "--port", str(taken.getsockname()[1])])


def test_a_server_that_is_still_starting_holds_its_port():
    with Address(port=0).bind() as first, pytest.raises(OSError, match="Cannot listen"):
        Address(port=first.getsockname()[1]).bind()


def test_the_command_leaves_an_installed_torch_alone(folder_of, tmp_path):
    script = "import sys; from intarsia.cli import main; main(); assert 'torch' not in sys.modules; import torch"
    command = [sys.executable, "-c", script, "convert", folder_of("llama"), tmp_path / "model"]
    assert "PyTorch" not in subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("words", [["--help"], ["serve", "--help"]], ids=" ".join)
def test_help_imports_no_large_package(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "intarsia", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert done.stdout.startswith("usage: intarsia") and "argparse" in imported
    large = {"fastapi", "huggingface_hub", "jax", "numpy", "pydantic", "starlette", "tokenizers", "transformers"}
    assert imported & large == set()


def test_a_switch_without_a_fixed_default_has_both_forms():
    for flag, value in (("--unroll-layers", True), ("--no-unroll-layers", False)):
        assert parse_arguments(["serve", "model", flag])[1]["unroll_layers"] is value


def test_every_option_is_documented():
    manual = (ROOT / "docs/flags.md").read_text().replace("[no-]", "").replace("-", "_")
    assert [option.name for option in fields(EngineConfig) if f"`__{option.name}`" not in manual] == []


def test_after_compile_a_start_compiles_nothing(start, folder_of):
    sizes = {"dtype": "float32", "max_num_batched_tokens": 1, "max_num_seqs": 1, "block_size": 7}
    main(["compile", str(folder_of("llama")), "--port", "1", *(f"--{name}={size}" for name, size in sizes.items())])
    before = events.compilations()
    start(**sizes)
    assert events.compilations() == before


@pytest.mark.slow
def test_doctor_checks_and_times_each_kernel_and_fails_on_a_wrong_one(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_SHAPES", doctor._SHAPES[:1])
    monkeypatch.setattr(doctor, "_CPU_SIZES", doctor._Sizes(256, 2, 64))
    main(["doctor"])
    report = capsys.readouterr().out
    assert "jaxlib" in report and report.count(" ok\n") == 5 and "cpu: decode" in report and "xla: matmul" in report
    monkeypatch.setattr(doctor.attention_check, "largest_error", lambda *_: 1.0)
    monkeypatch.setattr(doctor, "_time_attention", lambda *_: None)
    monkeypatch.setattr(doctor, "_time_matmul", lambda *_: None)
    with pytest.raises(SystemExit, match="FAILED"):
        main(["doctor"])


def test_doctor_fails_if_an_accelerator_gets_the_xla_back_end(monkeypatch, capsys):
    choose = doctor.choose_attention
    monkeypatch.setattr(doctor, "_describe_machine", lambda: "gpu")
    monkeypatch.setattr(doctor, "choose_attention", lambda _, **options: choose("xla", **options))
    monkeypatch.setattr(doctor, "_ACCELERATOR_SIZES", doctor._Sizes(16, 2, 16))
    monkeypatch.setattr(doctor, "_time_attention", lambda *_: None)
    monkeypatch.setattr(doctor, "_time_matmul", lambda *_: None)
    with pytest.raises(SystemExit, match="this GPU got the slower xla back end"):
        main(["doctor"])
    assert "Back end: xla" in capsys.readouterr().out


def test_doctor_passes_a_t4_and_times_it_in_float16(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_describe_machine", lambda: "gpu")
    monkeypatch.setattr(doctor.GpuChip, "of", lambda device=None: doctor.GpuChip("7.5"))
    monkeypatch.setattr(doctor, "_ACCELERATOR_SIZES", doctor._Sizes(16, 2, 16))
    types = []
    monkeypatch.setattr(doctor, "_time_attention", lambda kernel, *_: types.append(kernel.cache_dtype))
    monkeypatch.setattr(doctor, "_time_matmul", lambda _kernel, _shape, stored, *_: types.append(stored))
    main(["doctor"])
    assert "before Ampere" in capsys.readouterr().out and types == ["float16", "float16"]


def test_named_paths_in_each_spelling(tmp_path):
    (tmp_path / "c.yaml").write_text("soft-prompts: {a: /x}\nlora-modules:\n- {name: b, path: /y}\n- c=/z=1")
    assert parse_arguments(["serve", "m", "--config", str(tmp_path / "c.yaml")])[1] == {
        "model": "m",
        "soft_prompts": {"a": "/x"},
        "lora_modules": {"b": "/y", "c": "/z=1"},
    }


def test_bench_offline_beside_transformers_and_against_a_url(llm, folder_of, capsys):
    flags = [f"--{name}={value}" for name, value in SMALL.items() if name != "use_tqdm_on_load"]
    work = [
        "bench",
        str(folder_of("llama")),
        "--num-prompts=6",
        "--max-concurrency=4",
        "--input-len=9",
        "--output-len=5",
    ]
    main([*work, *flags, "--load-format=dummy", "--peer"])
    report = capsys.readouterr().out
    assert all(text in report for text in ("30 tokens in", "between tokens", "of that roofline", "transformers: "))
    with serve_in_thread(llm._service, Settings(["tiny"], ["key"])) as url:
        main([*work, "--rows", "--url", url, "--api-key", "key"])
        assert "9 rows in" in (report := capsys.readouterr().out) and "30 tokens in" in report
        with pytest.raises(SystemExit, match="answered 401"):
            main([*work, "--url", url])
