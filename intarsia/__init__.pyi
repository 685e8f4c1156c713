# These are the public names. lazy_loader reads this file at run time, and type checkers read it too.

from .model.towers.encoder import Encoder as Encoder
from .model.training import load_differentiable as load_differentiable
from .serving.config.pooler import PoolerConfig as PoolerConfig
from .serving.entrypoints.async_llm import AsyncEngineArgs as AsyncEngineArgs
from .serving.entrypoints.async_llm import AsyncLLM as AsyncLLM
from .serving.entrypoints.calls.beam_search import BeamSearchOutput as BeamSearchOutput
from .serving.entrypoints.calls.beam_search import BeamSearchSequence as BeamSearchSequence
from .serving.entrypoints.input_stream import StreamingInput as StreamingInput
from .serving.entrypoints.llm import LLM as LLM
from .serving.entrypoints.session import Session as Session
from .serving.entrypoints.tables.stage import TableStage as TableStage
from .serving.inputs.multimodal.images.rows import ImageRows as ImageRows
from .serving.inputs.multimodal.video.rows import VideoRows as VideoRows
from .serving.types.beam_params import BeamSearchParams as BeamSearchParams
from .serving.types.errors import AsleepError as AsleepError
from .serving.types.errors import EngineStoppedError as EngineStoppedError
from .serving.types.errors import InputError as InputError
from .serving.types.hook import Hook as Hook
from .serving.types.lora_request import LoRARequest as LoRARequest
from .serving.types.outputs import CompletionOutput as CompletionOutput
from .serving.types.outputs import Logprob as Logprob
from .serving.types.outputs import RequestOutput as RequestOutput
from .serving.types.pooling_outputs import ClassificationRequestOutput as ClassificationRequestOutput
from .serving.types.pooling_outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
from .serving.types.pooling_outputs import PoolingRequestOutput as PoolingRequestOutput
from .serving.types.pooling_outputs import ScoringRequestOutput as ScoringRequestOutput
from .serving.types.pooling_params import PoolingParams as PoolingParams
from .serving.types.prompt_types import EmbedsPrompt as EmbedsPrompt
from .serving.types.prompt_types import TextPrompt as TextPrompt
from .serving.types.prompt_types import TokensPrompt as TokensPrompt
from .serving.types.sampling_params import RequestOutputKind as RequestOutputKind
from .serving.types.sampling_params import SamplingParams as SamplingParams
from .serving.types.sampling_params import StructuredOutputsParams as StructuredOutputsParams

__version__: str
