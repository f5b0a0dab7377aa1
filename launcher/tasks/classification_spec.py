"""The description of training a classifier."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from launcher.config.fields import Conflict
from launcher.config.task import ModelKind, TaskSpec
from launcher.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from launcher.config.schema import Config

_Name = Annotated[str, Field(coerce_numbers_to_str=True)]
_OF_CLASSES, _OF_NUMBERS = {"accuracy": True, "macro_f1": True}, {"mae": False}


class ClassificationSpec(TaskSpec):
    problem: Literal["single_label", "multi_label", "regression"] | None = None
    """What a row's label is. By default, lists are `multi_label`, numbers that are not all whole
    are a `regression`, and all else is `single_label`."""
    labels: list[_Name] = Field(default_factory=list)
    """The labels' names, in order. Rows may give a name or its place, from 0. The default is those
    of the training rows."""
    class_weights: Literal["balanced"] | dict[_Name, PositiveFloat] | None = None
    """How much each label counts in training: a mapping from names to weights, or `balanced` for
    the inverse of their frequency."""

    row_format = "launcher.data.labels"
    encoder = "launcher.data.label_tokens:LabelEncoder"
    implementation = "launcher.tasks.classification:build"
    predictor = "launcher.inference.labels:LabelPredictor"
    metrics: ClassVar[Mapping[str, bool]] = _OF_CLASSES | _OF_NUMBERS
    learning_rates = (4e-4, 2e-5)
    model_options = frozenset({"labels", "class_weights"})
    refused_data_keys: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("template", "system_prompt", "template_options"), "Its model reads the bare text."
    )
    takes_encoder_models = truncates = True

    def model_kind(self, model: Any) -> ModelKind:
        return "SEQ_CLS"

    def head(self, config: "Config", model: Any, data: Any, init_from: Any) -> Any:
        from launcher.data.label_census import head_for

        head = head_for(config, model, data, init_from, self.problem, self.labels)
        own = _OF_NUMBERS if head.problem == "regression" else _OF_CLASSES
        gate = config.retrain.gate
        for name in (gate.metric, *gate.at_least, *gate.at_most):
            if name in self.metrics and name not in own:
                raise InputError(f"retrain.gate: a {head.problem} problem has no {name}.")
        if self.class_weights and head.problem == "regression":
            raise InputError("task.class_weights: a regression has no classes. Leave it out.")
        for name in self.class_weights if isinstance(self.class_weights, dict) else ():
            if name.casefold() not in map(str.casefold, head.labels):
                near = did_you_mean(name, head.labels)
                raise InputError(f'task.class_weights: there is no label "{name}".{near}')
        return head

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        counts = Counter(name.strip().casefold() for name in self.labels)
        if twice := [name for name, count in counts.items() if count > 1]:
            yield ("task.labels",), f'has "{twice[0]}" twice. Letter case does not count.'
        if self.problem == "regression" and self.labels[1:]:
            yield ("task.labels", "task.problem"), "a regression has one output. Leave it out."

    def warnings(self, config: "Config", plan: Any) -> list[str]:
        from launcher.data.cache import Prepared

        if plan.model.head.problem == "regression" or not Prepared.exists(plan.data.cache):
            return []
        data = Prepared(plan.data.cache)
        trained = {one for index in range(len(data.train)) for one in data.train.cells(index)}
        first: dict[int, str] = {}
        for index in range(len(data.eval or ())):
            assert data.eval
            for number in set(data.eval.cells(index)) - trained:
                first.setdefault(number, data.eval.origin(index))
        return [
            f'The held-out label "{plan.model.head.labels[number]}" (at {place}) is in no row that '
            "is trained on, so it will never be predicted."
            for number, place in [*first.items()][:10]
        ]


SPEC = ClassificationSpec
