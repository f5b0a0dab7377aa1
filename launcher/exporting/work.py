"""What each format is given to write and check one export."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.artifacts.card import Card
from launcher.config.export import ExportConfig
from launcher.evaluation.subjects import model_files
from launcher.exporting.comparison import ServerCheck
from launcher.exporting.output import ExportJob
from launcher.exporting.reference import Reference
from launcher.exporting.report import ExportReport
from launcher.merging import inputs, stage
from launcher.runs import card
from launcher.runs.moves import is_numbered


@dataclass
class ExportWork:
    job: ExportJob
    reference: Reference
    folder: Path
    scratch: Path
    report: ExportReport

    @property
    def settings(self) -> ExportConfig:
        return self.job.settings

    @property
    def check(self) -> ServerCheck:
        return ServerCheck(self.reference, self.settings, self.report)

    @cached_property
    def card(self) -> Card:
        return card.of_run(self.job.run)

    @property
    def name(self) -> str:
        """For a server's list of models."""
        path = self.job.run.path
        name = path.parent.name if is_numbered(path) else path.name
        return re.sub(r"[^a-z0-9.]+", "-", name.lower()).strip("-.")[:60] or "tuned"

    def can_check(self, server: str, program: object, what: str | None = None) -> bool:
        """If not, the report says what is left unchecked, and why."""
        if self.settings.check and program:
            print(f"checking with {server}", flush=True)
            return True
        why = f"{server} is not installed" if self.settings.check else "the check was turned off"
        text = f"{what or 'prompts, stop tokens, answers and loss'}, as {why}."
        self.report.not_checked += [text] * (text not in self.report.not_checked)
        return False

    def whole_model(self) -> Path:
        """The run's merge of its result, or else one that is made for this export."""
        run, plan = self.job.run, self.reference.trained.plan
        if not plan.init_from:
            return plan.model.path
        merged = model_files(run)[1]
        if merged and stage.is_of_result(run):
            return merged
        if not (output := self.scratch / "merged").exists():
            print("merging", flush=True)
            options = stage.options_of(run, self.job.config)
            stage.merge(
                inputs.MergeJob(
                    adapters=[inputs.find_adapter(str(run.path))],
                    base=plan.model,
                    output=output,
                    options=options.model_copy(update={"device": "cpu"}),
                    trust_remote_code=self.job.config.model.trust_remote_code,
                )
            )
        return output
