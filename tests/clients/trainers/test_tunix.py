"""Tunix's models and its GRPO learner. Tunix is imported late, so that the tests collect without it."""

import importlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import transformers
from flax import nnx
from jax.sharding import Mesh

from intarsia.model.loading.checkpoint import Checkpoint
from tests.conftest import SMALL
from tests.serving.updates.test_device_updates import only_single_numbers_reach_the_host
from tests.support import tiny
from tests.support.buckets import one_bucket
from tests.support.reference import REAL_MODEL, TOLERANCE

pytestmark = pytest.mark.clients

PROMPTS = ["Hello", "A longer one"]
LORA_ALPHA = 6.0
ON_DEVICE = {"attention_backend": "xla"}
_THETA = 1_000_000  # Tunix's Llama 3 and Qwen3 use this base whatever their config says.
_ROPE = {"rope_type": "default", "rope_theta": float(_THETA)}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# Each has transformers' config and its options, and Tunix's package, class and options.
FAMILIES = {
    "llama3": (transformers.LlamaConfig, {}, "llama3", "Llama3", {}),
    "qwen2": (transformers.Qwen2Config, {}, "qwen2", "Qwen2", {}),
    "qwen3": (transformers.Qwen3Config, {"tie_word_embeddings": True}, "qwen3", "Qwen3", {"use_tied_embedding": True}),
    "qwen3-moe": (
        transformers.Qwen3MoeConfig,
        _EXPERTS | {"moe_intermediate_size": 80, "norm_topk_prob": True},
        "qwen3",
        "Qwen3",
        _EXPERTS,
    ),
}


def mesh_of(devices):
    return Mesh(np.array(devices).reshape(1, -1), ("fsdp", "tp"))


def checkpoint_and_actor(family, folder, mesh):
    """The two have the same architecture, and different random weights."""
    config_type, options, package, name, actor_options = FAMILIES[family]
    config = config_type(**tiny.SHAPE, head_dim=12, rms_norm_eps=1e-6, rope_parameters=dict(_ROPE), **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    models = importlib.import_module(f"tunix.models.{package}.model")
    sizes = {"num_layers": 3, "vocab_size": tiny.VOCAB, "embed_dim": tiny.HIDDEN, "hidden_dim": 80}
    heads = {"num_heads": 4, "head_dim": 12, "num_kv_heads": 2}
    actor_config = models.ModelConfig(**sizes, **heads, rope_theta=_THETA, norm_eps=1e-6, **actor_options)
    with jax.set_mesh(mesh):
        actor = getattr(models, name)(actor_config, rngs=nnx.Rngs(0))
    randomise(actor, nnx.Param, seed=0)
    return actor


def randomise(actor, kind, seed):
    random = np.random.default_rng(seed)

    def drawn(path, array):
        centre = 1.0 if "norm" in jax.tree_util.keystr(path) else 0.0
        return jax.device_put(random.normal(centre, 0.15, array.shape).astype(array.dtype), array.sharding)

    nnx.update(actor, jax.tree.map_with_path(drawn, nnx.state(actor, kind)))


def with_lora(actor, mesh):
    import qwix

    provider = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=LORA_ALPHA)
    with jax.set_mesh(mesh):
        return qwix.apply_lora_to_model(actor, provider, **actor.get_model_input(), rngs=nnx.Rngs(1))


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, pad_token="<tool_call>")


def config_of(**options):
    from tunix.rl.rollout.base_rollout import RolloutConfig

    return RolloutConfig(**{"max_prompt_length": 16, "max_tokens_to_generate": 6, "temperature": 0.7} | options)


def rollout_of(actor, folder, mesh, **options):
    from intarsia.tunix import IntarsiaRollout

    with one_bucket(), jax.set_mesh(mesh):
        return IntarsiaRollout(actor, tokenizer_of(folder), mesh, config_of(), model=folder, **SMALL | options)


def assert_samples_from(actor, mesh, rollout):
    from tunix.rl.common import compute_per_token_logps

    config = config_of(seed=jax.random.key(3))
    with jax.set_mesh(mesh):
        output = rollout.generate(PROMPTS, config)
        prompts, tokens = output.left_padded_prompt_tokens, np.stack(output.tokens)
        score = partial(compute_per_token_logps, *nnx.split(actor), prompts, tokens, rollout.pad_id(), rollout.eos_id())
        np.testing.assert_allclose(np.stack(output.logprobs), score(temperature=config.temperature), 0, TOLERANCE)
        np.testing.assert_allclose(rollout.get_per_token_logps(prompts, tokens), score(), 0, TOLERANCE)


@pytest.mark.parametrize(
    ("family", "devices", "options"),
    [("llama3", 1, {}), ("qwen2", 1, ON_DEVICE), ("qwen3", 2, ON_DEVICE), ("qwen3-moe", 1, ON_DEVICE)],
)
def test_the_engine_has_the_actors_logprobs_at_the_start_and_after_an_update(tmp_path, family, devices, options):
    mesh = mesh_of(jax.devices()[:devices])
    actor = checkpoint_and_actor(family, tmp_path, mesh)
    rollout = rollout_of(actor, tmp_path, mesh, **options)
    assert_samples_from(actor, mesh, rollout)
    randomise(actor, nnx.Param, seed=1)
    with pytest.raises(AssertionError):
        assert_samples_from(actor, mesh, rollout)
    if options:
        with only_single_numbers_reach_the_host():
            rollout.update_params(nnx.state(actor, nnx.Param))
    else:
        rollout.update_params(nnx.state(actor, nnx.Param))
    assert_samples_from(actor, mesh, rollout)


def test_the_real_smollm2_has_the_actors_logprobs_once_the_engine_has_tunixs_rope():
    from tunix.models.llama3 import model, params

    from intarsia.tunix import IntarsiaRollout

    folder = Checkpoint(REAL_MODEL).small_files()
    sizes = {"num_layers": 30, "vocab_size": 49152, "embed_dim": 576, "hidden_dim": 1536}
    heads = {"num_heads": 9, "head_dim": 64, "num_kv_heads": 3}
    config = model.ModelConfig(**sizes, **heads, rope_theta=100_000, norm_eps=1e-5, weight_tying=True)
    mesh = mesh_of(jax.devices()[:1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with one_bucket(), jax.set_mesh(mesh):
        actor = params.create_model_from_safe_tensors(str(folder), config, mesh, jnp.float32)
        start = partial(IntarsiaRollout, actor, tokenizer, mesh, config_of(), model=REAL_MODEL, **SMALL | ON_DEVICE)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            assert_samples_from(actor, mesh, start())
        assert_samples_from(actor, mesh, start(hf_overrides={"rope_parameters": _ROPE}))


def test_greedy_rollouts_are_those_of_tunixs_own_sampler_and_seeds_do_not_repeat(tmp_path):
    from tunix.rl.rollout.base_rollout import CacheConfig
    from tunix.rl.rollout.vanilla_rollout import VanillaRollout

    mesh = mesh_of(jax.devices()[:1])
    actor = checkpoint_and_actor("qwen3", tmp_path, mesh)
    ours = rollout_of(actor, tmp_path, mesh, **ON_DEVICE)
    with jax.set_mesh(mesh):
        own = VanillaRollout(actor, tokenizer_of(tmp_path), CacheConfig(32, 3, 2, 12))
        expected = own.generate(PROMPTS, config_of(top_p=None))
    found = ours.generate(PROMPTS, config_of(temperature=0, top_p=None))
    np.testing.assert_array_equal(found.left_padded_prompt_tokens, expected.left_padded_prompt_tokens)
    np.testing.assert_array_equal(found.tokens, expected.tokens)

    stop = int(found.tokens[0][0])
    assert ours.generate(PROMPTS[:1], config_of(temperature=0, eos_tokens=[stop])).tokens[0].tolist() == [stop]
    samples = [ours.generate(["Same"] * 2, config_of(seed=0, temperature=2)).tokens for _ in range(2)]
    assert len({tuple(tokens) for pair in samples for tokens in pair}) == 4
    with pytest.raises(ValueError, match="max_prompt_length is 16"):
        ours.generate(["x" * 16], config_of())


def test_lora_factors_become_an_adapter_of_an_engine_that_sleeps(tmp_path):
    mesh = mesh_of(jax.devices()[:1])
    actor = with_lora(checkpoint_and_actor("qwen3", tmp_path, mesh), mesh)
    adapted = {path[-2] for path, _ in nnx.to_flat_state(nnx.state(actor, nnx.LoRAParam))}
    assert adapted == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    with pytest.raises(ValueError, match="needs lora_alpha"):
        rollout_of(actor, tmp_path, mesh)
    rollout = rollout_of(actor, tmp_path, mesh, lora_alpha=LORA_ALPHA, sleep_between_rollouts=True)
    for seed in (1, 2):
        randomise(actor, nnx.LoRAParam, seed)
        assert rollout.llm.is_sleeping()
        rollout.update_params(nnx.state(actor, nnx.LoRAParam), (nnx.LoRAParam,))
        assert_samples_from(actor, mesh, rollout)
    assert rollout.llm.is_sleeping()


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    mesh = mesh_of(jax.devices()[1:2])
    actor = checkpoint_and_actor("llama3", tmp_path, mesh)
    with pytest.raises(ValueError, match="takes the first 1 of jax.local_devices"):
        rollout_of(actor, tmp_path, mesh)
    actor.value_head = nnx.Param(jnp.zeros(3))
    with pytest.raises(ValueError, match="weight value_head is unknown"):
        rollout_of(actor, tmp_path, mesh)


@pytest.mark.parametrize(
    ("has_lora", "offloads", "iterations"),
    [(False, False, 1), (True, False, 1), (False, True, 2)],
    ids=["whole", "lora", "offloaded-with-old-logprobs"],
)
def test_grpo_raises_the_reward(tmp_path, has_lora, offloads, iterations):
    from tunix.rl import rl_cluster
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
    from tunix.rl.utils import put_params_on_memory_kind

    from intarsia.tunix import IntarsiaRollout

    steps = 24
    mesh = mesh_of(jax.devices()[:1])
    actor = checkpoint_and_actor("qwen3", tmp_path, mesh)
    engine = partial(IntarsiaRollout, model=tmp_path, sleep_between_rollouts=True, **SMALL | ON_DEVICE)
    if has_lora:
        actor = with_lora(actor, mesh)
        engine = partial(engine, lora_alpha=LORA_ALPHA)
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=engine,
        offload_to_cpu=offloads,
        rollout_config=config_of(temperature=1.0, seed=0),
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(0.03), max_steps=steps * iterations, eval_every_n_steps=steps
        ),
    )
    rewards = []

    def share_of_letters(prompts, completions, **_):
        shares = [len(re.findall("[a-zA-Z]", text)) / max(len(text), 6) for text in completions]
        rewards.append(np.mean(shares))
        return shares

    with one_bucket():
        cluster = rl_cluster.RLCluster(actor=actor, tokenizer=tokenizer_of(tmp_path), cluster_config=config)
    learner = GRPOLearner(
        cluster, GRPOConfig(num_generations=16, num_iterations=iterations, beta=0.0), share_of_letters
    )
    learner.train([{"prompts": np.array(PROMPTS)}] * steps)

    print("rewards:", np.round(rewards, 2))
    assert len(rewards) == steps and np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.2
    assert cluster.rollout.llm.is_sleeping()
    trained = cluster.actor_trainer.model
    nnx.update(trained, put_params_on_memory_kind(nnx.state(trained), "device"))
    assert_samples_from(trained, mesh, cluster.rollout)
