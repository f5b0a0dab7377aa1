"""The description of reinforcement learning from rewards (GRPO)."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from launcher.config.fields import Conflict, Duration, PathOrName, Pattern, Reference
from launcher.config.task import TaskSpec
from launcher.errors import did_you_mean
from launcher.plugins import is_reference

if TYPE_CHECKING:
    from launcher.config.schema import Config

KEY, MODEL_KEY, REWARD = "task.rewards", "task.reward_model", "reward"
BuiltInReward = Literal["exact_match", "format", "model"]
_OPTION_OF = {"exact_match": "answer_pattern", "format": "format_pattern", "model": "reward_model"}


def _known(name: str) -> str:
    if name not in (own := get_args(BuiltInReward)) and not is_reference(name):
        raise ValueError(
            f"there is no reward {name}. Name {', '.join(own)} or your own function as "
            f"file.py:name.{did_you_mean(name, own)}"
        )
    return name


class GrpoSpec(TaskSpec):
    rewards: list[Annotated[BuiltInReward | Reference, AfterValidator(_known)]] = Field(
        default=["exact_match"], min_length=1
    )
    """What scores an answer: `exact_match`, `format`, `model`, and your own functions as
    `file.py:name`."""
    reward_weights: list[float] = Field(default_factory=list)
    """One weight for each reward. The default is 1 for all."""
    answer_pattern: Pattern = None
    """A regular expression that extracts what `exact_match` compares: its last match, or that
    match's first group."""
    format_pattern: Pattern = None
    """A regular expression that the whole answer must match for the reward `format`."""
    reward_model: PathOrName | None = None
    """The model whose score is the reward `model`, such as the `merged/` of a `reward` run."""
    reward_timeout: Duration = 300
    """A call of a reward that takes this long stops the run."""
    samples: int = Field(default=8, ge=2)
    """The number of answers that are sampled for each prompt."""
    max_new_tokens: PositiveInt = 512
    """The maximum length of an answer."""
    temperature: PositiveFloat = 1.0
    """That of the sampling, by default 1."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Only the likeliest tokens with this much probability together are sampled."""
    loss: Literal["dapo", "dr_grpo", "grpo"] = "dapo"
    """How the loss is [normalized](grpo.md#the-loss), by default `dapo`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation an advantage is divided by."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL term against the model that the run started with, by default 0."""

    row_format = "launcher.data.questions"
    encoder = "launcher.data.question_tokens:QuestionEncoder"
    implementation = "launcher.tasks.grpo:build"
    predictor = "launcher.inference.answers:AnswerPredictor"
    metrics: ClassVar[Mapping[str, bool]] = {REWARD: True}
    learning_rates = (1e-5, 1e-6)
    model_options = frozenset(
        {"samples", "temperature", "top_p", "loss", "scale_rewards", "beta", "reward_timeout"}
    )
    converses = holds_other_models = True
    has_telling_columns = False

    @property
    def reward_names(self) -> list[str]:
        """As in the metrics."""
        return [f"{REWARD}_{one.rpartition(':')[2]}" for one in self.rewards]

    @property
    def references(self) -> dict[str, str]:
        return {f"{KEY}.{n}": one for n, one in enumerate(self.rewards) if is_reference(one)}

    @property
    def other_models(self) -> dict[str, str]:
        return {MODEL_KEY: self.reward_model} if self.reward_model else {}

    @property
    def sequences_per_example(self) -> int:
        return self.samples

    @property
    def sequences_together(self) -> int:
        return 1

    @property
    def sampled(self) -> tuple[int, int]:
        return self.samples, self.max_new_tokens

    def measured(self, config: "Config") -> Mapping[str, bool]:
        weights = self.reward_weights + [1.0] * len(self.rewards)
        each = {name: weight >= 0 for name, weight in zip(self.reward_names, weights, strict=False)}
        return {**self.metrics, **each, "answer_length": False, "cut_off": False}

    def cache_key(self, config: "Config", model: Any, data: Any) -> list[Any]:
        return [self.samples, self.max_new_tokens, bool(self.references)]

    def parse_row(self, config: "Config", file: Any, value: Any, ledger: Any) -> Any:
        from launcher.data import questions

        return questions.parse(value, file.columns, ledger, all_are_read=bool(self.references))

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        for name, option in _OPTION_OF.items():
            keys, is_given = (f"task.{option}", KEY), getattr(self, option) is not None
            if is_given and name not in self.rewards:
                yield keys, f"is for the reward {name}, which {KEY} does not list."
            elif name in self.rewards and not is_given and name != "exact_match":
                yield keys[::-1], f"has {name}, which needs task.{option}."
        names = self.reward_names
        taken = [*names, f"{REWARD}_std", *(f"{name}_std" for name in names)]
        if twice := [name for name in names if taken.count(name) > 1]:
            yield (KEY,), f"two figures would be called {twice[0]}. Rename a function."
        if self.reward_weights and len(self.reward_weights) != len(names):
            yield (
                ("task.reward_weights", KEY),
                f"needs one weight for each of {len(names)} rewards.",
            )
        elif self.reward_weights and not any(self.reward_weights):
            yield ("task.reward_weights",), "are all 0, so nothing would be learnt."
        if self.beta and config.full:
            yield (
                ("task.beta", "adapter.type"),
                "would need a second copy of all weights. Train an adapter, or leave it out.",
            )
        if self.reward_timeout >= config.train.hang_timeout:
            yield ("task.reward_timeout", "train.hang_timeout"), "must be below train.hang_timeout."
        if config.federated:
            yield ("federated", "task.type"), f"is not available for {self.name}."

    def row_problem(self, config: "Config", row: Any) -> str | None:
        if self.rewards == ["exact_match"] and row.expected is None:
            return (
                "the row has no answer for the reward exact_match. Name its column as "
                f"data.columns.completion, or choose other {KEY}."
            )
        return None

    def warnings(self, config: "Config", plan: Any) -> list[str]:
        from launcher.tasks.reward_trial import try_rewards

        return try_rewards(config, plan)


SPEC = GrpoSpec
