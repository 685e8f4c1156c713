"""A setting means what was typed, or is refused: as a flag, in a config file, from Ray or as a keyword."""

import json
import platform
from types import SimpleNamespace

import numpy as np
import pytest
from platformdirs.macos import MacOS
from platformdirs.unix import Unix

from intarsia import LLM, SamplingParams
from intarsia.cli import main, parse_arguments, serving_options
from intarsia.ops import host
from intarsia.server.settings import Settings
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.config.speculative import SpeculativeConfig

# YAML 1.1 reads each of these as something else than text.
TEXTS = ["01234567", "1.10", "1.0e+10", "0x1F", "1_000", "no", "True", "12:30", "2024-01-02", ".inf", "="]


@pytest.fixture(autouse=True)
def no_key_in_the_environment(monkeypatch):
    monkeypatch.delenv("INTARSIA_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def from_yaml(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(text, "utf-8")
        return parse_arguments(["serve", "m", "--config", str(tmp_path / "c.yaml")])[1]

    return read


def from_flags(*words):
    return parse_arguments(["serve", "m", *words])[1]


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_as_it_was_typed(from_yaml, text):
    options = from_yaml(
        f"api-key: {text}\nrevision: {text}\nserved-model-name:\n- {text}\n- -dash\n"
        f"soft-prompts:\n  {text}: {text}\nlora-modules:\n- name: {text}\n  path: {text}\n"
        f"hf-overrides:\n  {text}: '{text}'\n"
    )
    assert options == {
        "model": "m",
        "api_key": [text],
        "revision": text,
        "served_model_name": [text, "-dash"],
        "soft_prompts": {text: text},
        "lora_modules": {text: text},
        "hf_overrides": {text: text},
    }
    assert type(options["revision"]) is type(options["soft_prompts"][text]) is str
    from_ray = serving_options({"model": "m", "api_key": text, "revision": text})
    assert from_ray == {"model": "m", "api_key": [text], "revision": text}
    assert from_flags("--lora-modules", f"a={text}")["lora_modules"] == {"a": text}
    assert from_flags("--soft-prompts.a", text)["soft_prompts"] == {"a": text}


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("seed: 010", "seed", 10),
        ("seed: 0x10", "seed", 16),
        ("max-model-len: 4_096", "max_model_len", 4096),
        ("kv-cache-memory-bytes: 4.1m", "kv_cache_memory_bytes", 4_100_000),
        ("kv-cache-memory-bytes: 512MB", "kv_cache_memory_bytes", 512_000_000),
        ("kv-cache-memory-bytes: 4GiB", "kv_cache_memory_bytes", 4 * 2**30),
        ("max-waiting-bytes: 1.5 Gi", "max_waiting_bytes", 3 * 2**29),
        ("api-key: k1 k2", "api_key", ["k1", "k2"]),
        ("allowed-media-domains: a.example  b.example", "allowed_media_domains", ["a.example", "b.example"]),
        ("""allowed-origins: '["a", "b"]'""", "allowed_origins", ["a", "b"]),
        ("lora-modules: a=x b=y", "lora_modules", {"a": "x", "b": "y"}),
        ("served-model-name: 'my model'", "served_model_name", ["my model"]),
        ("lora-modules: [a=my folder]", "lora_modules", {"a": "my folder"}),
        ("tokenizer: my folder", "tokenizer", "my folder"),
        ("chat-template: '{{ a }}\u00a0b' # \u201cso\u201d", "chat_template", "{{ a }}\u00a0b"),
        ("gpu-memory-utilization: .5", "gpu_memory_utilization", 0.5),
        ("enable-lora: Yes", "enable_lora", True),
        ("enable-lora: 'false'", "enable_lora", False),
        ("no-enable-prefix-caching: true", "enable_prefix_caching", False),
        ("hf-token: true", "hf_token", True),
        ("revision: 'null'", "revision", "null"),
        ("""hf-overrides: '{"a": 1}'""", "hf_overrides", {"a": 1}),
        (
            "hf-overrides: {a: 1e6, b: [no, 2, ~], c: 12:30}",
            "hf_overrides",
            {"a": 1e6, "b": [False, 2, None], "c": "12:30"},
        ),
        ("hf-overrides: {a: &x {b: 1}, c: {<<: *x}}", "hf_overrides", {"a": {"b": 1}, "c": {"b": 1}}),
    ],
)
def test_other_settings_get_their_options_types(from_yaml, text, name, expected):
    assert json.dumps(from_yaml(text)[name]) == json.dumps(expected)  # in which False is not 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-model-len: 12:30", "max_model_len must be an integer"),
        ("max-num-seqs: yes", "max_num_seqs must be an integer"),
        ("enable-lora: maybe", "enable-lora: expected true or false"),
        ("revision: [a, b]", "revision: expected one value"),
        ("chat-template: {a: b}", "chat-template: expected text"),
        ("port: http", "port: "),
        ("max-model-len: 8KB", "max_model_len must be an integer"),
        ("lora-modules: a=x\nlora-modules: b=y", "line 2 gives lora-modules a second time"),
        ("hf-overrides:\n  a: 1\n  a: 2", "line 3 gives a a second time"),
        ("max-model-len: 8\nmax_model_len: 9", "are the same setting"),
        ("enable-lora: yes\nno-enable-lora: yes", "are the same setting"),
        ("lora-modules: a=x a=y", "'a' is given twice"),
        ("api-key: k1, k2", "not with commas"),
        ("allowed-origins: a,b", "more than one value"),
        ("override-generation-config: {temperature:0}", "a colon and a space .* temperature:0"),
        ("seed: 1\nhost: a\nport:\u00a08000\ndtype: auto", "line 3 has a no-break space"),
        ("seed: 1\n\u200bport: 1", "line 2 has a zero width space"),
        ("api-key: \u201ckey\u201d", "line 1 has a left double quotation mark"),
        ("allowed-origins: *", r"If the \* is part of a value, put that value in quotes"),
        ("allowed-media-domains: [*.a.example]", r"If the \* is part"),
        ("api-keys:", "unknown: api-keys"),
        ("seed: 1\napi-key: ${NOT_SET}", "line 2 names the environment variable NOT_SET"),
        ("api-key: ${NOT_SET:-key}", "environment variable"),
        ("host: ''", "--host is empty"),
        ("tokenizer: ''", "tokenizer is empty"),
        ("uvicorn-log-level: loud", "expected one of critical"),
    ],
)
def test_a_setting_that_its_option_cannot_read_is_refused(from_yaml, text, message):
    with pytest.raises(ValueError, match=message):
        EngineConfig.from_arguments(**from_yaml(text))


def test_environment_variables_are_expanded_where_a_shell_would(from_yaml, monkeypatch):
    monkeypatch.setenv("VALUE", "0#$b")
    monkeypatch.setenv("SIZE", "8K")
    options = from_yaml(
        """api-key: $VALUE x${VALUE}y pa$Value\nmax-model-len: ${SIZE}\nlora-modules: a=$VALUE/b\n"""
        """hf-token: "${VALUE}"\nrevision: '${VALUE}'\nchat-template: |-\n  {{ a }} $VALUE"""
    )
    assert options == {
        "model": "m",
        "api_key": ["0#$b", "x0#$by", "pa$Value"],
        "max_model_len": 8192,
        "lora_modules": {"a": "0#$b/b"},
        "hf_token": "0#$b",
        "revision": "${VALUE}",
        "chat_template": "{{ a }} $VALUE",
    }


@pytest.mark.parametrize("value", ["", " ", "null"])
@pytest.mark.parametrize("text", ["ssl-certfile: ${E}", 'ssl-certfile: "$E"', "api-key: sk-$E"])
def test_an_empty_variable_is_refused(from_yaml, monkeypatch, text, value):
    monkeypatch.setenv("E", value)
    with pytest.raises(ValueError, match="variable E, which .* empty"):
        from_yaml(text)


@pytest.mark.parametrize(
    ("text", "keys"),
    [("${K}", ["a b"]), ("$K c $B", ["a b", "c", "d"]), ("sk-$K", ["sk-a b"]), ("$B,$B", ["d,d"]), ("[$B.x]", ["d.x"])],
)
def test_a_variable_is_expanded_within_its_word(from_yaml, monkeypatch, text, keys):
    monkeypatch.setenv("K", "a b")
    monkeypatch.setenv("B", "d")
    assert from_yaml(f"api-key: {text}")["api_key"] == keys


@pytest.mark.parametrize("text", ["In $USD: {{ '$A' }}", "US$D {% if a %}${b}{% endif %}", r"^A$|^\$USD\d+$"])
def test_a_template_or_a_regex_keeps_its_dollar_signs(from_yaml, text):
    assert from_yaml(f"chat-template: {json.dumps(text)}")["chat_template"] == text


def test_a_repeated_flag_loses_none_of_its_values(tmp_path):
    (tmp_path / "a").write_text("seed: 1\nport: 1")
    (tmp_path / "b").write_text("seed: 2")
    line = """--api-key a b --api-key c --lora-modules a=x --lora-modules b=y --hf-overrides {"a":1,"b":1}
        --hf-overrides {"b":2}"""
    assert from_flags(*line.split(), f"--config={tmp_path / 'a'}", f"--config={tmp_path / 'b'}") == {
        "model": "m",
        "api_key": ["a", "b", "c"],
        "lora_modules": {"a": "x", "b": "y"},
        "hf_overrides": {"a": 1, "b": 2},
        "seed": 2,
        "port": 1,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --model other", "Two models"),
        ("serve m --host=", "--host is empty"),
        ("serve m --revision=", "revision is empty"),
        ('serve m --hf-overrides {"a":1,"a":2}', "'a' is given twice"),
        ("serve m --hf-overrides.a 1 --hf-overrides.a.b 2", "has been given a value"),
        ("bench m --max-concurrency 0", "from 1 up"),
        ("serve m --limit-mm-per-prompt image=4", "expected JSON such as"),
        ("serve m --swap-space 4", "no longer an option.* kv_cache_memory_bytes"),
        ("serve m --task generate", "no longer an option.* runner"),
        ("serve m --disable-log-requests", "no longer an option.* --disable-uvicorn-access-log"),
    ],
)
def test_a_flag_that_cannot_be_obeyed_is_refused(line, message):
    with pytest.raises(SystemExit, match=message):
        main(line.split())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"disable_by_batch_size": 0}, "disable_by_batch_size must be an integer from 1 up"),
        ({"prompt_lookup_max": 0}, "prompt_lookup_max must be"),
        ({"prompt_lookup_min": False}, "prompt_lookup_min must be"),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 2}, "is above"),
        ({"method": None, "model": "ngram"}, 'use "method": "ngram"'),
        ({"method": "[ngram]"}, 'use "method": "ngram"'),
        ({"model": "a/draft"}, "takes no model"),
        ({"draft_width": 2}, "key 'draft_width' is not supported"),
        ({"method": "eagle"}, "method 'eagle' is not supported"),
        ({"method": "eagle3"}, "needs a model"),
        ({"method": "mtp", "prompt_lookup_max": 3}, "only for"),
        ({"rejection_sample_method": "synthetic"}, "must be standard"),
        ({"num_speculative_tokens_per_batch_size": [[4, 1, 3]]}, "first batch size, last batch size"),
    ],
)
def test_a_speculative_config_is_not_corrected_in_silence(given, message):
    with pytest.raises(ValueError, match=message):
        SpeculativeConfig.of({"method": "ngram", "num_speculative_tokens": 2} | given)


def test_switches_given_as_text():
    given = {"model": "m", "enable_lora": "True", "async_scheduling": "off", "no_enable_mm_embeds": "false"}
    assert serving_options(given) == {
        "model": "m",
        "enable_lora": True,
        "async_scheduling": False,
        "enable_mm_embeds": True,
    }
    assert from_flags("--mm-processor-kwargs.do_resize", "False")["mm_processor_kwargs"] == {"do_resize": False}


@pytest.mark.parametrize(
    "options",
    [
        {"enable_prefix_caching": "false"},
        {"max_num_seqs": True},
        {"gpu_memory_utilization": "0.5"},
        {"gpu_memory_utilization": True},
        {"revision": 1234567},
        {"tokenizer": 1.5},
        {"allowed_media_domains": ["a.example", 5]},
        {"limit_mm_per_prompt": {"image": True}},
    ],
    ids=str,
)
def test_a_keyword_of_the_wrong_type_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must "):
        EngineConfig.from_arguments(model="m", **options)


def test_keywords_that_can_mean_only_one_thing_are_taken():
    given = {"enable_lora": 1, "async_scheduling": np.False_, "gpu_memory_utilization": 1, "hf_token": False}
    assert vars(EngineConfig.from_arguments(model="m", **given)).items() >= given.items()


@pytest.mark.parametrize("blank", ["", "''", "' '", "null", "[]", "[key, '']", "[key, ~]", "#key"])
def test_a_blank_key_in_a_file_is_refused(from_yaml, blank):
    with pytest.raises(ValueError, match="api-key is empty"):
        Settings.take_from(from_yaml(f"api-key: {blank}"))


@pytest.mark.parametrize("blank", ["", " \t", None, [], [" "]])
def test_a_blank_key_from_ray_is_refused(blank):
    with pytest.raises(ValueError, match="api-key is empty"):
        Settings.take_from(serving_options({"model": "m", "api_key": blank}))


@pytest.mark.parametrize(("key", "fault"), [("", "is empty"), (" ", "is empty"), ("key\n", "begins or ends with")])
@pytest.mark.parametrize("variable", ["INTARSIA_API_KEY", "VLLM_API_KEY"])
def test_a_key_that_no_client_could_send_is_refused(monkeypatch, variable, key, fault):
    with pytest.raises(ValueError, match=f"--api-key {fault}"):
        Settings.take_from(from_flags("--api-key", key))
    assert Settings.take_from(from_flags()).api_key is None
    monkeypatch.setenv(variable, key)
    with pytest.raises(ValueError, match=f"{variable} {fault}"):
        Settings.take_from(from_flags())
    assert Settings.take_from(from_flags("--api-key", "own")).api_key == ["own"]
    monkeypatch.setenv(variable, "right")
    assert Settings.take_from(from_flags()).api_key == ["right"]


@pytest.mark.parametrize("key", ["${API_KEY}", "$API_KEY", "$(API_KEY)", "%API_KEY%"])
def test_a_variables_name_is_no_key(key):
    with pytest.raises(ValueError, match="a variable that nothing has expanded"):
        Settings.take_from(from_flags("--api-key", key))


def test_a_switch_in_the_environment_is_obeyed_or_refused(monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "yes")
    assert Settings.take_from(from_flags()).server_dev_mode
    assert not Settings.take_from(from_flags("--no-server-dev-mode")).server_dev_mode
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "ture")
    with pytest.raises(ValueError, match="VLLM_SERVER_DEV_MODE must be 1 or 0"):
        Settings.take_from(from_flags())


def test_a_model_in_memory_is_told_to_be_saved():
    with pytest.raises(ValueError, match="got SimpleNamespace.*save_pretrained"):
        LLM(SimpleNamespace())


@pytest.mark.parametrize("words", [["--enable-eplb"], ["--kv-sharing-fast-prefill"], ["--kv-transfer-config", "{}"]])
def test_an_option_of_vllm_that_we_lack_is_called_that(words):
    with pytest.raises(ValueError, match=f"{words[0][2:].replace('-', '_')}=.* lacks this feature of vLLM"):
        EngineConfig.from_arguments(**from_flags(*words))


def test_one_that_asks_for_nothing_is_accepted():
    options = EngineConfig.from_arguments(model="m", enable_sleep_mode=False, model_impl="auto", served_model_name="a")
    assert options == EngineConfig("m")


@pytest.mark.parametrize("words", [["serve", "m"], ["run-batch", "m"], ["compile", "m"], ["doctor"]])
def test_the_commands_refuse_windows_in_one_line(monkeypatch, words):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(SystemExit, match="On Windows, install it in WSL 2"):
        main(words)


@pytest.mark.parametrize(
    ("system", "xdg_folder", "expected"),
    [
        ("Linux", "", "/home/me/.cache/intarsia"),
        ("Linux", "relative", "/home/me/.cache/intarsia"),
        ("Linux", "/fast", "/fast/intarsia"),
        ("Darwin", "", "/home/me/Library/Caches/intarsia"),
        ("Darwin", "/fast", "/fast/intarsia"),
    ],
)
def test_the_default_cache_folder_is_the_users(monkeypatch, system, xdg_folder, expected):
    monkeypatch.setattr("platformdirs.PlatformDirs", {"Linux": Unix, "Darwin": MacOS}[system])
    monkeypatch.delenv("INTARSIA_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg_folder)
    assert str(host.cache_dir()) == expected


def test_a_text_is_no_sampling_switch():
    with pytest.raises(ValueError, match="skip_special_tokens must be True or False"):
        SamplingParams(skip_special_tokens="false")
