# For type checkers and editors. In __init__.py these imports would tie every module to the client, for import-linter.
from phalanx.offline.engine_args import EngineArgs as EngineArgs
from phalanx.offline.llm import LLM as LLM
from phalanx.offline.outputs import CompletionOutput as CompletionOutput
from phalanx.offline.outputs import Logprob as Logprob
from phalanx.offline.outputs import RequestOutput as RequestOutput
from phalanx.offline.params import GuidedDecodingParams as GuidedDecodingParams
from phalanx.offline.params import SamplingParams as SamplingParams
from phalanx.offline.params import StructuredOutputsParams as StructuredOutputsParams
from phalanx.offline.prompts import TextPrompt as TextPrompt
from phalanx.offline.prompts import TokensPrompt as TokensPrompt

__version__: str
