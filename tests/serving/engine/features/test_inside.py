"""Steering, hooks, KV prefixes, latent parts, soft steps, positions, attention and layers, against a plain loop."""

import jax
import numpy as np
import pytest

from intarsia import InputError, SamplingParams
from intarsia.compile_cache import events
from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, assert_logprobs, first_logprobs, greedy
from tests.support.tiny_hooks import HOOKS, assert_same_records, with_arguments

HIDDEN = 48
ROW = np.zeros(HIDDEN, np.float32)


def draw_steering(random, reference, layers):
    strong = 5 * reference.random_rows(3, seed=1)
    everywhere = {"layer": 1, "rows": strong[0], "scale": -0.5}
    at_some = {"layer": 1, "rows": strong, "positions": [2, -1, 12]}
    elsewhere = {"layer": layers - 1, "rows": strong[1], "positions": [6, 6]}
    ablated = {"layer": 1, "rows": strong[2], "mode": "project"}
    patched = {"layer": 1, "rows": strong[:2], "positions": [6, -2], "mode": "set", "norm_match": True}
    late = {"layer": -1, "rows": strong[1], "start": "generated", "norm_match": True, "scale": 0.5}
    choices = [
        None,
        None,
        [everywhere],
        [at_some],
        [everywhere, at_some, elsewhere],
        [ablated, late],
        [patched, ablated],
    ]
    return choices[random.integers(len(choices))]


def draw_case(random, reference, limits, attending):
    """Few distinct values, so that prompts share their beginnings and differ in one thing."""
    layers = limits.layers
    rows = reference.random_rows(6)
    placed = {"type": "prompt_embeds", "data": rows, "position_ids": [9, 9, 20, 7, 8, 11]}
    middle = [rows, placed, {"type": "latent", "steps": 2}][random.integers(3)]
    parts = [[5, 6, 7, 8, 9], middle, [3, 4], {"type": "latent", "steps": int(random.choice([0, 0, 1]))}]
    if not limits.prefix_refusal and random.random() < 0.3:
        keys, values = np.random.default_rng(0).normal(size=(2, *limits.prefix_shape[:2], 6, limits.prefix_shape[2]))
        parts.insert(0, {"type": "kv_prefix", "keys": keys.astype(np.float32), "values": values.astype(np.float32)})
    steering = draw_steering(random, reference, layers)
    hooks = {"bend": {"start": int(random.choice([0, 9]))}, "clamp": 2, "think": None, "tilt": 0.8}
    hooks = {name: args for name, args in hooks.items() if random.random() < 0.25}
    is_changed = steering or hooks
    tapped = [None, [0, -1], [layers - 1, 0, 0]][random.integers(3)]
    params = greedy(
        14,
        steering=steering,
        hooks=hooks,
        soft_steps=0 if "tilt" in hooks else random.choice([0, 0, 2]),
        soft_top_k=random.choice([3, 10]),
        return_attention=[None, *attending][random.integers(1 + len(attending))],
        return_hidden_states=tapped and random.choice(["all", "last", "mean"]),
        hidden_states_layer=tapped and [layer for layer in tapped if not is_changed or layer <= 0],
        prompt_logprobs=[None, None, 1][random.integers(3)],
    )
    return parts, params


def assert_as_in_a_plain_loop(reference, parts, params, output, attending):
    [choice] = output.outputs
    loop = PlainLoop(reference, params.steering, len(output.prompt_token_ids), with_arguments(params.hooks))
    assert len(loop.feed(*parts)) == len(output.prompt_token_ids)
    if params.return_attention is None:
        assert choice.attention is None
    else:
        expected = loop.attention(attending.index(params.return_attention))
        np.testing.assert_allclose(choice.attention, expected, 0, TOLERANCE, strict=True)
    if params.prompt_logprobs:
        marker = output.prompt_token_ids.index(3)  # which may follow latent steps
        assert_logprobs(output.prompt_logprobs[marker], loop.logprobs()[marker - 1 - loop.start])

    loop.soft_steps(params.soft_steps, params.soft_top_k, 1).assert_generates(choice, params.max_tokens)
    # safetensors saves an array's memory as it lies.
    assert all(array.flags.c_contiguous for array in jax.tree.leaves([choice.hidden_states, choice.attention]))
    made = {name: records for name, records in (choice.hooks or {}).items() if len(records)}
    assert_same_records(made, loop.records(drawn=params.max_tokens), TOLERANCE)
    if params.return_hidden_states:
        states = loop.states()[params.hidden_states_layer]
        expected = {"all": states, "last": states[:, -1], "mean": states.mean(1)}[params.return_hidden_states]
        np.testing.assert_allclose(choice.hidden_states, expected, 0, TOLERANCE, strict=True)


def check_any_mix(llm, reference, count=24):
    limits = llm._service.limits
    attending = [layer for layer, heads in enumerate(limits.heads_by_layer) if heads]
    random = np.random.default_rng(0)
    cases = [draw_case(random, reference, limits, attending) for _ in range(count)]
    cases += [case for case in cases[:6] for _ in range(2)]  # Even a small cache has hits for these.
    before = events.compilations()
    outputs = llm.generate([{"prompt_parts": parts} for parts, _ in cases], [params for _, params in cases])
    assert events.compilations() == before
    for (parts, params), output in zip(cases, outputs, strict=True):
        assert_as_in_a_plain_loop(reference, parts, params, output, attending)


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3.5-moe", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt-oss", "gemma2"))],
)
def test_any_mix_across_chunks_cache_hits_and_preemption(cramped_of, reference_of, family):
    llm = cramped_of(family)
    check_any_mix(llm, reference_of(family))
    statistics = llm._service.statistics()
    assert statistics["preemptions"] > 0 and statistics["cached_tokens"] > 0


@pytest.mark.slow
def test_on_two_shards_with_unrolled_layers_and_little_room(start, reference):
    options = {"max_hidden_states_layers": 2, "max_steering_rows": 6, "hooks": HOOKS}
    check_any_mix(start(tensor_parallel_size=2, unroll_layers=True, attention_backend="xla", **options), reference)


def test_whatever_changes_a_result_is_in_its_key(llm, reference):
    rows = reference.random_rows(9)
    strong = 5 * rows[0]

    def case(middle=rows, **options):
        return {"prompt_parts": [[1, 2], middle, [3] * 6]}, greedy(1, **options)

    def placed(positions):
        return {"type": "prompt_embeds", "data": rows, "position_ids": positions}

    cases = [
        case(),
        *(case(steering=[{"layer": layer, "rows": strong}]) for layer in (0, 1)),
        case(steering=[{"layer": 1, "rows": strong, "scale": 2}]),
        *(case(steering=[{"layer": 1, "rows": strong, "positions": [at]}]) for at in (4, 5)),
        *(case(placed(positions)) for positions in (np.arange(9), np.arange(9)[::-1], np.full(9, 8))),
    ]
    outputs = [llm.generate(*one)[0] for one in cases]
    again = [llm.generate(*one)[0] for one in cases]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 0, 4, 4, 0, 0, 0]
    assert {output.num_cached_tokens for output in again} == {16}
    firsts = np.array([first_logprobs(output) for output in outputs])
    assert (np.abs(firsts[:, None] - firsts).max(2) + np.eye(len(cases))).min() > 2 * TOLERANCE
    assert llm.generate(*case(placed(np.arange(2, 11))))[0].num_cached_tokens == 16  # those that it has anyway


def test_steering_entries_act_in_their_order(llm, reference):
    """Any list of them, with their overlaps, against one forward hook for each."""
    random = np.random.default_rng(0)
    rows = 5 * reference.random_rows(4)
    places = [{}, {"start": 3}, {"start": -2}, {"start": "generated"}, {"positions": [1, 7]}, {"positions": [-1]}]
    kinds = [{}, {}, {"mode": "project"}, {"mode": "set"}, {"norm_match": True}, {"mode": "set", "norm_match": True}]

    def draw_entry():
        entry = {"layer": int(random.choice([1, 1, 1, 3])), "rows": rows[random.integers(4)]}
        return entry | {"scale": random.choice([1, 0.4])} | random.choice(places) | random.choice(kinds)

    ids = [5, 6, 7, 8, 9, 10]
    steerings = [[draw_entry() for _ in range(random.integers(1, 7))] for _ in range(40)]
    outputs = llm.generate([ids] * len(steerings), [greedy(4, steering=one) for one in steerings])
    for steering, output in zip(steerings, outputs, strict=True):
        PlainLoop(reference, steering, len(ids)).feed(ids).assert_generates(output.outputs[0], 4)


def test_steering_from_a_start_shares_the_pages_before_it(llm):
    ids = list(range(3, 20))
    llm.generate(ids, greedy(1))
    for start, cached in [("generated", 16), (9, 8), (0, 0)]:
        steering = [{"layer": 1, "rows": ROW + 1, "mode": "project", "start": start}]
        assert llm.generate(ids, greedy(1, steering=steering))[0].num_cached_tokens == cached


def test_the_state_before_the_final_norm(llm, reference):
    params = greedy(1, return_hidden_states="all", hidden_states_layer=["before_norm", -1])
    [output] = llm.generate([4, 5, 6], params)
    loop = PlainLoop(reference).feed([4, 5, 6])
    after = loop.states()[-1]
    np.testing.assert_allclose(output.outputs[0].hidden_states, [loop.before_norm, after], 0, TOLERANCE)


def test_a_hit_reaches_past_latent_steps(llm):
    parts = [[1, 2, 3], {"type": "latent", "steps": 6}, [4] * 5]
    first, second = (llm.generate({"prompt_parts": parts}, greedy())[0] for _ in range(2))
    assert second.num_cached_tokens == 12 and second.outputs[0].token_ids == first.outputs[0].token_ids


def test_soft_steps_use_the_requests_temperature(llm, reference):
    for temperature in (0.5, 2):
        [output] = llm.generate([1, 2, 3], greedy(4, soft_steps=7, soft_top_k=128, temperature=temperature, top_k=1))
        PlainLoop(reference).feed([1, 2, 3]).soft_steps(7, 128, temperature).assert_generates(output.outputs[0], 4)


def test_positions_on_three_axes_and_beside_a_mask(cramped_of, reference_of):
    reference = reference_of("qwen3.5-moe")
    rows = reference.rows([7, 8], reference.random_rows(3))
    positions = np.array([[4, 4, 4, 4, 4], [4, 30, 5, 5, 6], [4, 5, 4, 5, 9]])
    mask = {"prompt_token_ids": [7, 8, 0, 0, 0], "prompt_is_token_ids": [True, True, False, False, False]}
    for more in ({}, mask):
        [output] = cramped_of("qwen3.5-moe").generate(
            {"prompt_embeds": rows, "position_ids": positions} | more, greedy()
        )
        loop = PlainLoop(reference).feed({"type": "prompt_embeds", "data": rows, "position_ids": positions})
        loop.assert_generates(output.outputs[0], 8)


def test_the_output_ends_where_the_models_positions_do(llm):
    last = llm._service.limits.max_positions - 1
    [output] = llm.generate({"prompt_embeds": ROW[None], "position_ids": [last - 2]}, greedy())
    assert len(output.outputs[0].token_ids) == 3


def test_attention_over_more_keys_than_one_call_takes(llm, reference, monkeypatch):
    from intarsia.serving.worker.features import attention

    ids = list(range(3, 120))
    monkeypatch.setattr(attention, "_KEYS_PER_CALL", 32)
    llm.generate(ids, greedy(1))
    device = llm._service.engine.core.device
    [name] = (name for name in device.resident.programs if name.startswith("key_products"))
    program = device.resident.programs[name]

    def smaller(*arguments):
        products, sinks = program(*arguments[:-1], np.resize(arguments[-1], 256))
        return np.asarray(products)[:32], sinks

    monkeypatch.setitem(device.resident.programs, name, smaller)
    [output] = llm.generate(ids, greedy(1, return_attention=-1))
    assert output.num_cached_tokens == 116
    np.testing.assert_allclose(output.outputs[0].attention, PlainLoop(reference).feed(ids).attention(-1), 0, 1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steering": {"layer": 0, "rows": ROW}}, "list of dicts"),
        ({"steering": [{"layer": 0, "row": ROW}]}, "must have a layer and rows"),
        ({"steering": [{"layer": 4, "rows": ROW}]}, r"steering\[0\].layer is 4; expected 0 to 3"),
        ({"steering": [{"layer": 0, "rows": ROW, "mode": "ablate"}]}, "mode must be one of add, set, project"),
        ({"steering": [{"layer": 0, "rows": ROW, "mode": "project"}]}, "a row of zeros"),
        ({"steering": [{"layer": 0, "rows": ROW, "norm_match": 1}]}, "True or False"),
        ({"steering": [{"layer": 0, "rows": ROW, "start": "prompt"}]}, "a position or 'generated'"),
        ({"steering": [{"layer": 0, "rows": ROW, "start": -4}]}, "start must be from -3 to 127"),
        ({"steering": [{"layer": 0, "rows": ROW, "start": 1, "positions": [1]}]}, "single row without positions"),
        ({"steering": [{"layer": 0, "rows": ROW, "mode": "set", "positions": [2, -1]}]}, "a position twice"),
        ({"steering": [{"layer": 0, "rows": ROW + 1, "mode": "project"}] * 9}, "max_steering_turns is 8"),
        ({"steering": [{"layer": 0, "rows": ROW[1:]}]}, r"expected floats of \(48,\)"),
        ({"steering": [{"layer": 0, "rows": ROW + np.nan}]}, "NaN"),
        ({"steering": [{"layer": 0, "rows": ROW + 1e30, "scale": 1e30}]}, "too large for float32"),
        ({"steering": [{"layer": 0, "rows": ROW, "scale": np.nan}]}, "finite number"),
        ({"steering": [{"layer": 0, "rows": [ROW] * 2}]}, "2 rows for a prompt of 3"),
        ({"steering": [{"layer": 0, "rows": [ROW] * 2, "positions": [1, 2, 3]}]}, "2 rows for 3 positions"),
        ({"steering": [{"layer": 0, "rows": ROW, "positions": [19]}]}, "from -3 to 18"),
        ({"steering": [{"layer": 0, "rows": ROW, "positions": [0] * 5000}]}, "max_steering_rows is 4096"),
        ({"return_attention": True}, "a layer's index"),
        ({"return_attention": 3}, "expected 0 to 2"),
        ({"return_hidden_states": "all", "hidden_states_layer": []}, "at least one"),
        ({"return_hidden_states": "all", "hidden_states_layer": [0, 4]}, "expected 0 to 3"),
        ({"soft_steps": 100, "latent_steps": 100}, "soft_steps is 100, but the prompt leaves room for 24"),
        ({"soft_top_k": 129}, "from 1 to 128"),
    ],
)
def test_bad_options(llm, options, message):
    with pytest.raises(InputError, match=message):
        llm.generate([1, 2, 3], SamplingParams(**options))


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_parts": [{"type": "latent", "steps": 1}, [1]]}, "needs a token or a row before it"),
        ({"prompt_parts": [[1], {"type": "latent", "steps": -1}]}, "steps must be an integer"),
        ({"prompt_parts": [{"type": "text", "text": "a", "position_ids": [1]}]}, "only prompt_embeds take"),
        ({"prompt": "a", "position_ids": [1]}, "beside prompt_embeds"),
        ({"prompt_embeds": [ROW], "position_ids": [1, 2]}, r"expected integers of \(1,\)"),
        ({"prompt_embeds": [ROW], "position_ids": [-1]}, "from 0 to 127"),
        ({"prompt_embeds": [ROW], "position_ids": [[1], [2], [3]]}, "have only one"),
        ({"prompt_parts": [{"type": "prompt_embeds", "data": [ROW], "position_ids": [127]}, [1]]}, "goes past 127"),
    ],
)
def test_bad_prompts(llm, prompt, message):
    with pytest.raises(InputError, match=message):
        llm.generate(prompt)


def test_a_recurrent_layer_has_no_attention(cramped_of):
    with pytest.raises(InputError, match="no attention; these have: 2"):
        cramped_of("qwen3.5-moe").generate([1], SamplingParams(return_attention=0))
