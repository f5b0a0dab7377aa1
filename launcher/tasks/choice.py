"""The task that a config asks for, on a loaded model."""

import torch
from torch import nn

from launcher.artifacts import kinds, usage
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data.cache import Prepared
from launcher.distributed.world import World
from launcher.tasks.dpo import Dpo
from launcher.tasks.embedding import Embedding
from launcher.tasks.pooling import Pooled
from launcher.tasks.reranker import Classifier, Reranker
from launcher.tasks.sft import Sft
from launcher.tasks.task import Task


def task_for(
    config: Config,
    base: PinnedModel,
    data: Prepared,
    model: nn.Module,
    dtype: torch.dtype,
    world: World,
) -> Task:
    if config.task.type == "embedding":
        # As the result will be used, whose files lie ready with the tokens.
        used = usage.BiEncoderUsage.of(config, base, data.tokenizer_folder)
        pooled = Pooled(model, used.pooling, dtype, world)
        return Embedding(pooled, config, used.own.model.truncate_dim)
    if kinds.kind(config, base) == "SEQ_CLS":
        return Reranker(Classifier(model, dtype, world.device), config)
    language = Sft(model, dtype, world.device)
    if config.task.type == "reranker":
        return Reranker(language, config)
    return Dpo(language, config.task.beta) if config.task.type == "dpo" else language
