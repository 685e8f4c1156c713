"""Defines the rollout engine that Tunix's `ClusterConfig` takes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

try:
    from tunix.generate.tokenizer_adapter import TokenizerAdapter
    from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput
except ImportError as error:
    raise ImportError("intarsia.tunix needs Tunix: install google-tunix.") from error

from intarsia.serving.entrypoints.llm import LLM
from intarsia.serving.types.lora_request import LoRARequest
from intarsia.serving.types.outputs import CompletionOutput
from intarsia.serving.types.sampling_params import SamplingParams
from intarsia.tunix.weights import checkpoint_tensors, peft_adapter, split_state

_ADAPTER = "tunix-actor"


class IntarsiaRollout(BaseRollout):
    """Generates with an `LLM`, which gets the actor's weights at the start and at each sync.

    Give `functools.partial(IntarsiaRollout, model=...)` as the `rollout_engine` of Tunix's `ClusterConfig`. Tunix
    supplies the first four arguments.

    Args:
        rollout_actor: Tunix's Llama 3, Qwen2 or Qwen3 model, with or without qwix's LoRA.
        tokenizer: The trainer's tokenizer.
        mesh: The rollout's mesh. It must begin with the host's first devices, since those are what an engine takes.
        rollout_config: Its lengths give the default `max_model_len`. Its `tensor_parallel_size`, or else the size of
            the mesh, gives the engine's.
        model: A folder, or a name on the Hugging Face hub, with the actor's architecture.
        lora_alpha: The `alpha` of the actor's `LoraProvider`, which its weights do not tell.
        sleep_between_rollouts: If True, the engine sleeps after each rollout, until the next sync or rollout.
        **engine_args: More arguments for `LLM`.

    Raises:
        ValueError: If the actor, the mesh or an option is not supported.
    """

    def __init__(
        self,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh,
        rollout_config: RolloutConfig,
        *,
        model: Any,
        lora_alpha: float | None = None,
        sleep_between_rollouts: bool = False,
        **engine_args: Any,
    ) -> None:
        self._tokenizer = tokenizer if isinstance(tokenizer, TokenizerAdapter) else TokenizerAdapter(tokenizer)
        self._lora_alpha = lora_alpha
        self._sleeps = sleep_between_rollouts
        self._adapter: LoRARequest | None = None
        self._lock = threading.Lock()  # Agents call `generate` from several threads.
        self._users = 0
        self._samples_drawn = 0

        state = nnx.state(rollout_actor, nnx.Param)
        base, factors = split_state(state)
        checkpoint_tensors(base)  # An unknown model is refused before anything is compiled.
        options = {
            "max_model_len": rollout_config.max_prompt_length + rollout_config.max_tokens_to_generate,
            "tensor_parallel_size": _tensor_parallel_size(rollout_config, mesh),
            "logprobs_mode": "processed_logprobs",
        }
        if factors:
            _, config = self._as_adapter(factors)
            options |= {"enable_lora": True, "max_lora_rank": config["r"]}
        options |= engine_args
        _check_devices(mesh, options["tensor_parallel_size"])

        with _apart_from_trainer():
            self.llm = LLM(model, **options)
        with self._awake():
            self.update_params(state)

    def generate(self, prompts: Sequence[str], rollout_config: RolloutConfig, **kwargs: Any) -> RolloutOutput:
        """Samples one completion of each prompt.

        Args:
            prompts: Texts, to which the chat template has been applied.
            rollout_config: How to sample. With a `seed`, each sample of the run gets the next seed from there.
            **kwargs: More fields of `SamplingParams`.

        Returns:
            The texts, tokens and logprobs, and the prompts' ids padded on the left. There are no logits.

        Raises:
            ValueError: If a prompt is longer than `max_prompt_length`, or a field is bad.
            RuntimeError: If a sample has failed, or has been aborted.
        """
        prompt_ids = [self._tokenize(prompt) for prompt in prompts]
        padded = _left_padded(prompt_ids, rollout_config.max_prompt_length, self.pad_id())
        fields = self._sampling_fields(rollout_config) | kwargs
        seeds = self._next_seeds(fields.pop("seed"), len(prompts))
        params = [SamplingParams(**fields, seed=seed) for seed in seeds]
        with self._awake():
            outputs = self.llm.generate(prompt_ids, params, lora_request=self._adapter, use_tqdm=False)

        samples = [output.outputs[0] for output in outputs]
        for sample in samples:
            if sample.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"A rollout has ended with the finish_reason {sample.finish_reason!r}.")
        return RolloutOutput(
            text=[sample.text for sample in samples],
            logits=None,
            tokens=[np.array(sample.token_ids, np.int32) for sample in samples],
            left_padded_prompt_tokens=padded,
            logprobs=[_logprobs_of(sample) for sample in samples],
        )

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any, completion_mask: Any = None) -> jax.Array:
        """Scores completions with the engine's weights, at a temperature of 1.

        Args:
            prompt_tokens: Ids of shape (batch, positions), padded on the left.
            completion_tokens: Ids of shape (batch, tokens), padded on the right.
            completion_mask: Which of those count. By default, all up to the last that is not padding.

        Returns:
            The logprob of each completion token, and 0 for padding.
        """
        prompts, completions, mask = jax.device_get((prompt_tokens, completion_tokens, completion_mask))
        if mask is None:
            mask = completions != self.pad_id()
        lengths = [len(np.trim_zeros(row, "b")) for row in mask]
        sequences = []
        for prompt, completion, length in zip(prompts, completions, lengths, strict=True):
            first = np.argmax(prompt != self.pad_id())
            sequences.append([*prompt[first:].tolist(), *completion[:length].tolist()])
        with self._awake():
            params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
            outputs = self.llm.generate(sequences, params, lora_request=self._adapter, use_tqdm=False)

        logprobs = np.zeros(completions.shape, np.float32)
        for row, ids, length, output in zip(logprobs, sequences, lengths, outputs, strict=True):
            scored: Any = output.prompt_logprobs
            row[:length] = [scored[at][ids[at]].logprob for at in range(len(ids) - length, len(ids))]
        return jax.device_put(logprobs)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """Gives the engine the actor's weights. LoRA factors become an adapter, and are not merged.

        Args:
            params: An NNX state with any of the actor's weights, and with all of its LoRA factors or none.
            filter_types: How Tunix chose that state. The weights' names say as much, so it is not used.

        Raises:
            ValueError: If a weight is unknown, has the wrong shape or is not finite.
        """
        base, factors = split_state(params)
        with _apart_from_trainer():
            if base:
                with self._lock:  # A rollout that ends in another thread must not put the weights back to sleep.
                    self.llm.wake_up(["weights"])  # They stay awake, since a rollout comes next.
                    self.llm.update_weights(checkpoint_tensors(base))
            if factors:
                tensors, config = self._as_adapter(factors)
                self.llm.load_lora_adapter(_ADAPTER, tensors, config=config, load_inplace=True)
                self._adapter = LoRARequest(_ADAPTER)

    def pad_id(self) -> int:
        """Returns the id with which the trainer pads."""
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        """Returns the tokenizer's id for the end of a text."""
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """Returns None, which tells Tunix that the engine has weights of its own, to be synced."""

    def _as_adapter(self, factors: dict[str, jax.Array]) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._lora_alpha is None:
            raise ValueError("The actor has LoRA factors, so IntarsiaRollout needs lora_alpha, as in its LoraProvider.")
        return peft_adapter(factors, self._lora_alpha)

    def _tokenize(self, prompt: str) -> list[int]:
        """Begins with one BOS if the tokenizer has one, as Tunix's own sampler does."""
        bos = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(bos + self._tokenizer.encode(prompt))

    def _sampling_fields(self, config: RolloutConfig) -> dict[str, Any]:
        return {
            "max_tokens": config.max_tokens_to_generate,
            "temperature": config.temperature,
            "top_p": 1.0 if config.top_p is None else config.top_p,
            "top_k": config.top_k or 0,
            "seed": config.seed,
            "stop_token_ids": config.eos_tokens or [self.eos_id()],
            "ignore_eos": True,  # Only the trainer's tokens end a rollout, and not those of the checkpoint's config.
            "logprobs": 0,
        }

    def _next_seeds(self, seed: Any, count: int) -> Sequence[int | None]:
        """Never gives a seed twice, since GRPO repeats a prompt in order to get different samples."""
        if seed is None:
            return [None] * count
        with self._lock:
            first = _as_integer(seed) + self._samples_drawn
            self._samples_drawn += count
        return range(first, first + count)

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """Keeps the engine awake. If it is to sleep between rollouts, it does so once its last user has left."""
        with _apart_from_trainer():
            with self._lock:
                self.llm.wake_up()
                self._users += 1
            try:
                yield
            finally:
                with self._lock:
                    self._users -= 1
                    if self._sleeps and not self._users:
                        self.llm.sleep(mode="wait")


@contextmanager
def _apart_from_trainer() -> Iterator[None]:
    """Leaves the trainer's mesh, and lifts its transfer guards, under which not even an index may reach a device."""
    with jax.set_mesh(None), jax.transfer_guard("allow"):
        yield


def _tensor_parallel_size(config: RolloutConfig, mesh: Mesh) -> int:
    for name in ("data_parallel_size", "expert_parallel_size"):
        if getattr(config, name) > 1:
            raise ValueError(f"IntarsiaRollout does not support the rollout's {name}; use tensor_parallel_size.")
    return config.tensor_parallel_size if config.tensor_parallel_size > 0 else mesh.size


def _check_devices(mesh: Mesh, count: int) -> None:
    if jax.process_count() > 1:
        raise ValueError("IntarsiaRollout runs only in a trainer of one process.")
    if not set(jax.local_devices()[:count]) <= set(mesh.devices.flat):
        raise ValueError(
            f"The engine takes the first {count} of jax.local_devices(), so the rollout's mesh must have those."
        )


def _as_integer(seed: Any) -> int:
    """Takes an integer, or either kind of JAX's keys."""
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    words = np.ravel(jax.device_get(seed)).astype(np.uint64)
    return int(np.random.SeedSequence(words.tolist()).generate_state(1)[0])


def _left_padded(prompts: list[list[int]], length: int, pad_id: int) -> np.ndarray:
    padded = np.full((len(prompts), length), pad_id, np.int32)
    for row, ids in zip(padded, prompts, strict=True):
        if len(ids) > length:
            raise ValueError(f"A prompt has {len(ids)} tokens, but max_prompt_length is {length}.")
        row[length - len(ids) :] = ids
    return padded


def _logprobs_of(sample: CompletionOutput) -> np.ndarray:
    assert sample.logprobs is not None
    return np.array([entry[token].logprob for token, entry in zip(sample.token_ids, sample.logprobs, strict=True)])
