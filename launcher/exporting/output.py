"""An export's folder: whether it is done, what may be replaced, and putting the new one there."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.config.export import ExportConfig
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.exporting import report
from launcher.exporting.report import ExportReport
from launcher.inference.trained import result_fingerprint
from launcher.merging.inputs import some
from launcher.runs.folder import RunFolder
from launcher.swapping import Place


@dataclass(frozen=True)
class ExportJob:
    run: RunFolder
    config: Config
    settings: ExportConfig
    elsewhere: Path | None = None
    replace: bool = False

    @property
    def output(self) -> Path:
        return (self.elsewhere or self.run.exports / self.settings.name).resolve()

    @property
    def place(self) -> Place:
        return Place(self.output, "export", report.survey, _is_weights)

    @cached_property
    def about(self) -> dict[str, str]:
        asked = self.settings.model_dump(mode="json", exclude={"llama_cpp"})
        return {"weights": result_fingerprint(self.run), "settings": json.dumps(asked)}

    def done(self) -> ExportReport | None:
        """The report, if this very export is there and whole."""
        found = None if self.replace else report.survey(self.output)
        if not found or found.about != self.about or report.damage(found):
            return None
        return report.read(self.output)

    def removable(self) -> list[str]:
        """The files of an earlier export. Refuses an output that holds anything else."""
        output = self.output
        advice = f"Move that away, or {'choose another' if self.elsewhere else 'give an'} --output."
        if os.path.lexists(output) and not output.is_dir():
            raise InputError(f"{output} is a file. {advice}")
        found = report.survey(output)
        damaged = list(filter(_is_weights, found.changed))
        if yours := [name for name in (*found.foreign, *found.changed) if name not in damaged]:
            raise InputError(
                f"{output} holds {some(yours)}, which no export wrote like that, so it is not "
                f"replaced. {advice}"
            )
        if found.sizes and (self.elsewhere or damaged) and not self.replace:
            raise InputError(
                f"{output} holds another export, or one that has changed. `export --replace` "
                "writes it anew, and the old one goes only once the new one is checked."
            )
        if Path.cwd().is_relative_to(output):
            raise InputError(f"{output} is the working directory. Choose a folder inside it.")
        return list(found.sizes)

    @contextmanager
    def staged(self) -> Iterator[tuple[Path, Path]]:
        """A folder that becomes the output if the block succeeds, and one for scratch files."""
        place = self.place
        with place.claimed(), place.partial() as folder, place.partial() as scratch:
            yield folder, scratch
            place.seal(folder, report.KIND, self.about)
            place.swap(folder, self.removable())  # Asked again, for this may have taken an hour.


def _is_weights(name: str) -> bool:
    return name.endswith((".gguf", ".safetensors"))


def jobs_of(run: RunFolder, config: Config) -> list[ExportJob]:
    return [ExportJob(run, config, settings) for settings in config.export]
