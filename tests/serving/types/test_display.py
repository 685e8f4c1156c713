"""What a notebook prints is short, and has what a reader looks for."""

import pickle

import numpy as np

from intarsia import BeamSearchParams, SamplingParams
from tests.support.reference import greedy
from tests.support.tiny import HIDDEN


def test_outputs_print_briefly_however_much_they_hold(llm):
    params = greedy(12, prompt_logprobs=5, return_hidden_states="all")
    outputs = llm.generate({"prompt_embeds": np.ones((30, HIDDEN))}, params)
    printed = str(outputs)
    assert len(printed) < 700 and repr(outputs[0].outputs[0].text) in printed
    for summary in ("prompt_token_ids=<30 positions>", "logprobs=<12 tokens>", f"array of shape (41, {HIDDEN})"):
        assert summary in printed
    many = list(outputs) * 24 + outputs
    assert len(str(many)) < 11 * len(printed) and str(many).endswith("and 15 more]")


def test_the_table_survives_slices_sums_and_pickles(llm):
    outputs = llm.generate(["first", "second"], greedy(1))
    assert "first" in outputs[:1]._repr_html_() and "second" not in outputs[:1]._repr_html_()
    assert (outputs + outputs)._repr_html_().count("second") == 2
    for same in (outputs.copy(), pickle.loads(pickle.dumps(outputs))):
        assert same._repr_html_() == outputs._repr_html_()
    assert outputs.__add__(["anything"])._repr_html_() is None and outputs[:0]._repr_html_() is None


def test_embeddings_and_beams_print_briefly_and_have_tables(llm):
    embeddings = llm.embed("hi")
    assert f"embedding=<{HIDDEN} numbers>" in repr(embeddings) and len(repr(embeddings)) < 200
    assert str(round(embeddings[0].outputs.embedding[0], 3)) in embeddings._repr_html_()
    beams = llm.beam_search("hi", BeamSearchParams(2, 3, ignore_eos=True))
    assert repr(beams).count("logprobs=<3 tokens>") == 2 and beams._repr_html_().count("<td") == 2 * 4


def test_sampling_params_print_only_what_was_set():
    assert repr(SamplingParams()) == "SamplingParams()"
    assert repr(SamplingParams(temperature=0, max_tokens=None)) == "SamplingParams(temperature=0.0, max_tokens=None)"
    steered = SamplingParams(steering=[{"layer": 1, "rows": np.ones((4, HIDDEN), np.float32)}])
    assert f"'rows': <float32 array of shape (4, {HIDDEN})>" in repr(steered)


def test_an_engine_prints_what_it_serves(llm, folder_of):
    assert repr(llm) == f"LLM(model='{folder_of('llama')}', dtype='float32', max_model_len=128, closed=False)"
