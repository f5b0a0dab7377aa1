"""The models that mining uses, and what it asks of a job. No torch is imported here."""

import json

import xxhash

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings, weight_files
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.sentence import SentenceFiles
from launcher.config.mining import RETRIEVER, TEACHER
from launcher.config.schema import AdapterConfig, Config, ModelConfig
from launcher.config.task_types import BUILT_IN
from launcher.data import sources
from launcher.data.encoders import encoder_for
from launcher.errors import InputError
from launcher.inference.trained import Trained
from launcher.runs.plan import Plan

CPUS = 4


def retriever(config: Config, plan: Plan) -> Trained:
    if RETRIEVER not in plan.other_models and not config.task.reranks:
        adapter = AdapterConfig(type=config.adapter.type if plan.init_from else "none")
        start = plan.model_copy(update={"targets": None})
        return Trained(config.model_copy(update={"adapter": adapter}), start, [])
    model = plan.other_models.get(RETRIEVER, plan.model)
    own = SentenceFiles(model.path, RETRIEVER, model.name)
    is_named = RETRIEVER in plan.other_models
    if _has_head(model) or not (is_named or "Pooling" in own.modules):
        raise InputError(
            f"{RETRIEVER}: {model.name} is no bi-encoder, so it cannot search. Name one, such as "
            "sentence-transformers/all-MiniLM-L6-v2 or the merged model of a run."
        )
    by_cosine = "Normalize" in own.modules or own.model.similarity_fn_name != "dot"
    return _as_it_is(config, plan, model, reranks=False, normalize=by_cosine)


def teacher(config: Config, plan: Plan) -> Trained | None:
    if not (model := plan.other_models.get(TEACHER)):
        return None
    settings = read_settings(model.path)
    has_one_score = _has_head(model) and len(settings.get("id2label") or "01") == 1
    if not (has_one_score or kinds.saved_as(settings, "ForCausalLM")):
        raise InputError(
            f"{TEACHER}: {model.name} gives a pair no single score. Name a reranker, such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    return _as_it_is(config, plan, model, reranks=True)


def require_usable(config: Config, plan: Plan) -> None:
    for key, one in ((RETRIEVER, retriever(config, plan)), (TEACHER, teacher(config, plan))):
        try:
            if one:
                encoder_for(one.config, one.plan.model, one.plan.data)
        except InputError as error:
            problems = (text.removeprefix("model.name: ") for text in error.problems)
            raise InputError(*(f"{key}: {text}" for text in problems)) from None


def fingerprint(config: Config, plan: Plan) -> str:
    """The name of the rows' tokens covers them, the corpus and the task's options."""
    models = plan.model, plan.init_from, *plan.other_models.values()
    seed = config.task.mining and config.task.mining.pick == "random" and config.train.seed
    facts = [plan.data.cache.name, seed, *(one and one.fingerprint for one in models)]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def memory(plan: Plan) -> int:
    """Bytes of host memory. The rows are held whole with their embeddings, and the corpus not."""
    files = (weight_files(one.path) for one in plan.other_models.values())
    weights = [2 * sum(path.stat().st_size for path in own) for own in files]
    rows, corpus = sources.text_size(plan.data.files), sources.text_size(plan.data.corpus)
    return 2 * 2**30 + max([4 * plan.size.parameters, *weights]) + 30 * rows + corpus // 4


def _has_head(model: PinnedModel) -> bool:
    return kinds.saved_as(read_settings(model.path), "ForSequenceClassification")


def _as_it_is(
    config: Config, plan: Plan, model: PinnedModel, reranks: bool, **options: object
) -> Trained:
    """With its own settings, and none of the run's."""
    name = next(n for n, spec in BUILT_IN.items() if spec.takes_corpus and spec.reranks == reranks)
    own = Config(
        output=config.output,
        model=ModelConfig(
            name=model.name, **config.model.model_dump(include={"trust_remote_code"})
        ),
        task={"type": name, **options},  # type: ignore[arg-type]
        data={"train": str(config.output)},  # type: ignore[arg-type]
        adapter=AdapterConfig(type="none"),
    )
    data = plan.data.model_copy(update={"tokenizer": None})
    changes = {"model": model, "init_from": None, "data": data, "targets": None}
    return Trained(own, plan.model_copy(update=changes), [])
