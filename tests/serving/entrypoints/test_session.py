"""Sessions, against plain loops over transformers."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from intarsia import InputError, LoRARequest, SamplingParams
from intarsia.compile_cache import events
from intarsia.serving.entrypoints import session as session_module
from tests.support import tiny
from tests.support.adapted import save_adapter
from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, Reference, assert_complete, greedy
from tests.support.serving import slowed, wait_for, wait_until_nothing_is_held
from tests.support.speculation import ngram_drafts
from tests.support.tiny_hooks import BEND, HOOKS, SHAKE, THINK, TILT, assert_same_records, with_arguments
from tests.support.tiny_vision import picture

IDS = list(range(3, 20))


def assert_stands_as(session, loops):
    assert session.lengths == list(map(len, loops))
    hidden = np.array([loop.states()[-1, -1] for loop in loops])
    np.testing.assert_allclose(session.hidden, hidden, 0, TOLERANCE, strict=True)
    logits = np.array([loop.logits()[-1] for loop in loops])
    np.testing.assert_allclose(session.logits(), logits, 0, TOLERANCE, strict=True)


def check_random_walk(llm, reference, steps=9, most_sequences=6, lora_request=None, **options):
    """It has more sequences than the engine has slots, and a batch of other requests runs beside it."""
    random = np.random.default_rng(0)
    prompts = [[IDS[:3], reference.random_rows(6)], [IDS], [IDS[:1]]]
    hooks = with_arguments(options.get("hooks"))
    loops = [PlainLoop(reference, options.get("steering"), len(reference.rows(*one)), hooks) for one in prompts]
    loops = [loop.feed(*parts) for loop, parts in zip(loops, prompts, strict=True)]
    compilations = events.compilations()
    session = llm.session([{"prompt_parts": parts} for parts in prompts], lora_request=lora_request, **options)
    with session, ThreadPoolExecutor(1) as pool:
        beside = pool.submit(llm.generate, [IDS[:5], IDS[5:]] * 3, greedy(20), lora_request=lora_request)
        for step in range(steps):
            items = []
            for loop, hidden in zip(loops, session.hidden, strict=True):
                choices = [None, 7, [8, 9, 10], 0.3 * hidden[None], {"type": "latent", "steps": 2}]
                items.append(choices[random.integers(len(choices))])
                loop.feed(*{type(None): [], int: [[7]]}.get(type(items[-1]), [items[-1]]))
            session.feed(items)
            if step % 2:
                indices = random.integers(len(loops), size=random.integers(2, most_sequences + 1))
                session.select(indices)
                loops = [loops[index].fork() for index in indices]
            assert_stands_as(session, loops)
        for records, loop in zip(session.hooks, loops, strict=True):
            assert_same_records({name: one for name, one in records.items() if len(one)}, loop.records(), TOLERANCE)
        for output, loop in zip(session.generate(greedy(5)), loops, strict=True):
            loop.fork().assert_generates(output.outputs[0], 5)
        assert_stands_as(session, loops)
        for output in beside.result():
            reference.assert_same(output, reference.embed(output.prompt_token_ids), 20)
    assert events.compilations() == compilations
    wait_until_nothing_is_held(llm)


@pytest.mark.parametrize("family", tiny.quick_and_slow(["llama", "qwen3.5-moe"], ["gemma2"]))
def test_any_walk_in_a_cramped_engine(cramped_of, reference_of, family):
    check_random_walk(cramped_of(family), reference_of(family))


def test_with_steering_and_hooks(hooked, reference):
    row = 5 * reference.random_rows(1)[0]
    steering = [{"layer": 1, "rows": row, "start": "generated"}, {"layer": 2, "rows": row, "mode": "project"}]
    check_random_walk(hooked, reference, steering=steering, hooks={"bend": None, "think": 0.2, "tilt": 0.7})


@pytest.mark.slow
def test_with_an_adapter_on_two_shards_and_no_prefix_cache(start, folder_of, tmp_path):
    adapted = save_adapter(folder_of("llama"), tmp_path, peft.LoraConfig(r=2, target_modules="all-linear"))
    ngram = ngram_drafts(3)
    options = {"tensor_parallel_size": 2, "enable_prefix_caching": False, "speculative_config": ngram}
    llm = start(enable_lora=True, max_lora_rank=2, hooks=HOOKS, **options)
    check_random_walk(llm, adapted, lora_request=LoRARequest("mine", 1, str(tmp_path)), hooks={"bend": None})


@pytest.fixture
def computed(llm, monkeypatch):
    """How many positions each step has computed."""
    device = llm._service.engine.core.device
    forward = device.forward
    counts = []
    monkeypatch.setattr(device, "forward", lambda step: counts.append(step.sequences["tokens"].sum()) or forward(step))
    return counts


def test_nothing_is_computed_twice_and_forks_share_their_full_pages(llm, reference, computed):
    manager = llm._service.engine.core.manager
    with llm.session(IDS[:14]) as session:
        session.select([0, 0, 0])
        session.feed(np.array([5, 6, 7]))
        pages = [manager.cache.pages_of(slot) for slot in manager.retained.values()]
        assert len(pages) == 3 and len({page for own in pages for page in own}) == 3 + 3
        session.select([2])
        [output] = session.generate(greedy(1))
        session.feed([8])
        assert computed == [14, 3, 1]
        assert_stands_as(session, [PlainLoop(reference).feed(IDS[:14], [7, 8])])
    reference.assert_same(output, reference.embed([*IDS[:14], 7]), 1)


def test_sampling_goes_on_as_from_a_prompt(llm):
    params = SamplingParams(n=3, seed=4, max_tokens=12, presence_penalty=1, repetition_penalty=2, bad_words=["a"])
    with llm.session(IDS[:5]) as session:
        session.feed([IDS[5:]])
        [output] = session.generate(params)
        [scored] = session.generate(greedy(1, prompt_logprobs=0))
    [expected] = llm.generate(IDS, params)
    assert output.prompt_token_ids == IDS and len(scored.prompt_logprobs) == len(IDS)
    assert [one.token_ids for one in output.outputs] == [one.token_ids for one in expected.outputs]


def test_chosen_layers_text_tensors_masks_and_a_kv_prefix(llm, reference):
    [prefix] = llm.encode_prefix(IDS[:6])
    rows = reference.random_rows(4).reshape(2, 2, -1)
    with llm.session([{"prompt_parts": [prefix, IDS[6:8]]}, IDS[:8]], hidden_states_layer=[1, -1]) as session:
        session.feed(["ab", "ab"])
        session.feed(torch.tensor(rows))
        session.feed(torch.tensor([[5], [5]]))
        text = llm.get_tokenizer().encode("ab", add_special_tokens=False)
        expected = np.stack(
            [PlainLoop(reference).feed(IDS[:8], text, own, [5]).states()[[1, -1], -1] for own in rows], 1
        )
        np.testing.assert_allclose(session.hidden, expected, 0, TOLERANCE, strict=True)
        session.select(torch.tensor([False, True]))
        np.testing.assert_allclose(session.hidden, expected[:, 1:], 0, TOLERANCE, strict=True)
        session.select([])
        assert session.hidden.shape == (2, 0, 48) and session.logits().shape == (0, 300) and session.generate() == []
        wait_until_nothing_is_held(llm)


def test_forks_draw_their_own_noise_and_keep_it_when_computed_again(hooked, reference):
    with hooked.session(IDS[:5], hooks=["shake"], seed=1) as session:
        session.select([0] * 6)  # These are more than the slots.
        for _ in range(3):
            session.feed([7] * 6)
        noise = np.array([records["shake"] for records in session.hooks])
        assert [len(np.unique(noise[:, position], axis=0)) for position in range(8)] == [1] * 5 + [6] * 3
        replayed = [replace(SHAKE, weights=own, function=lambda noise, x, at: x + noise[at.position]) for own in noise]
        assert_stands_as(session, [PlainLoop(reference, hooks=[hook]).feed(IDS[:5], [7] * 3) for hook in replayed])


def test_a_sequence_that_overflows_undoes_the_whole_step(hooked, reference):
    with hooked.session([IDS, IDS[:3]], hooks={"think": np.inf}) as session:
        with pytest.raises(InputError, match=r"Sequence 1: .*hooks are: think"):
            session.feed([5, {"type": "latent", "steps": 1}])
        session.feed([6, 6])
        assert_stands_as(session, [PlainLoop(reference).feed(ids, [6]) for ids in (IDS, IDS[:3])])


def test_it_follows_an_update_of_the_weights(llm, folder_of, reference):
    new = Reference(folder_of("llama"))
    tiny.randomised(new.model)
    with llm.session([IDS, IDS[:2]], hidden_states_layer=-1) as session:
        llm.update_weights(new.model)
        try:
            assert_stands_as(session, [PlainLoop(new).feed(ids) for ids in (IDS, IDS[:2])])
        finally:
            llm.update_weights(folder_of("llama"))
        session.feed([7, None])
        assert_stands_as(session, [PlainLoop(reference).feed(ids) for ids in ([*IDS, 7], IDS[:2])])


def test_records_follow_the_model_but_hooks_keep_their_weights(hooked, folder_of, reference):
    new = Reference(folder_of("llama"))
    tiny.randomised(new.model)
    with hooked.session(IDS, hooks=["bend", "tilt"]) as session, ThreadPoolExecutor(1) as pool:
        try:
            hooked.update_weights(new.model)
            hooked.update_weights(-TILT.weights, hook="tilt")
            loop = PlainLoop(new, hooks=[BEND, TILT]).feed(IDS)
            assert_same_records(session.hooks[0]["bend"], loop.records()["bend"], TOLERANCE)
            with slowed(hooked):
                beside = pool.submit(hooked.generate, IDS, greedy(30, hooks=["tilt"]))
                wait_for(lambda: hooked._service.statistics()["running"])
                assert_stands_as(session, [loop])
                assert not beside.done()
                [output] = beside.result()
        finally:
            hooked.update_weights(folder_of("llama"))
            hooked.update_weights(TILT.weights, hook="tilt")
    PlainLoop(new, hooks=[replace(TILT, weights=-TILT.weights)]).feed(IDS).assert_generates(output.outputs[0], 30)


def test_latent_steps_one_at_a_time_stay_one_span(hooked, reference):
    step = {"type": "latent", "steps": 1}
    with hooked.session(IDS[:3], hooks=["think"]) as session:
        for _ in range(9):
            session.feed([step])
        assert len(session._sequences[0].prompt.spans) == 1
        assert_stands_as(session, [PlainLoop(reference, hooks=[THINK]).feed(IDS[:3], step | {"steps": 9})])


@pytest.mark.slow
def test_a_picture_or_its_rows_as_an_item(vision_of):
    llm, _ = vision_of("qwen3-vl")
    image = picture(50, 23)
    [expected] = llm.generate({"prompt_parts": [IDS, image, [7]]}, greedy())
    with llm.session([IDS] * 2) as session:
        session.feed([image, *llm.encode_images(image)])
        session.feed([7, 7])
        session.feed(["", None])
        for output in session.generate(greedy()):
            assert_complete(output.outputs[0], 8)
            assert output.outputs[0].logprobs == expected.outputs[0].logprobs


def test_closing_dropping_and_interrupting_give_all_back(llm, reference, monkeypatch):
    session = llm.session([IDS, IDS[:3]])
    assert llm._service.statistics()["cache_usage"] > 0
    del session
    gc.collect()
    wait_until_nothing_is_held(llm)

    def interrupted(engine, requests):
        engine.add_requests(requests)
        raise KeyboardInterrupt

    session = llm.session([IDS, IDS[:3]])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(session_module, "_run_to_end", interrupted)
        session.feed([IDS, reference.random_rows(40)])
    wait_until_nothing_is_held(llm)
    session.feed([5, 6])
    assert_stands_as(session, [PlainLoop(reference).feed(ids) for ids in ([*IDS, 5], [*IDS[:3], 6])])

    session.close()
    wait_until_nothing_is_held(llm)
    with pytest.raises(ValueError, match="has been closed"):
        session.feed([5, 6])


@pytest.mark.parametrize(
    ("call", "given", "message"),
    [
        ("feed", [1], "1 items for 2 sequences"),
        ("feed", "ab", "a list with an item for each"),
        ("feed", [1, 300], r"items\[1\]"),
        ("feed", [1, np.ones((2, 47))], r"items\[1\].*48"),
        ("feed", [1, np.full((1, 48), np.nan)], "NaN"),
        ("feed", [[1] * 111, 1], "128 long"),
        ("select", [2], "below 2"),
        ("select", [0.5], "integers"),
        ("generate", SamplingParams(hooks=["bend"]), "keeps the hooks"),
    ],
)
def test_a_bad_call_leaves_the_sequences_as_they_were(llm, reference, call, given, message):
    with llm.session([IDS, IDS[:3]]) as session:
        with pytest.raises(InputError, match=message):
            getattr(session, call)(given)
        session.feed([5, None])
        assert_stands_as(session, [PlainLoop(reference).feed(ids) for ids in ([*IDS, 5], IDS[:3])])
    wait_until_nothing_is_held(llm)
