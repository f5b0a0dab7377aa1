"""What the descriptions of the tasks on queries and passages share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PositiveInt

from launcher.config.fields import Conflict
from launcher.config.mining import TEACHER, MineConfig, MineOrSwitch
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
    mine: MineOrSwitch = None
    """`true`, or a mapping of options, adds hard negatives to the rows before training."""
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
    takes_encoder_models = truncates = takes_corpus = True
    query_metric: ClassVar[str] = "ndcg@10"

    @property
    def mining(self) -> MineConfig | None:
        return self.mine

    def parse_row(self, config: "Config", file: Any, value: Any, ledger: Any) -> Any:
        from launcher.data import retrieval

        row = retrieval.parse(value, file.columns, ledger, self.reranks)
        is_alone = not row.negatives and retrieval.stands_alone(file.path)
        if type(row) is retrieval.Query and (is_alone or (self.reranks and not self.mine)):
            retrieval.require_negative(row, is_alone)
        if self.distill and isinstance(row, retrieval.Labelled):
            raise retrieval.UnknownColumns('task.distill needs rows with "pos", and no label.')
        if not self.distill:
            retrieval.leave_scores(value, file.columns, ledger)
        elif not (self.mine and self.mine.teacher):
            retrieval.require_scores(row)
        return row

    def cache_key(self, config: "Config", model: Any, data: Any) -> list[Any]:
        """How the model is to be used is saved with the tokenizer, and may come from the base."""
        from launcher.data.retrieval import stands_alone

        alone = [stands_alone(file.path) for file in data.files]
        return [self.model_dump(exclude={"temperature"}), model.fingerprint, alone]

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        if self.group_size == 1 and (config.train.batch_size == 1 or self.reranks):
            yield ("task.group_size",), "1 leaves a query no negative, so nothing would be learnt."
        if self.mine:
            yield from self._mining_conflicts(config, self.mine)
        elif config.data.corpus and self.reranks:
            yield ("data.corpus",), "a reranker needs a retriever for it. Set task.mine.model."
        elif config.data.corpus and not (config.holds_out or config.federated):
            yield ("data.corpus",), "nothing would search it. Give data.eval or data.eval_size."

    def _mining_conflicts(self, config: "Config", mine: MineConfig) -> Iterator[Conflict]:
        if config.federated:
            yield ("task.mine", "federated"), "would hand the clients each other's passages."
        if config.long_rows != "truncate":
            yield ("data.long_rows", "task.mine"), "must be truncate, as mined texts may be long."
        if self.distill and mine.negatives and not mine.teacher:
            yield ("task.distill", "task.mine"), f"needs scores for the negatives. Set {TEACHER}."
        if mine.teacher and not self.distill:
            yield (TEACHER, "task.distill"), "is only learnt from with task.distill: true."
        if self.distill and self.reranks and not mine.teacher and not mine.negatives:
            yield ("task.distill", "task.mine"), f"needs the candidates' scores. Set {TEACHER}."
        if not (mine.negatives or mine.teacher or self.reranks):
            yield ("task.mine.negatives",), "0 leaves nothing to mine. Leave task.mine out."

    def check_batches(self, config: "Config", batches: Iterable[Any]) -> None:
        """An odd step without a negative, such as an epoch's last, is harmless."""
        from launcher.data.queries import Row, has_negative

        if self.mine and self.mine.negatives:
            return
        tried, without, labels = 0, [], set[int]()
        plain = False
        for examples, indices, step in batches:
            rows = [Row.of(examples, index) for index in indices]
            drawn = [
                row.drawn(self.group_size, config.train.seed, step, index)
                for row, index in zip(rows, indices, strict=True)
            ]
            tried += 1
            labels |= {one.role for group in drawn for one in group if one.is_labelled}
            plain |= not all(row.is_labelled for row in rows)
            without += [examples.origin(indices[0])] * (not has_negative(rows, drawn))
        if len(labels) == 1 and not plain:
            raise InputError(
                "data.train: all the labels that were tried are the same, so they teach nothing. "
                "Add rows with the other label. If all are 1, task.mine finds negatives."
            )
        if 2 * len(without) > tried:
            shuffle = "" if config.data.shuffle else " set data.shuffle: true,"
            raise InputError(
                f"data.train: {len(without)} of the {tried} batches tried hold no negative, such "
                f"as that with {without[0]}: each passage in them is a positive of each query, so "
                f"they teach nothing. Add negatives or other queries,{shuffle} or raise "
                "train.batch_size."
            )
