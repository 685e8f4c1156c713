"""What is particular to hooks. `test_inside.py` mixes them with the other features."""

import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch

from intarsia import BeamSearchParams, Hook, InputError, SamplingParams, StreamingInput
from intarsia.compile_cache import events
from intarsia.model.config.hf_config import read_config
from intarsia.model.loading.checkpoint import Checkpoint
from intarsia.serving.worker.traced_hook import load_hooks
from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, first_logprobs, greedy
from tests.support.serving import answers_of, slowed, wait_for
from tests.support.speculation import ngram_drafts
from tests.support.tiny_hooks import BEND, CLAMP, SHAKE, THINK, TILT, assert_same_records, with_arguments

IDS = list(range(3, 20))
OTHER_WEIGHTS = {name: -2 * weight for name, weight in BEND.weights.items()}


@pytest.fixture(scope="module")
def spec(folder_of):
    checkpoint = Checkpoint(str(folder_of("llama")), None)
    return read_config(checkpoint.small_files(), {}, checkpoint.links)[1]


def assert_as_with(reference, hooks, output, parts=(IDS,), count=8):
    [choice] = output.outputs
    loop = PlainLoop(reference, hooks=hooks).feed(*parts)
    loop.assert_generates(choice, count)
    assert_same_records(choice.hooks, loop.records(drawn=count), TOLERANCE)


def test_a_request_without_hooks_gets_the_bits_of_an_engine_without_them(hooked, llm):
    params = greedy(return_hidden_states="all")
    [expected] = llm.generate(IDS[:6], params)[0].outputs
    beside = greedy(hooks=["bend", "clamp", "tilt", "shake"])
    [found] = hooked.generate([IDS[:6]] * 2, [params, beside])[0].outputs
    assert found.hooks is None and found.logprobs == expected.logprobs
    np.testing.assert_array_equal(found.hidden_states, expected.hidden_states)


def test_names_arguments_and_weights_are_in_a_pages_key(hooked):
    cases = [None, {"clamp": 1}, {"clamp": 0.5}, {"clamp": 1, "bend": None}]
    prompt = {"prompt_parts": [IDS[:5], {"type": "latent", "steps": 1}, IDS[5:]]}

    def cached(hooks):
        return hooked.generate(prompt, greedy(1, hooks=hooks))[0].num_cached_tokens

    assert list(map(cached, cases)) == [0, 0, 0, 0]
    # The last one records, and so must compute every position.
    assert list(map(cached, cases)) == [16, 16, 16, 0]
    assert cached(["clamp"]) == cached({"clamp": np.float64(1)}) == cached(["tilt"]) == 16
    assert cached(["think"]) == 4


def test_latent_parts_name_their_hook(hooked, reference):
    parts = [IDS[:3], {"type": "latent", "steps": 3, "hook": "think"}, IDS[:2], {"type": "latent", "steps": 2}, [7]]
    for hooks, args in [(None, THINK.args), ({"think": 2}, 2)]:
        [output] = hooked.generate({"prompt_parts": parts}, greedy(hooks=hooks))
        bare = parts[3] | {"hook": "none of them"}
        assert_as_with(reference, [replace(THINK, args=args)], output, [*parts[:3], bare, [7]])
    [output] = hooked.generate(IDS, greedy(latent_steps=3, hooks=["think"]))
    assert_as_with(reference, [THINK], output, [IDS, {"type": "latent", "steps": 3}])


def test_weights_change_while_serving(hooked, reference, tmp_path):
    safetensors.numpy.save_file(BEND.weights, tmp_path / "first.safetensors")
    compilations = events.compilations()
    running = []
    thread = threading.Thread(target=lambda: running.extend(hooked.generate(IDS, greedy(20, hooks=["bend"]))))
    with slowed(hooked):
        thread.start()
        wait_for(lambda: hooked._service.statistics()["running"])
        hooked.update_weights({name: torch.tensor(weight) for name, weight in OTHER_WEIGHTS.items()}, hook="bend")
        [later] = hooked.generate(IDS, greedy(hooks=["bend"]))
        thread.join()
    hooked.update_weights(tmp_path / "first.safetensors", hook="bend")
    [restored] = hooked.generate(IDS, greedy(hooks=["bend"]))
    assert events.compilations() == compilations
    assert_as_with(reference, [BEND], running[0], count=20)
    assert_as_with(reference, [replace(BEND, weights=OTHER_WEIGHTS)], later)
    assert_as_with(reference, [BEND], restored)


def test_new_weights_meet_no_page_of_the_old(start, reference):
    shift = Hook(name="shift", at=1, function=lambda weights, x, at: x + weights, weights=np.ones(48, np.float32))
    llm = start(hooks=[shift])
    for weights, cached in [(shift.weights, 0), (2 * shift.weights, 0), (shift.weights, 16)]:
        llm.update_weights(weights, hook="shift")
        [output] = llm.generate(IDS, greedy(hooks=["shift"]))
        assert output.num_cached_tokens == cached
        assert_as_with(reference, [replace(shift, weights=weights)], output)

    # The cache on disk has this hook's programs, under the same name and shapes.
    changed = replace(shift, function=lambda weights, x, at: x - weights)
    assert_as_with(reference, [changed], start(hooks=[changed]).generate(IDS, greedy(hooks=["shift"]))[0])


@pytest.mark.parametrize(
    ("source", "hook", "message"),
    [
        (OTHER_WEIGHTS, "bent", "no hook of this engine; these are: bend, clamp"),
        ({"down": OTHER_WEIGHTS["down"]}, "bend", "have down; expected down, up"),
        (OTHER_WEIGHTS | {"up": np.ones((48, 5))}, "bend", "up"),
        (OTHER_WEIGHTS | {"up": np.full((5, 48), np.nan)}, "bend", "up"),
        ("missing.safetensors", "bend", "missing.safetensors"),
    ],
)
def test_a_bad_update_leaves_the_old_weights(hooked, reference, source, hook, message):
    with pytest.raises(InputError, match=message):
        hooked.update_weights(source, hook=hook)
    assert_as_with(reference, [BEND], hooked.generate(IDS, greedy(hooks=["bend"]))[0])


def test_whatever_a_function_depends_on_keys_its_programs(spec):
    def scaled_by(factor):
        return repr(load_hooks([Hook(name="scale", at=1, function=lambda weights, x, at: x * factor)], spec))

    long = np.ones(48, np.float32)
    keys = [scaled_by(2), scaled_by(3), scaled_by(long), scaled_by(np.concatenate([long[1:], [2]], dtype=np.float32))]
    assert len(set(keys)) == len(keys) and scaled_by(2) == keys[0]


def test_only_a_hook_that_reads_its_key_is_random(spec):
    hooks = [replace(hook, function=jax.jit(hook.function)) for hook in (CLAMP, SHAKE)]
    assert [hook.is_random for hook in load_hooks(hooks, spec)] == [False, True]


@pytest.mark.slow
def test_a_loop_a_mask_noise_on_the_logits_and_two_latent_hooks(start, reference):
    def shrink(weights, x, at):
        return jax.lax.while_loop(lambda x: jnp.linalg.norm(x) >= at.args, lambda x: 0.9 * x, x)

    def gumbel(mask, x, at):
        return x + mask + 50 * jax.random.gumbel(at.key, x.shape)

    mask = np.where(np.arange(300) < 200, 0, -np.inf)
    looping = Hook(name="shrink", at=1, function=shrink, args=np.float32(3))
    noisy = Hook(name="gumbel", at="logits", function=gumbel, weights=mask)
    llm = start(hooks=[looping, noisy, THINK, replace(THINK, name="other")])
    plain, shrunk = llm.generate([IDS] * 2, [greedy(), greedy(hooks=["shrink"])])
    assert_as_with(reference, [], plain)
    assert_as_with(reference, [looping], shrunk)

    [expected] = llm.generate(IDS, SamplingParams(n=4, seed=1, max_tokens=1, hooks=["gumbel"]))
    with llm.session(IDS, hooks={"gumbel": None, "think": 1, "other": 2}) as session:
        [found] = session.generate(SamplingParams(n=4, seed=1, max_tokens=1))
        assert [one.token_ids for one in found.outputs] == [one.token_ids for one in expected.outputs]
        session.feed([{"type": "latent", "steps": 1, "hook": "other"}])
        with pytest.raises(InputError, match="each part must name its own"):
            session.feed([{"type": "latent", "steps": 1}])
        with pytest.raises(InputError, match="soft_steps cannot be used"):
            session.generate(SamplingParams(soft_steps=1))
        session.select([0] * 4)
        tokens = session.logits().argmax(1)
        assert len(set(tokens)) > 2 and tokens.max() < 200


def test_keys_come_from_the_seed_and_the_position(hooked, reference):
    def noise_of(output):
        return output.outputs[0].hooks["shake"]

    [alone] = hooked.generate(IDS, greedy(20, hooks=["shake"], seed=1))
    preemptions = hooked._service.statistics()["preemptions"]
    together = hooked.generate([IDS] * 4, [greedy(20, hooks=["shake"], seed=seed) for seed in (0, 2, 3, 1)])
    assert hooked._service.statistics()["preemptions"] > preemptions
    np.testing.assert_array_equal(noise_of(together[-1]), noise_of(alone))
    all_noise = np.concatenate(list(map(noise_of, together)))
    assert len(np.unique(all_noise, axis=0)) == 4 * 36 and 0.9 < all_noise.std() < 1.1
    for output in together:
        replayed = replace(SHAKE, weights=noise_of(output), function=lambda noise, x, at: x + noise[at.position])
        PlainLoop(reference, hooks=[replayed]).feed(IDS).assert_generates(output.outputs[0], 20)


@pytest.mark.parametrize("hooks", [{"bend": {"scale": np.inf}}, {"tilt": np.inf}, {"think": np.inf}])
def test_nan_ends_only_its_own_request(hooked, reference, hooks):
    all_params = [greedy(), greedy(hooks=hooks, latent_steps=1), greedy(hooks=dict.fromkeys(hooks), latent_steps=1)]
    before, failed, after = hooked.generate([IDS[:5]] * 3, all_params)
    [name] = hooks
    assert failed.outputs[0].finish_reason == "error" and name in failed.outputs[0].stop_reason
    assert_as_with(reference, [], before, [IDS[:5]])
    assert_as_with(reference, with_arguments({name: None}), after, [IDS[:5], {"type": "latent", "steps": 1}])


def test_each_sample_beams_and_a_stream(hooked, reference):
    [output] = hooked.generate(IDS, SamplingParams(n=3, max_tokens=5, ignore_eos=True, hooks=["bend", "tilt"]))
    for choice in output.outputs:
        loop = PlainLoop(reference, hooks=[BEND, TILT]).feed(IDS, choice.token_ids[:-1])
        assert_same_records(choice.hooks, loop.records(drawn=5), TOLERANCE)

    [found] = hooked.beam_search(IDS, BeamSearchParams(2, 4, ignore_eos=True, hooks=["clamp"]))
    expected = PlainLoop(reference, hooks=[CLAMP]).feed(IDS).beam_search(2, 4)
    assert [beam.tokens[len(IDS) :] for beam in found.sequences] == [tokens for tokens, _ in expected]

    pieces = [StreamingInput({"prompt_token_ids": ids}) for ids in (IDS[:6], IDS[6:])]
    first, second = (answer.outputs[0] for answer in answers_of(hooked, pieces, greedy(3, hooks=["bend"])))
    loop = PlainLoop(reference, hooks=[BEND]).feed(IDS[:6], first.token_ids[:-1], IDS[6:])
    loop.assert_generates(replace(second, token_ids=second.token_ids[3:], logprobs=second.logprobs[3:]), 3)
    features = np.concatenate([answer.hooks["bend"]["features"] for answer in (first, second)])
    np.testing.assert_allclose(features, loop.records()["bend"]["features"], 0, TOLERANCE)


@pytest.mark.slow
def test_a_hook_may_rule_tokens_out_and_drafts_stay_right(start, reference):
    def few(weights, x, at):
        return jnp.where(jnp.arange(len(x)) < at.args, x, -jnp.inf)

    ngram = ngram_drafts(3, prompt_lookup_max=3)
    llm = start(hooks=[CLAMP, Hook(name="few", at="logits", function=few, args=3)], speculative_config=ngram)
    [output] = llm.generate(IDS, SamplingParams(max_tokens=30, logprobs=5, hooks=["few"]))
    assert set(output.outputs[0].token_ids) <= {0, 1, 2}
    assert np.exp(first_logprobs(output)).sum() == pytest.approx(1, abs=1e-5)
    assert llm.generate(IDS, greedy(hooks={"few": 0}))[0].outputs[0].finish_reason == "error"

    [output] = llm.generate([4, 5, 6, 4, 5], greedy(40, logprobs=None, hooks=["clamp"], allowed_token_ids=[4, 5]))
    tokens = output.outputs[0].token_ids
    logits = PlainLoop(reference, hooks=[CLAMP]).feed([4, 5, 6, 4, 5], tokens[:-1]).logits()
    assert tokens == (4 + logits[-40:, 4:6].argmax(1)).tolist()
    assert llm._service.statistics()["accepted_draft_tokens"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"function": lambda weights, x, at: x if x[0] > 0 else -x}, "'bend' cannot be loaded: .*boolean"),
        ({"function": lambda weights, x, at: np.tanh(np.asarray(x))}, "'bend' cannot be loaded: .*numpy"),
        ({"function": lambda weights, x, at: x[1:]}, r"'bend' cannot be loaded: .*returns \(47,\)"),
        ({"function": lambda weights, x, at: None}, "'bend' cannot be loaded: .*returns NoneType"),
        ({"function": lambda x: x}, "'bend' cannot be loaded: .*positional argument"),
        ({"function": lambda weights, x, at: (x, jax.debug.print("{}", x))}, "'bend' .*calls back into Python"),
        ({"function": lambda weights, x, at: (x, jax.tree_util.Partial(abs, x))}, "'bend' .*dicts, lists and tuples"),
        ({"weights": "bend.safetensors"}, "'bend' cannot be loaded: .*a text or a path"),
        ({"weights": jax.random.key(0)}, "'bend' cannot be loaded: .*draw from at.key"),
        ({"at": 4}, "'bend' cannot be loaded: .*expected a layer from 0 to 3"),
        ({"at": "attention"}, "'bend' cannot be loaded: .*'latent' or 'logits'"),
        ({"args": {"scale": "large"}}, "'bend' cannot be loaded: .*numbers and arrays"),
        ({"name": "a b"}, "needs a name of letters"),
        ({"name": "clamp"}, "Two of the hooks have the name 'clamp'"),
    ],
)
def test_a_bad_hook_is_refused_by_name(spec, changes, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        load_hooks([CLAMP, replace(BEND, **changes)], spec)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hooks": "clamp"}, "or list names"),
        ({"hooks": {"clam": 1}}, "no hook of this engine"),
        ({"hooks": {"clamp": [1, 2]}}, r"expected float32 of \(\)"),
        ({"hooks": {"clamp": "lambda x: x"}}, "clamp"),
        ({"hooks": {"clamp": abs}}, "clamp"),
        ({"hooks": {"clamp": np.nan}}, "NaN"),
        ({"hooks": {"clamp": False}}, "Leave a hook out to switch it off"),
        ({"hooks": {"bend": 1}}, "a dict with any of these keys: scale, start"),
        ({"hooks": {"bend": {"size": 1}}}, "a dict with any of these keys"),
        ({"hooks": {"bend": {"start": 1.5}}}, "int32 cannot hold"),
        ({"hooks": {"shake": 1}}, "takes no arguments"),
        ({"hooks": ["tilt"], "soft_steps": 1}, "soft_steps cannot be used with 'tilt'"),
    ],
)
def test_bad_arguments(hooked, options, message):
    with pytest.raises(InputError, match=message):
        hooked.generate(IDS, SamplingParams(**options))


def test_a_latent_part_refuses_a_hook_of_a_layer(hooked):
    with pytest.raises(InputError, match="'bend', which is not at 'latent'"):
        hooked.generate({"prompt_parts": [IDS, {"type": "latent", "steps": 1, "hook": "bend"}]})
