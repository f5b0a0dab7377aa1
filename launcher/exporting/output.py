"""An export's folder: whether it is done, what may be replaced, and putting the new one there."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher import atomic, locks, manifest
from launcher.config.export import ExportConfig
from launcher.config.schema import Config
from launcher.errors import InputError, RunError
from launcher.exporting import report
from launcher.exporting.report import ExportReport
from launcher.inference.trained import result_fingerprint
from launcher.merging.inputs import some
from launcher.runs.folder import RunFolder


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

    @cached_property
    def about(self) -> dict[str, str]:
        asked = self.settings.model_dump(mode="json", exclude={"llama_cpp"})
        return {"weights": result_fingerprint(self.run), "settings": json.dumps(asked)}

    def done(self) -> ExportReport | None:
        """The report, if this very export is there and whole."""
        is_the_same = report.survey(self.output).about == self.about
        if self.replace or not is_the_same or report.problem(self.output):
            return None
        return report.read(self.output)

    def removable(self) -> list[str]:
        """The files of an earlier export. Refuses an output that holds anything else."""
        output = self.output
        advice = f"Move that away, or {'choose another' if self.elsewhere else 'give an'} --output."
        if os.path.lexists(output) and not output.is_dir():
            raise InputError(f"{output} is a file. {advice}")
        found = report.survey(output)
        damaged = [name for name in found.changed if name.endswith((".gguf", ".safetensors"))]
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
        output = self.output
        with ExitStack() as stack:
            try:
                stack.enter_context(locks.held(lock_of(output), wait=False))
            except locks.Busy:
                raise RunError(f"Another export is writing {output}. Wait for it.") from None
            for leftover in atomic.leftovers(output):
                shutil.rmtree(leftover, ignore_errors=True)
            folder, scratch, earlier = (atomic.partial_path(output) for _ in range(3))
            for path in (folder, scratch):
                path.mkdir()
                stack.callback(shutil.rmtree, path, ignore_errors=True)
            yield folder, scratch
            manifest.write(folder, report.KIND, None, **self.about)
            for path in [*folder.rglob("*"), folder]:
                atomic.sync(path)
            own = self.removable()  # Asked again, for this may have taken an hour.
            if output.exists():
                output.rename(earlier)
            folder.rename(output)
            atomic.sync(output.parent)
            manifest.remove(earlier, own)


def lock_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.lock")


def jobs_of(run: RunFolder, config: Config) -> list[ExportJob]:
    return [ExportJob(run, config, settings) for settings in config.export]
