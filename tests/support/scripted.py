"""Has any model write a given text, so that the parsers and routes behind it meet a known output."""

import json


def saying(llm, text):
    """Returns the fields of a request whose grammar allows only this text."""
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode(text, add_special_tokens=False)
    fields = {"structured_outputs": {"grammar": "start: " + " ".join(f"<[{token}]>" for token in ids)}}
    if (think := tokenizer.get_added_vocab().get("<think>")) is not None:  # No grammar binds the reasoning.
        fields["logit_bias"] = {think: -100}
    return fields


def hermes_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
