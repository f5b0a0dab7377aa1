"""Which encoder tokenizes a task's rows."""

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.config.task import RETRIEVAL
from launcher.data.preference_tokens import PreferenceEncoder
from launcher.data.retrieval_tokens import RetrievalEncoder
from launcher.data.tokens import Encoder
from launcher.runs.plan import PinnedData

AnyEncoder = Encoder | RetrievalEncoder


def encoder_for(config: Config, model: PinnedModel, data: PinnedData) -> AnyEncoder:
    if config.task.type in RETRIEVAL:
        return RetrievalEncoder(config, model, data)
    return (PreferenceEncoder if config.task.type == "dpo" else Encoder)(config, model, data)
