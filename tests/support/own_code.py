"""One check of all that a user's own code can do, for engines that take long to start."""

import numpy as np

from tests.support.plain_loop import PlainLoop
from tests.support.reference import TOLERANCE, greedy
from tests.support.tiny_hooks import assert_same_records, with_arguments

IDS = list(range(3, 45))


def assert_own_code_matches_a_plain_loop(llm, reference):
    """The engine must have the tiny hooks."""
    first, second = 5 * reference.random_rows(2)
    steering = [{"layer": 1, "rows": first, "norm_match": True}, {"layer": 1, "rows": second, "mode": "project"}]
    hooks = {"bend": None, "clamp": 2, "think": None, "tilt": 0.8}
    parts = [IDS[:9], {"type": "latent", "steps": 2}]
    [prefix] = llm.encode_prefix(IDS[:37], use_tqdm=False)
    prompts = [{"prompt_parts": parts}, {"prompt_parts": [prefix, IDS[37:]]}]
    changed, prefixed = llm.generate(prompts, [greedy(steering=steering, hooks=hooks), greedy()], use_tqdm=False)
    reference.assert_same(prefixed, reference.embed(IDS))
    loop = PlainLoop(reference, steering, hooks=with_arguments(hooks)).feed(*parts)
    loop.assert_generates(changed.outputs[0], 8)
    assert_same_records(changed.outputs[0].hooks, loop.records(drawn=8), TOLERANCE)

    with llm.session(IDS) as session:
        session.select([0, 0])
        session.feed([7, first[None]])
        expected = [reference.logits(reference.rows(IDS, item))[-1] for item in ([7], first[None])]
        np.testing.assert_allclose(session.logits(), expected, 0, TOLERANCE)
        reference.assert_same(session.generate(greedy())[0], reference.embed([*IDS, 7]))
