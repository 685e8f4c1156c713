"""Says what becomes of each field of OpenAI, vLLM and transformers that a route's own class does not declare."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from intarsia.server.http.json_parser import PAIR_FIELDS
from intarsia.serving.inputs.params import generate_options
from intarsia.serving.types.sampling_params import CONNECTOR_ARGS

# Such fields would change the result, and so cannot be ignored. Each maps to its neutral values: those that ask for
# nothing, and are let through. Null is always neutral.
Refused = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class FieldRules:
    """Classifies the fields of one kind of object in a request. A field that is in none of the three is unknown."""

    accepted: Set[str]  # These are supported or harmless.
    refused: Refused = field(default_factory=dict)
    # These fields hold an object or a list of objects, and map to the rules for those.
    nested: Mapping[str, "FieldRules"] = field(default_factory=dict)


# These are other libraries' names for our fields. They work on any route that has our field.
RENAMED = generate_options.RENAMED | {"use_activation": "normalize"}

_CONNECTORS: Refused = dict.fromkeys(CONNECTOR_ARGS, ({},))

# These are refused on every route.
UNSUPPORTED: Refused = {
    **generate_options.LACKING,
    # These are OpenAI's.
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "audio": (),
    "modalities": (["text"], []),
    "moderation": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    # These are vLLM's.
    **_CONNECTORS,
    "repetition_detection": ({},),
    "watermarking": (False,),
    "logits_processors": ([],),
    "structural_tag": (),
    "guided_decoding": (),
    "guided_json": ("",),
    "guided_regex": ("",),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    "guided_whitespace_pattern": ("",),
    "documents": ([],),
    "trace_decode_token_ids": (),
    "prompt_logprob_token_ids": (),
    "routed_experts_prompt_start": (0,),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_assistant_tokens_mask": (False,),
    "return_weight_versions": (False,),
    # vLLM has these for pooling.
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "task": ("embed",),
    "activation": (True,),
    "softmax": (True,),
    # These arguments of the Python API cannot be sent over HTTP.
    "detokenize": (True,),
    "output_kind": (),
    "sampling_params": ({},),
    "lora_request": (),
    "multi_modal_data": ({},),
    "multi_modal_uuids": ({},),
    "tokenization_kwargs": ({},),
    "extra_body": ({},),
}

# These are supported on the routes that declare them, and refused on the others.
ROUTE_SPECIFIC: Refused = {
    "prompt": ("",),
    "input": ("",),
    "tokens": (),
    "prompt_embeds": ([],),
    "prompt_parts": ([],),
    "prompt_token_ids": (),
    "prompt_is_token_ids": (),
    "messages": ([],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "reasoning_effort": (),
    "chat_template": ("",),
    "chat_template_kwargs": ({},),
    "part_separator": ("",),
    "add_generation_prompt": (False,),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
    "truncate_prompt_tokens": (),
    "top_logprobs": (0,),
    "return_hidden_states": (False,),
    "hidden_states_layer": (-1,),
    "latent_steps": (0,),
    "soft_steps": (0,),
    "steering": ([],),
    "hooks": ({}, []),
    "return_attention": (),
    "use_beam_search": (False,),
    "return_token_strs": (False,),
    "pooling": (),
    "prompt_name": (),
    "normalize": (False,),
    "use_activation": (False,),
    "dimensions": (),
    "encoding_format": ("float",),
    "step_tag_id": (),
}

# These are refused by the route for transcriptions, which alone has them.
NOT_IN_TRANSCRIPTS: Refused = dict.fromkeys(
    ("timestamp_granularities", "include", "to_language", "known_speaker_names", "known_speaker_references"), ()
)

# These are accepted and ignored on every route, since they do not change the result.
HARMLESS = {
    *generate_options.HARMLESS,
    # These are labels, and hints for billing, storage, caches and speed.
    "user",
    "request_id",
    "session_id",
    "safety_identifier",
    "metadata",
    "store",
    "service_tier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "stream_interval",
    "return_mm_kwargs",
    # These only qualify a field that is refused wherever it is not supported.
    "truncation_side",
    "soft_top_k",
    "parallel_tool_calls",
    "include_reasoning",
}

# These are harmless on a route that generates nothing, so that a chat's body can be sent to /tokenize as it is.
GENERATION_ONLY = {
    *generate_options.RENAMED,
    "n",
    "priority",
    "best_of",
    "max_tokens",
    "max_completion_tokens",
    "min_tokens",
    "thinking_token_budget",
    "do_sample",
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "response_format",
    "structured_outputs",
    "tool_choice",
    "logprobs",
    "top_logprobs",
    "prompt_logprobs",
    "logprob_token_ids",
    "echo",
    "stream",
    "stream_options",
    "return_token_ids",
    "return_tokens_as_token_ids",
}

# This says what to send in place of a refused field.
ALTERNATIVES = {
    **dict.fromkeys(("activation", "softmax"), "use_activation"),
    "max_length": "max_tokens",
    "min_length": "min_tokens",
    "eos_token_id": "stop_token_ids",
    "bad_words_ids": "bad_words",
    "suppress_tokens": "logit_bias",
    "input_ids": "prompt",
    "inputs": "prompt",
    "inputs_embeds": "prompt_embeds",
    "output_hidden_states": "return_hidden_states",
    "output_scores": "logprobs",
    "output_logits": "logprobs",
    "output_attentions": "return_attention",
    "num_beams": "use_beam_search and n",
    "functions": "tools",
    "guided_decoding": "structured_outputs",
    "guided_json": "structured_outputs.json",
    "guided_regex": "structured_outputs.regex",
    "guided_choice": "structured_outputs.choice",
    "guided_grammar": "structured_outputs.grammar",
    "guided_whitespace_pattern": "structured_outputs.whitespace_pattern",
    "lora_request": "model",
}

_CACHE_HINTS = {"cache_control", "prompt_cache_breakpoint"}
_PART = FieldRules(
    accepted={
        "type",
        "text",
        "refusal",
        "token_ids",
        "data",
        "name",
        "image_embeds",
        "video_embeds",
        "audio_embeds",
        "uuid",
        "position_ids",
        "steps",
        "hook",
        "keys",
        "values",
        *_CACHE_HINTS,
    },
    refused={"file": ()},
    nested={
        "image_url": FieldRules({"url", "detail"}),  # The processor decides a picture's size, whatever `detail` says.
        "video_url": FieldRules({"url"}),
        "audio_url": FieldRules({"url"}),
        "input_audio": FieldRules({"data", "format"}),
    },
)
_MESSAGE = FieldRules(
    accepted={
        "role",
        "name",
        "tool_calls",
        "tool_call_id",
        "reasoning",
        "reasoning_content",
        # These two come along when a client sends one of our messages back.
        "annotations",
        "parsed",
        *_CACHE_HINTS,
    },
    refused={"audio": (), "function_call": (), "refusal": ("",)},
    nested={"content": _PART},
)
_NOT_DEFERRED: Refused = {"defer_loading": (False,)}
_TOOL = FieldRules(
    accepted={"type", *_CACHE_HINTS},
    refused={**_NOT_DEFERRED, "custom": (), "allowed_tools": ()},
    nested={"function": FieldRules({"name", "description", "parameters", "strict"}, refused=_NOT_DEFERRED)},
)

# These rules apply inside the fields that hold objects, on the routes that declare those fields.
NESTED = {
    "messages": _MESSAGE,
    "prompt_parts": _PART,
    **dict.fromkeys(PAIR_FIELDS, FieldRules(set(), nested={"content": _PART})),
    "tools": _TOOL,
    "tool_choice": _TOOL,
    "stream_options": FieldRules({"include_usage", "continuous_usage_stats", "include_obfuscation"}),
    "response_format": FieldRules(
        accepted={"type"},
        refused={"schema": (), "structures": (), "triggers": (), "format": ()},
        nested={"json_schema": FieldRules({"name", "description", "schema", "strict"})},
    ),
}

# Every route takes these nested objects. vLLM hands them to its connectors and plug-ins, and we have neither.
EXTENSIONS = dict.fromkeys(("vllm_xargs", "extra_args"), FieldRules(accepted=set(), refused=_CONNECTORS))
