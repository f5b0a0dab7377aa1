"""The user's llama.cpp: finding its programs, and calling its converter and its quantizer."""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.artifacts.files import read_settings
from launcher.cluster.ranks import start
from launcher.config.export import ExportConfig
from launcher.errors import InputError, RunError
from launcher.runs.logs import last_lines

CONVERTER, QUANTIZER, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_DEBIAN_SCRIPTS = "usr/share/doc/llama.cpp-tools/scripts"
_DEBIAN_PACKAGES = (
    "usr/share/llama.cpp/llama.cpp-tools/conversion",
    "usr/lib/python3/dist-packages/gguf",
)
_HOW_TO_GET = {
    CONVERTER: "Get it with `git clone https://github.com/ggml-org/llama.cpp`, and install none of "
    "its requirements. Debian has it in llama.cpp-tools.",
    QUANTIZER: "Build llama.cpp, or get it with `conda install -c conda-forge llama.cpp`.",
}
_KNOWN_FAILURES = {
    "pre-tokenizer was not recognized": "does not know this model's tokenizer",
    "is not supported": "does not know this model's architecture",
}


class ToolMissing(InputError):
    pass


@dataclass(frozen=True)
class LlamaCpp:
    folders: tuple[Path, ...]

    @classmethod
    def of(cls, settings: ExportConfig, variables: Mapping[str, str] = os.environ) -> "LlamaCpp":
        roots = map(Path, filter(None, [settings.llama_cpp, variables.get("LLAMA_CPP")]))
        inner = ("", "bin", "build/bin", _DEBIAN_SCRIPTS)
        folders = [root / name for root in roots for name in inner]
        folders += map(Path, os.get_exec_path(variables))
        return cls(tuple(path.absolute() for path in [*folders, Path("/", _DEBIAN_SCRIPTS)]))

    def find(self, name: str) -> Path | None:
        return next((one / name for one in self.folders if os.path.isfile(one / name)), None)  # noqa: PTH113

    def require(self, name: str) -> Path:
        if found := self.find(name):
            return found
        raise ToolMissing(
            f"export: needs llama.cpp's {name}, which is not on the PATH. {_HOW_TO_GET[name]} Then "
            "name its folder in export.llama_cpp, --llama-cpp or $LLAMA_CPP."
        )

    def convert(
        self,
        model: Path,
        target: Path,
        options: Sequence[str],
        trusted: bool,
        tokenizer: Mapping[str, Any] | None = None,
    ) -> None:
        """`tokenizer` has settings that the converter is to find in tokenizer_config.json."""
        script = self.require(CONVERTER).resolve()
        with tempfile.TemporaryDirectory(prefix="launcher-convert-") as name:
            view, packages = Path(name, "model"), Path(name, "packages")
            _link(model, view, trusted, tokenizer or {})
            _link_debian_packages(script, packages)
            paths = filter(None, [str(packages), os.environ.get("PYTHONPATH")])
            variables = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
            command = [*_interpreter(script), script, view, "--outfile", target, *options]
            if said := failure_of(command, Path(name, "log"), variables):
                raise _converter_error(script, said)

    def quantize(self, source: Path, target: Path, kind: str, overrides: Sequence[str]) -> None:
        """The kind `copy` changes only the metadata."""
        options = [word for one in overrides for word in ("--override-kv", one)]
        command = [self.require(QUANTIZER), *options, source, target, kind.upper(), str(threads())]
        if said := failure_of(command, source.with_suffix(".log")):
            raise RunError(f"{QUANTIZER} failed: {' '.join(said[-3:])}")


def threads() -> int:
    usable = len(os.sched_getaffinity(0))
    return min(int(os.environ.get("OMP_NUM_THREADS", usable)), usable)


def failure_of(
    command: Sequence[object], log: Path, variables: Mapping[str, str] | None = None
) -> list[str]:
    """Run a program. If it fails, these are the last lines that it wrote."""
    process = start(
        list(map(str, command)), log, {**os.environ, **(variables or {})}, signal.SIGKILL
    )
    try:
        code = process.wait()
    finally:
        process.kill()
    said = [line.strip() for line in last_lines(log) if line.strip()]
    return [*said, *[f"It ended with code {code}."] * (code < 0 or not said)] if code else []


def _interpreter(script: Path) -> list[str]:
    """A package may have given it a Python of its own, or put a wrapper in its place."""
    with script.open("rb") as file:
        first = file.readline(200).split()
    has_own = first and first[0].startswith(b"#!") and not first[-1].startswith(b"python")
    return [] if has_own and os.access(script, os.X_OK) else [sys.executable]


def _link(model: Path, view: Path, trusted: bool, tokenizer: Mapping[str, Any]) -> None:
    """The converter runs a model's own code unasked, so it is shown none that is not trusted."""
    view.mkdir()
    for path in model.iterdir():
        if trusted or path.suffix != ".py":
            (view / path.name).symlink_to(path)
    if tokenizer and (path := view / "tokenizer_config.json").is_file():
        settings = read_settings(view, path.name) | dict(tokenizer)
        path.unlink()
        path.write_text(json.dumps(settings))


def _link_debian_packages(script: Path, packages: Path) -> None:
    """Debian puts them where only its own Python looks, beside others that must stay hidden."""
    packages.mkdir()
    if str(script.parent).endswith(_DEBIAN_SCRIPTS):
        root = Path(str(script.parent).removesuffix(_DEBIAN_SCRIPTS))
        for package in filter(Path.is_dir, (root / name for name in _DEBIAN_PACKAGES)):
            (packages / package.name).symlink_to(package)


def _converter_error(script: Path, said: list[str]) -> Exception:
    if "No space left" in said[-1] or "Disk quota" in said[-1]:
        return RunError(f"{CONVERTER} failed: {said[-1]}")
    for sign, problem in _KNOWN_FAILURES.items():
        if sign in said[-1]:
            return InputError(
                f"export: {script} {problem}. Update llama.cpp, or serve the merged model with "
                "vLLM or transformers."
            )
    return InputError(f"export: {script} fails on this model: {said[-1]}")
