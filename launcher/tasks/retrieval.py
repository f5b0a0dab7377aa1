"""What the descriptions of the tasks on queries and passages share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt

from launcher.config.fields import Conflict
from launcher.config.task import TaskSpec
from launcher.errors import InputError

if TYPE_CHECKING:
    from launcher.config.schema import Config


class RetrievalSpec(TaskSpec):
    group_size: PositiveInt = 8
    """The maximum number of passages for one query in a step, counting its positive and its
    negatives."""
    distill: bool = False
    """Also learn from the rows' `pos_scores` and `neg_scores`."""
    query_instruction: str | None = None
    """The text that is put directly before each query. The default is the model's own."""
    passage_instruction: str | None = None
    """The text that is put directly before each passage. The default is the model's own."""
    query_max_length: PositiveInt | None = None
    """The maximum number of tokens in a query, including its instruction."""
    passage_max_length: PositiveInt | None = None
    """The maximum number of tokens in a passage, including its instruction."""

    row_format = "launcher.data.retrieval"
    model_options = frozenset({"query_instruction", "passage_instruction"})
    refused_data_keys: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("template", "system_prompt"), "Set task.query_instruction for text before a query."
    )
    takes_encoder_models = truncates = True
    in_batch_negatives: ClassVar[bool]
    """Whether the passages of a step's other rows are a query's negatives too."""

    def parse_row(self, config: "Config", file: Any, value: Any, ledger: Any) -> Any:
        from launcher.data import retrieval

        row = retrieval.parse(value, file.columns, ledger)
        if not self.in_batch_negatives:
            retrieval.require_negative(row, f"a {self.name}")
        elif not row.negatives and retrieval.stands_alone(file.path):
            retrieval.require_negative(row, "a file named no_in_batch_neg")
        if self.distill:
            retrieval.require_scores(row)
        else:
            retrieval.leave_scores(value, file.columns, ledger)
        return row

    def cache_key(self, config: "Config", model: Any, data: Any) -> list[Any]:
        """How the model is to be used is saved with the tokenizer, and may come from the base."""
        from launcher.data.retrieval import stands_alone

        alone = [stands_alone(file.path) for file in data.files]
        return [self.model_dump(exclude={"temperature"}), model.fingerprint, alone]

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        if self.group_size == 1 and (config.train.batch_size == 1 or not self.in_batch_negatives):
            yield ("task.group_size",), "1 leaves a query no negative, so nothing would be learnt."

    def check_batches(self, config: "Config", batches: Iterable[Any]) -> None:
        """An odd step without a negative, such as an epoch's last, is harmless."""
        from launcher.data.queries import Row, has_negative

        tried, without = 0, []
        for examples, indices, step in batches:
            rows = [Row.of(examples, index) for index in indices]
            drawn = [
                row.drawn(self.group_size, config.train.seed, step, index)
                for row, index in zip(rows, indices, strict=True)
            ]
            tried += 1
            without += [examples.origin(indices[0])] * (not has_negative(rows, drawn))
        if 2 * len(without) > tried:
            shuffle = "" if config.data.shuffle else " set data.shuffle: true,"
            raise InputError(
                f"data.train: {len(without)} of the {tried} batches tried hold no negative, such "
                f"as that with {without[0]}: each passage in them is a positive of each query, so "
                f"they teach nothing. Add negatives or other queries,{shuffle} or raise "
                "train.batch_size."
            )
