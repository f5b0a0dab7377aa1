"""Only launcher/compat/ uses a library's private API, and importing it costs nothing."""

import ast
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import launcher
from launcher.compat.patching import assign, replaced

PACKAGE = Path(launcher.__file__).parent
PUBLIC = {"_replace", "_asdict", "_fields", "_make", "_exit"}
"""The standard library documents these, despite their underscore."""
INTERNAL = (
    "datasets.data_files",
    "datasets.load",
    "datasets.utils",
    "deepspeed.ops",
    "deepspeed.runtime",
    "submitit.slurm",
    "tensorboard.compat",
    "tensorboard.summary.writer",
    "torch.distributed.distributed_c10d",
    "transformers.conversion_mapping",
    "transformers.core_model_loading",
    "transformers.dynamic_module_utils",
)
"""Modules that are private without an underscore."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in PUBLIC


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def own_names(tree):
    """The attributes and methods that a file's classes define."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_self(node.value):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member.name
                elif isinstance(member, ast.AnnAssign):
                    yield ast.unparse(member.target)


def private_uses(tree, own):
    for node in ast.walk(tree):
        names, modules = [], []
        match node:
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Call(
                func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                names = [name]
            case ast.Import():
                modules = [alias.name for alias in node.names]
            case ast.ImportFrom():
                modules = [f"{node.module}.{alias.name}" for alias in node.names]
        for name in names:
            if (is_private(name) and name not in own) or name.startswith("ds_"):
                yield node.lineno, name
        for module in modules:
            if module.startswith(INTERNAL) or any(map(is_private, module.split(".")[1:])):
                yield node.lineno, module


def test_no_private_name_of_a_library_is_used_outside_compat():
    paths = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("compat/*.py"))
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in sorted(paths)}
    own = {name for tree in trees.values() for name in own_names(tree)}
    found = [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in private_uses(tree, own)
    ]
    assert found == [], "Move these into launcher/compat/, with a test."


@pytest.mark.parametrize(
    "line",
    [
        "model._weight_conversions = []",
        "getattr(config, '_attn_implementation', None)",
        "parameter.ds_tensor",
        "import torch._dynamo",
        "from peft.utils import _freeze_adapter",
        "from transformers import core_model_loading",
    ],
)
def test_each_kind_of_private_use_is_found(line):
    assert len(list(private_uses(ast.parse(line), own=set()))) == 1


def test_each_file_has_a_test_and_imports_no_library():
    libraries = {path.stem for path in PACKAGE.glob("compat/*.py")} - {"__init__", "patching"}
    assert all(Path(__file__).with_name(f"test_{name}.py").exists() for name in libraries)
    script = "".join(f"import launcher.compat.{name}\n" for name in libraries)
    script += f"import sys; print(sorted(sys.modules.keys() & {libraries}))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_an_attribute_that_has_gone_cannot_be_patched():
    with pytest.raises(AttributeError, match="gone"):
        assign(SimpleNamespace(), "gone", 1)
    with pytest.raises(AttributeError, match="gone"), replaced(SimpleNamespace(), "gone", 1):
        pass


def test_a_patch_is_undone_after_an_error_and_leaves_no_copy_in_a_subclass():
    class Parent:
        value = 1

    class Child(Parent):
        pass

    for owner in (Parent, Child):
        with pytest.raises(KeyError), replaced(owner, "value", 2):
            assert Child.value == 2
            raise KeyError
        assert Child.value == 1 and "value" not in vars(Child)
