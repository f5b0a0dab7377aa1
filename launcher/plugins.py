"""Users' code, named as `file.py:name` or `package.module:name`.

Its source is read once, when the config is loaded, and is stored with the run. Every process then
imports that copy, so an edit does not change a run that is queued or under way.
"""

import ast
import hashlib
import inspect
import io
import json
import linecache
import sys
import tokenize
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import CodeType
from typing import Any, Literal

from pydantic import BaseModel

from launcher import secrets
from launcher.errors import InputError, did_you_mean

MAX_SOURCE = 4 * 2**20
_PREFIX = "_launcher_plugin_"
_LIBRARIES = {
    *("launcher", "torch", "numpy", "transformers", "tokenizers", "peft", "accelerate"),
    *("deepspeed", "datasets", "trl"),
}
"""Even if they are installed from a checkout, since they must not be imported a second time."""


class NotInstalled(ValueError):
    """This interpreter has no such module, though the job's may."""


class SourceFile(BaseModel):
    path: Path
    text: str


class Plugin(BaseModel):
    """One reference, with its module and the modules beside it that it imports."""

    module: str
    name: str
    modules: dict[str, SourceFile]

    @property
    def digest(self) -> str:
        """Of the source alone, so the files may move."""
        texts = [self.modules[self.module].text, *sorted(m.text for m in self.modules.values())]
        return hashlib.sha256(json.dumps([self.name, texts]).encode()).hexdigest()

    def load(self, key: str) -> Any:
        """The object that it names. `key` is the config's, for errors."""
        _importer.serve(self.modules)
        with self.running(key), redirect_stdout(sys.stderr):  # Stdout may be for JSON.
            module = import_module(self.module)
        if not hasattr(module, self.name):
            names = [name for name in vars(module) if not name.startswith("_")]
            raise InputError(
                f"{key}: {self.modules[self.module].path} defines no {self.name}."
                + did_you_mean(self.name, names)
            )
        return getattr(module, self.name)

    def function(self, key: str, argument: str) -> Callable[[Any], Any]:
        """What `load` gives, if that can be called with one argument."""
        found: Callable[[Any], Any] = self.load(key)
        try:
            inspect.signature(found).bind(None)
        except TypeError:
            problem = f"must be a function of one argument, as in `def {self.name}({argument}):`."
            raise InputError(self.says(key, problem)) from None
        except ValueError:  # Compiled code may not tell its signature.
            pass
        return found

    def says(self, key: str, problem: str, method: str | None = None) -> str:
        """A sentence about the object, or one of its methods, with the line that defines it."""
        file, names = self.modules[self.module], [self.name, *filter(None, [method])]
        place, body = str(file.path), ast.parse(file.text).body
        for name in names:
            for node in [node for node in body if getattr(node, "name", None) == name][-1:]:
                place, body = f"{file.path}:{node.lineno}", getattr(node, "body", [])
        return f"{key}: {place}: {'.'.join(names)} {problem}"

    def last_own(self, frames: Iterable[traceback.FrameSummary]) -> traceback.FrameSummary | None:
        own = {str(file.path) for file in self.modules.values()}
        return next((frame for frame in [*frames][::-1] if frame.filename in own), None)

    @contextmanager
    def running(self, key: str, kind: type[Exception] = InputError) -> Iterator[None]:
        """An exception that passed through the user's code becomes `kind`, with their own line."""
        try:
            yield
        except (Exception, SystemExit) as error:
            where = self.last_own(traceback.extract_tb(error.__traceback__))
            if not where or isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
                raise
            cause = f"{type(error).__name__}: {error}"
            raise kind(
                f"{key}: {where.filename}:{where.lineno}: {cause}\n    {where.line}"
            ) from None


class Plugins(BaseModel):
    format: Literal[1] = 1
    by_key: dict[str, Plugin] = {}


def is_reference(text: str) -> bool:
    return ":" in text


def pin(reference: str) -> Plugin:
    """Nothing is executed. Raises ValueError, with a sentence for the user."""
    place, _, name = reference.rpartition(":")
    is_file = place.endswith(".py")
    if not (name.isidentifier() and (is_file or all(map(str.isidentifier, place.split("."))))):
        raise ValueError("must name code as file.py:name or package.module:name.")
    if is_file:
        path = Path(place)
        if not path.is_file():
            near = did_you_mean(path.name, (other.name for other in path.parent.glob("*.py")))
            raise ValueError(f"there is no file {path}.{near}")
        # Under a name of its own, since the file's may be that of an installed module.
        module = _PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
        found, beside = {module: _read(path)}, path.parent
    else:
        module, beside, top = place, None, place.partition(".")[0]
        if not (root := _root_of(top)):
            raise NotInstalled(
                f"there is no module {top} here. Install it, or name a file: {top}.py:name."
            )
        found = dict(_modules_in(root, [module]))
        if module not in found:
            raise ValueError(f"{root / top} has no module {module} that is written in Python.")
    waiting = list(found)
    while waiting:
        imported = _imports(waiting[-1], found[waiting.pop()])
        for one in imported:
            root = _own_root(one.partition(".")[0], beside)
            for other, file in _modules_in(root, [one]) if root else ():
                if other not in found:
                    found[other] = file
                    waiting.append(other)
        if sum(len(file.text) for file in found.values()) > MAX_SOURCE:
            raise ValueError("imports over 4 MiB of source. Install that code as a package.")
    for file in found.values():
        if line := _line_of_secret(file.text):
            raise ValueError(f"{file.path}:{line}: {secrets.READ_IT_INSTEAD}")
    return Plugin(module=module, name=name, modules=found)


def clashes(plugins: dict[str, Plugin]) -> Iterator[tuple[str, str]]:
    """Each key that imports another file under a module's name than an earlier one, and why."""
    paths: dict[str, Path] = {}
    for key, plugin in plugins.items():
        for name, file in plugin.modules.items():
            if (first := paths.setdefault(name, file.path)) != file.path:
                yield key, f"{file.path} and {first} would both be the module {name}. Rename one."


def _line_of_secret(source: str) -> int | None:
    """In a string or a comment, since a variable's name may look like a token."""
    if secrets.TOKEN.search(source):
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type != tokenize.NAME and (found := secrets.TOKEN.search(token.string)):
                return token.start[0] + token.string.count("\n", 0, found.start())
    return None


def _root_of(top: str) -> Path | None:
    """The folder from which Python would import this top-level module or package."""
    # A module that we serve has our spec, which says nothing of where Python looks.
    is_loaded = top in _importer.modules or top == "__main__"
    spec = PathFinder.find_spec(top) if is_loaded else find_spec(top)
    places = [*(spec.submodule_search_locations or ()), spec.origin] if spec else []
    return Path(places[0]).parent if places and places[0] else None


def _own_root(top: str, beside: Path | None) -> Path | None:
    """Where the user's own module of that name lies. A library is not theirs, and goes first."""
    if top in sys.stdlib_module_names or top in _LIBRARIES:
        return None
    root = _root_of(top)
    if root and {"site-packages", "dist-packages"} & set(root.parts):
        return None
    if beside and (_file_of(beside / top) or (not root and (beside / top).is_dir())):
        return beside
    return root


def _modules_in(root: Path, names: Iterable[str]) -> Iterator[tuple[str, SourceFile]]:
    """Those of these that lie there, each after its packages."""
    for name in names:
        parts = name.split(".")
        files = [_file_of(root.joinpath(*parts[:depth])) for depth in range(1, len(parts) + 1)]
        for depth, file in enumerate(files, 1) if any(files) else ():
            folder = root.joinpath(*parts[:depth])
            if file:
                yield ".".join(parts[:depth]), _read(file)
            elif any(files[depth:]):  # A package without an __init__.py.
                yield ".".join(parts[:depth]), SourceFile(path=folder / "__init__.py", text="")


def _file_of(place: Path) -> Path | None:
    return next(filter(Path.is_file, (place / "__init__.py", Path(f"{place}.py"))), None)


def _read(path: Path) -> SourceFile:
    try:
        if path.stat().st_size > MAX_SOURCE:
            raise ValueError(f"{path} is larger than 4 MiB.")
        return SourceFile(path=path, text=decode_source(path.read_bytes()))
    except (OSError, SyntaxError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read: {error}.") from None


def _imports(module: str, file: SourceFile) -> Iterator[str]:
    try:
        tree = ast.parse(file.text)
    except SyntaxError as error:
        line = (error.text or "").strip()
        raise ValueError(f"{file.path}:{error.lineno}: {error.msg}.\n    {line}") from None
    own = module.split(".")[: None if file.path.name == "__init__.py" else -1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level and module.startswith(_PREFIX):
            raise ValueError(
                f"{file.path}:{node.lineno}: a relative import needs a package. Name the code as "
                f"{file.path.parent.name}.{file.path.stem}:name, or import the module by its name."
            )
        elif isinstance(node, ast.ImportFrom) and node.level <= len(own):
            above = own[: len(own) - node.level + 1] if node.level else []
            base = ".".join([*above, *filter(None, [node.module])])
            yield from (f"{base}.{alias.name}" for alias in node.names)


class _Importer:
    """Serves the stored source, under the paths that the user knows."""

    def __init__(self) -> None:
        self.modules: dict[str, SourceFile] = {}

    def serve(self, modules: dict[str, SourceFile]) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        # One process may meet two versions, as when runs are compared.
        is_other = any(self.modules.get(name, file) != file for name, file in modules.items())
        for name in modules:
            if is_other or name not in self.modules:
                sys.modules.pop(name, None)
        self.modules |= modules

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if not (file := self.modules.get(name)):
            return None
        spec = ModuleSpec(name, _Loader(name, file), origin=str(file.path))
        spec.has_location = True
        if file.path.name == "__init__.py":
            spec.submodule_search_locations = [str(file.path.parent)]
        return spec


class _Loader(SourceFileLoader):
    """Python's own, so that a package finds its data files, but with the stored text."""

    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, str(file.path))
        self._text = file.text

    def get_code(self, fullname: str) -> CodeType:
        lines = self._text.splitlines(keepends=True)
        linecache.cache[self.path] = (len(self._text), None, lines, self.path)
        return compile(self._text, self.path, "exec")


_importer = _Importer()
