"""Checks an adapter_config.json: whatever changes the result in peft is obeyed, or the adapter is refused."""

import re
from collections.abc import Mapping
from typing import Any

HOW_TO_MERGE = (
    "To serve it, merge it into the model with peft's merge_and_unload(), and save that with save_pretrained."
)
_PEFT_TYPES = ("LORA", "TRAINABLE_TOKENS")
# These change no weights, so peft cannot merge them.
_SOFT_PROMPT_TYPES = ("PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING")
_OTHER_UNMERGEABLE_TYPES = ("MULTITASK_PROMPT_TUNING", "CPT", "CARTRIDGE", "ADAPTION_PROMPT", "POLY", "XLORA")

# This is the last version of peft whose options are all listed here.
_KNOWN_VERSION = (0, 22)
# These options must be off.
LACKING = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "megatron_config",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
# These are obeyed, matter only in training, or show in the tensors.
ACCEPTED = re.compile(
    r"task_type|peft_\w+|auto_mapping|base_model_name_or_path|revision|inference_mode|r|lora_alpha|lora_dropout|"
    r"(target|exclude)_modules|use_rslora|layers_(to_transform|pattern)|(rank|alpha)_pattern|megatron_core|bias|"
    r"(eva|loftq|corda|astra|lora_ga|runtime)_config|qalora_group_size|ensure_weight_tying|fan_in_fan_out|use_dora|"
    r"(target_)?modules_to_(save|tie)|(trainable_)?token_indices|init_(lora_)?weights|target_parameters"
)
# The other ways to start also change the base model's weights.
_PLAIN_STARTS = (None, False, True, "gaussian", "eva", "orthogonal", "mica", "nora")
# These are the endings of the parameters that target_parameters may name.
_OF_EXPERTS = ("gate_up_proj", "up_proj", "down_proj")
_OF_ROUTERS = ("gate.weight", "router.weight")
_LAYER_INDEX = re.compile(r"\.(\d+)\.")


def check_options(options: Mapping[str, Any]) -> None:
    """Refuses the options that we lack. As in peft, a key that is no option, such as a trainer's note, is ignored."""
    peft_type = options.get("peft_type")
    if peft_type not in _PEFT_TYPES:
        peft_type = getattr(peft_type, "value", peft_type)  # A config in memory has a member of an enum.
        raise ValueError(f"Its peft_type is {peft_type}; expected LORA. {_advice_on(peft_type)}")
    for name, value in options.items():
        if (name in LACKING and value) or (name == "init_lora_weights" and value not in _PLAIN_STARTS):
            raise ValueError(f"Its option {name}={value!r} is not supported. {HOW_TO_MERGE}")
        # peft brings in each new kind of LoRA with a switch or a nested config.
        may_be_new_kind = value and isinstance(value, bool | Mapping) and not ACCEPTED.fullmatch(name)
        if may_be_new_kind and peft_version(options) > _KNOWN_VERSION:
            raise ValueError(
                f"Its option {name}={value!r} is unknown, and may be new in peft {options['peft_version']}. "
                f"If it changes no result, delete it from adapter_config.json. {HOW_TO_MERGE}"
            )
    _check_parameters(options)


def _check_parameters(options: Mapping[str, Any]) -> None:
    parameters = options.get("target_parameters") or ()
    if not isinstance(parameters, list | tuple | set) or not all(isinstance(name, str) for name in parameters):
        raise ValueError(f"Its target_parameters must be a list of names, got {parameters!r:.100}.")
    for name in parameters:
        if not _matches(_OF_EXPERTS + _OF_ROUTERS, name):
            raise ValueError(
                f"Its target_parameters has {name}; only experts' matrices and routers are supported. {HOW_TO_MERGE}"
            )
    if parameters and options.get("use_dora"):
        raise ValueError("It sets both use_dora and target_parameters, which peft does not allow.")


def targets_parameter(options: Mapping[str, Any], parameter: str) -> bool:
    return _matches(options.get("target_parameters") or (), parameter)


def _advice_on(peft_type: Any) -> str:
    if peft_type in _SOFT_PROMPT_TYPES:
        return "It is a soft prompt: give its folder to load_soft_prompt, or name that in soft_prompts."
    if peft_type in _OTHER_UNMERGEABLE_TYPES:
        return "That method cannot be merged into a model either."
    return HOW_TO_MERGE


def check_targets(options: Mapping[str, Any], modules: set[str]) -> None:
    """Refuses LoRA on a module that the config leaves out, whose tensors peft would drop."""
    if options.get("ensure_weight_tying"):
        return  # peft itself adds the modules that are tied to a target.
    left_out = {module for module in modules if _leaves_out(options, module)}
    # A config that selects none of them spells the model's names as another version of transformers does.
    if left_out and left_out != modules:
        raise ValueError(f"It holds LoRA for {min(left_out)}, a module that its config leaves out.")


def _leaves_out(options: Mapping[str, Any], module: str) -> bool:
    parameters = _OF_EXPERTS if module.endswith(".experts") else ("weight",)
    if any(targets_parameter(options, f"{module}.{name}") for name in parameters):
        return False
    excluded = options.get("exclude_modules")
    if excluded and _matches(excluded, module):
        return True
    targets = options.get("target_modules")
    if not targets:
        return bool(options.get("target_parameters"))
    if "all-linear" in targets or module in targets:
        return False
    if not _matches(targets, module):
        return True
    layers = options.get("layers_to_transform")
    if isinstance(layers, int):
        layers = [layers]
    if not layers:
        return False
    return set(map(int, _LAYER_INDEX.findall(module))).isdisjoint(layers)


def _matches(pattern_or_names: Any, module: str) -> bool:
    if isinstance(pattern_or_names, str):
        return re.fullmatch(pattern_or_names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in pattern_or_names)


def peft_version(options: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns the major and the minor version of the peft that wrote the config, or nothing if it does not say."""
    numbers = re.findall(r"\d+", str(options.get("peft_version")))
    return tuple(map(int, numbers[:2]))
