"""Runs `LLM.embed`, `classify`, `score` and `encode`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from intarsia.serving.entrypoints.arguments import Prompts, as_prompts, count_of, generations_of
from intarsia.serving.entrypoints.collecting import Keeper, collect, in_order, progress_bar
from intarsia.serving.entrypoints.conversations import read_if_file
from intarsia.serving.entrypoints.output_stream import OutputStream
from intarsia.serving.entrypoints.pooling.classifier import Classifier
from intarsia.serving.entrypoints.pooling.embedder import Embedder
from intarsia.serving.entrypoints.pooling.pair_formats import TemplateOptions
from intarsia.serving.entrypoints.pooling.pairs import read_sides
from intarsia.serving.entrypoints.pooling.pooler import Pooled, Pooler, as_pooling_prompt, checked_options, is_chat
from intarsia.serving.entrypoints.pooling.scorers import scorer_for
from intarsia.serving.entrypoints.pooling.tasks import pooler_for
from intarsia.serving.inputs.processor import naming
from intarsia.serving.inputs.prompt.tokenization import Tokenization
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.display import Outputs
from intarsia.serving.types.errors import InputError
from intarsia.serving.types.outputs import RequestOutput
from intarsia.serving.types.pooling_outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from intarsia.serving.types.pooling_params import PoolingParams

Result = TypeVar("Result")


def embed(
    service: Service, keeper: Keeper, embedder: Embedder, given: Any, **options: Any
) -> list[EmbeddingRequestOutput]:
    def result_of(output: RequestOutput, vector: Pooled) -> EmbeddingRequestOutput:
        return EmbeddingRequestOutput(outputs=EmbeddingOutput(vector.tolist()), **_facts_of(output))

    return _pool(service, keeper, embedder, given, result_of, **options)


def classify(service: Service, keeper: Keeper, given: Any, **options: Any) -> list[ClassificationRequestOutput]:
    classifier = Classifier(service)

    def result_of(output: RequestOutput, probs: Pooled) -> ClassificationRequestOutput:
        outputs = ClassificationOutput(probs.tolist(), classifier.label_of(probs))
        return ClassificationRequestOutput(outputs=outputs, **_facts_of(output))

    return _pool(service, keeper, classifier, given, result_of, **options)


def encode(
    service: Service, keeper: Keeper, given: Any, pooling_params: Any, task: str | None, **options: Any
) -> list[PoolingRequestOutput]:
    first = pooling_params
    if isinstance(pooling_params, list | tuple) and pooling_params:
        first = pooling_params[0]
    if task is None:
        task = getattr(first, "task", None)
    pooler = pooler_for(service, task)
    return _pool(service, keeper, pooler, given, as_pooling_output, pooling_params=pooling_params, **options)


def as_pooling_output(output: RequestOutput, data: Pooled) -> PoolingRequestOutput:
    return PoolingRequestOutput(outputs=PoolingOutput(data), **_facts_of(output))


def score(
    service: Service,
    queries: Any,
    documents: Any,
    *,
    chat_template: Any = None,
    instruction: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tokenization_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[ScoringRequestOutput]:
    template = TemplateOptions(read_if_file(service, chat_template), instruction, chat_template_kwargs)
    scorer = scorer_for(service, template, Tokenization.of(tokenization_kwargs))
    extras = {"mm_processor_kwargs": mm_processor_kwargs}
    plan = scorer.plan(read_sides(queries, "data_1"), read_sides(documents, "data_2"), extras)
    # What has finished is not kept for the user, since a prompt's result is no pair's score yet.
    pooled = _pool(service, Keeper(), scorer.pooler, plan.prompts, as_pooling_output, scorer.tokenization, **options)

    scored: Outputs[ScoringRequestOutput] = Outputs()
    for index, places in enumerate(plan.by_pair):
        own = [pooled[place] for place in places]
        output = ScoringRequestOutput(
            request_id=own[-1].request_id,
            outputs=ScoringOutput(scorer.score([one.outputs.data for one in own])),
            prompt_token_ids=[token for one in own for token in one.prompt_token_ids],
            num_cached_tokens=sum(one.num_cached_tokens for one in own),
            index=index,
        )
        scored.append(output)
    return scored


def _pool(
    service: Service,
    keeper: Keeper,
    pooler: Pooler,
    given: Any,
    result_of: Callable[[RequestOutput, Pooled], Result],
    tokenization: Tokenization | None = None,
    /,
    *,
    pooling_params: Any = None,
    use_tqdm: Any = True,
    lora_request: Any = None,
    priority: Sequence[int] | None = None,
    tokenization_kwargs: Mapping[str, Any] | None = None,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
) -> list[Result]:
    """Pools each prompt as it ends, so that the hidden states of all are never held at once."""
    with keeper.keeping() as finished:
        prompts: Prompts = [given] if is_chat(given) else as_prompts(given)
        options_of = _options_by_index(pooler, pooling_params, prompts)
        prepared: Any = _prepared(pooler, prompts, mm_processor_kwargs)
        if isinstance(prompts, list):
            prepared = list(prepared)
        tokenization = tokenization or pooler.tokenization(Tokenization.of(tokenization_kwargs))
        generations = generations_of(
            service, prepared, pooler.params, lora_request, tokenization, mm_processor_kwargs, True, priority
        )

        def watched() -> Iterator[Generation]:
            for generation in generations:
                with naming(generation.index):
                    pooler.watch(generation, generation.index, options_of(generation.index))
                yield generation

        def finish(output: RequestOutput) -> Result:
            return result_of(output, pooler.result(output, output.index, options_of(output.index)))

        bar = progress_bar(use_tqdm, pooler.activity, count_of(prompts, given))
        collect(OutputStream(service, watched()), finish, finished, bar)
        return in_order(finished)


def _prepared(pooler: Pooler, prompts: Iterable[Any], mm_processor_kwargs: Mapping[str, Any] | None) -> Iterator[Any]:
    for index, prompt in enumerate(prompts):
        yield pooler.prepare(as_pooling_prompt(prompt, {"mm_processor_kwargs": mm_processor_kwargs}), index)


def _options_by_index(pooler: Pooler, given: Any, prompts: Prompts) -> Callable[[int], PoolingParams]:
    if not isinstance(given, list | tuple):
        for_all = checked_options(pooler, given)
        return lambda index: for_all
    if not isinstance(prompts, list) or len(given) != len(prompts):
        raise InputError("pooling_params must be one for all prompts, or one for each of a list.", "pooling_params")
    return [checked_options(pooler, options) for options in given].__getitem__


def _facts_of(output: RequestOutput) -> dict[str, Any]:
    names = "request_id", "prompt_token_ids", "num_cached_tokens", "index"
    return {name: getattr(output, name) for name in names}
