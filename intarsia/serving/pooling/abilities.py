"""Finds out, as an engine starts, which of generating, embedding and scoring its model can do."""

from dataclasses import dataclass

from intarsia.model.blocks.score_head import ScoreHead, TokenHead
from intarsia.model.loading.tensor_reader import TensorReader
from intarsia.serving.config.engine import EngineConfig
from intarsia.serving.config.pooler import PoolerConfig, read_pooler_config
from intarsia.serving.pooling.cross_encoder import CrossEncoder
from intarsia.serving.pooling.sentence_model import SentenceModel, TextRules, has_modules
from intarsia.serving.pooling.served_head import ServedHead
from intarsia.serving.tokenizer.tokenizer import Tokenizer
from intarsia.serving.worker.startup.bootstrap import Setup


@dataclass(frozen=True)
class Abilities:
    defaults: PoolerConfig
    head: ServedHead | None
    why_no_scores: str  # A request that needs a head is told this, if there is none.
    why_no_tokens: str | None  # If the model cannot generate, a request to do so is told this.
    is_for_embeddings: bool  # If True, two prompts are scored by the cosine of their embeddings.
    pair_rules: TextRules  # A reranker's folder may have an instruction and a length for its pairs.
    # These are the lengths to which the config says that an embedding may be cut. An empty tuple allows any.
    matryoshka_dimensions: tuple[int, ...] | None

    @classmethod
    def read(
        cls, options: EngineConfig, setup: Setup, tokenizer: Tokenizer | None, sentence_model: SentenceModel
    ) -> "Abilities":
        spec = setup.model.spec
        reranker = CrossEncoder.read(setup.folder, spec.score_head, spec.max_positions)
        why_no_tokens = _why_no_tokens(options, setup, reranker.head)
        if why_no_tokens and options.runner == "generate":
            raise ValueError(f"{why_no_tokens} Leave out runner.")
        head = None
        if reranker.head:
            head = _load_head(reranker.head, options, setup, tokenizer)
        why_no_scores = reranker.fault or (
            f"{options.model} has no head for scores. Serve a classifier or a reward model, or name the tokens that "
            "stand for labels as classifier_from_token in hf_overrides."
        )
        is_only_pooled = sentence_model.is_from_modules or options.runner == "pooling"
        is_for_embeddings = options.convert == "embed" or (is_only_pooled and not head and not reranker.fault)
        return cls(
            read_pooler_config(options.pooler_config),
            head,
            why_no_scores,
            why_no_tokens,
            is_for_embeddings,
            reranker.text,
            setup.facts.matryoshka_dimensions,
        )

    @property
    def default_task(self) -> str:
        if self.defaults.task:
            return self.defaults.task
        if self.head is None or self.is_for_embeddings:
            return "token_embed" if self.defaults.tok_pooling_type else "embed"
        return "token_classify" if self.defaults.tok_pooling_type else self.head.block.task


def _why_no_tokens(options: EngineConfig, setup: Setup, head: ScoreHead | TokenHead | None) -> str | None:
    """Says why the model cannot generate, if it cannot. Raises ValueError if it is then of no use at all."""
    if isinstance(setup.model.spec.score_head, ScoreHead):
        return f"{options.model} has a head for scores and none for tokens, so it cannot generate. Use it to classify."
    of_config = setup.facts.spec.head
    if of_config.is_tied or not setup.model.spec.head.is_tied:
        return None
    # The embedding stands in for a head that is missing.
    is_only_pooled = has_modules(setup.folder) or options.runner == "pooling" or options.convert == "embed"
    if head or not is_only_pooled:
        raise ValueError(f"The weights of {setup.checkpoint.name} lack the tensor {of_config.tensor}.")
    return f"{options.model} was saved without a head, so it gives only embeddings."


def _load_head(
    block: ScoreHead | TokenHead, options: EngineConfig, setup: Setup, tokenizer: Tokenizer | None
) -> ServedHead:
    read = setup.read_tensor

    def is_expected(name: str) -> bool:
        """Returns False for a tensor that is left to adapters, which often bring a head to a model that has none."""
        return not (options.enable_lora and isinstance(read, TensorReader)) or read.has(name)

    head = ServedHead(block, setup.model.spec, tokenizer)
    head.update(head.read(read, is_expected))
    return head
