"""A trained model, described as a run that starts from it. No torch is imported here."""

from dataclasses import dataclass
from pathlib import Path

from launcher import manifest
from launcher.artifacts import hub
from launcher.artifacts.damage import is_weights
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import of_text, token_ids
from launcher.config.schema import AdapterConfig, Config
from launcher.data.cache import Prepared
from launcher.errors import InputError
from launcher.evaluation import needs
from launcher.evaluation.subjects import checkpoint_of, model_files
from launcher.merging import inputs
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan

_IN_THE_SAVED_TEMPLATE: dict[str, object] = {
    "template": None,
    "template_options": {},
    "system_prompt": None,
}


@dataclass(frozen=True)
class Trained:
    config: Config
    plan: Plan
    """`model` and `init_from` have its weights, and `data.tokenizer` is that of training."""
    stops: list[int]
    """The tokens that end an answer."""

    @classmethod
    def of(cls, run: RunFolder, config: Config, step: int | None = None) -> "Trained":
        """The adapter on its base where both are there, since that is what was trained.

        `config` is the run's, with the user's overrides.
        """
        checkpoint = None if step is None else checkpoint_of(run, step)
        has_adapter, whole = (not config.full, checkpoint) if checkpoint else model_files(run)
        plan, files = run.plan(), _files(run)
        plan.init_from, plan.end_tokens, plan.targets = None, [], None
        plan.data = plan.data.model_copy(update={"template": None, "tokenizer": files})
        if has_adapter:
            plan.model = base_of(run, config)
            plan.init_from = hub.pin(
                str(checkpoint or run.adapter), adapter=True, key=str(run.path)
            )
        else:
            assert whole
            plan.model = hub.pin(str(whole), key=str(run.path))
            config = _as_stored(config, whole)
        plan.model = plan.model.with_head_of(run.plan().model)
        changes = {
            "adapter": AdapterConfig(type=config.adapter.type if has_adapter else "none"),
            "data": config.data.model_copy(update=_IN_THE_SAVED_TEMPLATE),
        }
        return cls(config.model_copy(update=changes), plan, _stops(run, plan.model.path))

    def untrained(self, base: PinnedModel) -> "Trained":
        """This base without an adapter."""
        config = self.config.model_copy(update={"adapter": AdapterConfig(type="none")})
        plan = self.plan.model_copy(update={"model": base, "init_from": None})
        return Trained(config, plan, self.stops)

    @property
    def files(self) -> Path:
        """The folder with its tokenizer and template."""
        assert self.plan.data.tokenizer
        return self.plan.data.tokenizer


def base_of(run: RunFolder, config: Config) -> PinnedModel:
    """The model that the run was trained on, which `config` may find in a new place."""
    if config.model.name == run.config().model.name:
        return inputs.pinned_base(run)
    base = hub.pin_base(config, weights=True)
    if hub.differ(run.plan().model, base):
        raise InputError(
            f"model.name: {base.name} is not the model that {run.path} was trained on."
        )
    return base


def result_fingerprint(run: RunFolder) -> str:
    """Of the trained weights. It stays when the adapter is deleted and its merge is kept."""
    if own := inputs.result_fingerprint(run):
        return own
    written = manifest.read(folder := run.model if run.result == run.model else run.merged)
    if written and "weights" in written.about:
        return written.about["weights"]
    if written:
        return " ".join(one.xxh128 for name, one in written.files.items() if is_weights(name))
    return hub.pin(str(folder), key=str(run.path)).fingerprint


def _as_stored(config: Config, folder: Path) -> Config:
    """A float32 merge would lose its update again in half precision."""
    is_wide = read_settings(folder).get("dtype") == "float32" and config.model.dtype == "auto"
    return needs.unquantized(needs.in_float32(config) if is_wide else config)


def _files(run: RunFolder) -> Path:
    """The token cache comes first, as people edit the settings in a result."""
    cache = run.plan().data.cache
    folders = [*[cache / "tokenizer"] * Prepared.exists(cache), run.result, run.merged]
    if found := next(filter(Path.is_dir, folders), None):
        return found
    raise InputError(f"{cache} is gone, and the run's tokenizer with it. Submit the run again.")


def trained_stops(run: RunFolder) -> list[int]:
    """Those that ended its training rows, as long as the token cache tells."""
    cache = run.plan().data.cache
    return Prepared(cache).stop_token_ids if Prepared.exists(cache) else []


def _stops(run: RunFolder, model: Path) -> list[int]:
    name = "generation_config.json"
    folder = next((one for one in (run.result, run.merged, model) if (one / name).is_file()), None)
    settings = read_settings(folder, name) if folder else of_text(read_settings(model))
    return token_ids(trained_stops(run), settings.get("eos_token_id"))
