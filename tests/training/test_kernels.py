"""`engine.kernels` in whole runs, under each engine."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from launcher.config.schema import Config, EngineConfig
from launcher.distributed.control import Control
from launcher.errors import InputError
from launcher.models.kernels.custom import users_kernels
from launcher.runs import compiled, identity, warnings
from launcher.runs.folder import RunFolder, Setup
from launcher.stages import worker
from launcher.training import kernels
from tests import tiny
from tests.ranks import on_ranks
from tests.training import runs

OWN = """
import torch.distributed as dist

def for_norms(forward):
    def offer(module):
        return forward if type(module).__name__ == "LlamaRMSNorm" else None
    return offer

def own(module, hidden):
    return type(module).forward(module, hidden)

def off_on_one_rank(module, hidden):
    return own(module, hidden) * (1.001 if dist.get_rank() == 1 else 1)

right = for_norms(own)
wrong = for_norms(off_on_one_rank)

def no_function(module):
    return 3
"""
BUILT_IN = ["lora", "mlp", "rms_norm", "rope"]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("base"), "llama")


def train_uncompiled(world, run):
    torch.compile = lambda function, **_: function
    return worker.train(run, world, Control())


def said(run):
    return [text for text in warnings.of_stages(run) if "kernel" in text]


@pytest.mark.ranks
@pytest.mark.parametrize(
    "engine", ["zero3", *(pytest.param(one, marks=pytest.mark.slow) for one in ("ddp", "fsdp"))]
)
def test_a_kernel_that_is_wrong_on_one_rank_is_turned_off_with_a_note(engine, base, own, tmp_path):
    names = [f"{own}:wrong", *BUILT_IN]
    run = runs.new_run(tmp_path, base, train={"steps": 3}, engine={"kernels": names})
    runs.use(run, engine)
    on_ranks(2, train_uncompiled, run)
    assert run.read("setup", Setup).kernels == ["lora", "mlp", "rope"]
    (note,) = said(run)
    assert "the kernel own.py:wrong is turned off" in note and "LlamaRMSNorm, output 1" in note
    runs.assert_matches_reference(run, runs.by_reference(run))


@pytest.mark.ranks
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_compiled_kernels_give_the_references_result(engine, base, tmp_path):
    run = runs.new_run(tmp_path, base, train={"steps": 3}, engine={"kernels": BUILT_IN})
    runs.train(run, engine, ranks=2, checkpointing=engine == "fsdp")
    setup = run.read("setup", Setup)
    assert (setup.kernels, setup.compiled, said(run)) == (BUILT_IN, True, [])
    runs.assert_matches_reference(run, runs.by_reference(run))


def on_another_node(world, run, cache):
    from torch._dynamo.utils import counters

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    worker.train(run, world, runs.StopsAfter(run=run, lines=2))
    return [counters["inductor"][f"fxgraph_cache_{one}"] for one in ("miss", "hit")]


@pytest.mark.ranks
@pytest.mark.slow
def test_a_job_on_another_node_reuses_what_was_compiled(base, tmp_path):
    options = {"model": {"dtype": "bfloat16"}, "engine": {"kernels": ["rms_norm"]}}
    run = runs.new_run(tmp_path, base, **options)
    counts = [on_ranks(1, on_another_node, run, tmp_path / node) for node in ("one", "two")]
    assert counts == [[[2, 0]], [[0, 2]]]
    assert run.read("setup", Setup).kernels == ["rms_norm"]


def train_without_a_compiler(world, run):
    def missing(*_, **__):
        raise RuntimeError("g++ failed\nmain.cpp:1: fatal error: Python.h: No such file\nmore")

    torch.compile = missing
    return worker.train(run, world, Control())


@pytest.mark.ranks
def test_a_node_without_a_compiler_trains_with_one_note(base, own, tmp_path):
    names = [f"{own}:right", *BUILT_IN]
    run = runs.new_run(tmp_path, base, train={"steps": 3}, engine={"kernels": names})
    own.unlink()  # The run has its own copy.
    on_ranks(1, train_without_a_compiler, run)
    setup, (note,) = run.read("setup", Setup), said(run)
    assert (setup.kernels, setup.compiled) == (["own.py:right", "lora", "mlp", "rope"], False)
    assert "kernels run uncompiled" in note and "Python.h" in note
    runs.assert_matches_reference(run, runs.by_reference(run))


def config(kernels, steps=10):
    sections = {"model": {"name": "m"}, "data": {"train": "t"}, "train": {"steps": steps}}
    return Config(output="run", engine={"kernels": kernels}, **sections)


@pytest.mark.parametrize(
    ("choice", "device", "steps", "expected"),
    [
        ("auto", "cuda", 10, True),
        ("auto", "cpu", 10, False),
        ("auto", "cpu", 1000, True),
        (["rope"], "cpu", 10, True),
        ("none", "cuda", 1000, False),
    ],
)
def test_auto_compiles_on_a_cpu_only_for_a_long_run(choice, device, steps, expected):
    examples = np.full(100, 200).view(type("Rows", (np.ndarray,), {"lengths": np.full(100, 200)}))
    size = SimpleNamespace(layers=30, hidden=576)
    world = SimpleNamespace(size=1, device=torch.device(device))
    assert kernels.compiles(config(choice, steps), size, examples, world) == expected


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (["rmsnorm"], "no kernel rmsnorm.*Did you mean .?rms_norm"),
        (["rope", "rope"], "names rope twice"),
        ("rope", "must be auto, none, or a list"),
        (False, "must be auto, none, or a list"),
    ],
)
def test_a_wrong_choice_is_refused(value, problem):
    with pytest.raises(ValidationError, match=problem):
        EngineConfig(kernels=value)


def test_a_users_kernel_must_give_a_function(own):
    (offer,) = users_kernels(config([f"{own}:no_function"])).values()
    with pytest.raises(InputError, match=r"engine.kernels.0: .*own.py:\d+: no_function must"):
        offer(torch.nn.Identity())


def test_a_run_resumes_with_other_kernels(own):
    assert identity.changed_settings(config("none"), config([f"{own}:right"])) == []


@pytest.mark.parametrize("change", ["writable", "owner", "copied", "damaged", "torch"])
def test_compiled_code_is_loaded_only_if_it_is_the_users_own(change, tmp_path, monkeypatch):
    run, maker = RunFolder(tmp_path / "first"), "torch 2.9"
    run.state.mkdir(parents=True)
    compiled.write(run, maker, [b"some", b"code"])
    run = RunFolder(run.path.rename(tmp_path / "renamed"))
    assert compiled.read(run, maker) == [b"some", b"code"]
    (file,) = run.state.iterdir()
    if change == "writable":
        file.chmod(0o660)
    elif change == "owner":
        monkeypatch.setattr(os, "getuid", lambda: file.stat().st_uid + 1)
    elif change == "copied":
        run = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    elif change == "damaged":
        file.write_bytes(file.read_bytes()[:-1])
    else:
        maker = "torch 2.13"
    assert compiled.read(run, maker) == []


@pytest.mark.ranks
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
def test_dropout_on_a_four_bit_base_is_admitted(dtype, base, tmp_path):
    sections = {"model": {"quantize": "nf4", "dtype": dtype}, "adapter": {"lora_dropout": 0.1}}
    runs.train(run := runs.new_run(tmp_path, base, train={"steps": 2}, **sections))
    assert (run.read("setup", Setup).kernels, said(run)) == (BUILT_IN, [])
