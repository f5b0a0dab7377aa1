"""An output is skipped, refused or swapped, and never left half done."""

import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import time

import pytest
import torch

from launcher import swapping
from launcher.config.merge import MergeConfig
from launcher.errors import InputError, RunError
from launcher.merging import output as outputs
from launcher.merging import stage, tensors, writing
from launcher.merging.report import REPORT_FILE, read_complete
from tests.merging import cases
from tests.test_locks import DVS, WORKS, flock_with


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_same_merge_is_skipped_and_another_needs_replace(lora, tmp_path):
    output = tmp_path / "merged"
    assert not stage.merge(cases.job(lora, output))[1]
    earlier = content(output)
    assert stage.merge(cases.job(shutil.copytree(lora, tmp_path / "moved"), output))[1]
    for other in ({"dtype": "float16"}, {"weights": [0.5]}):
        with pytest.raises(InputError, match=r"other inputs.*--replace"):
            cases.merge(lora, output, **other)
    assert content(output) == earlier
    cases.merge(lora, output, replace=True, format="bin")
    assert "model.safetensors" not in content(output)
    assert sorted(tmp_path.glob("*/")) == [output, tmp_path / "moved"]


@pytest.mark.parametrize("name", ["model.safetensors", REPORT_FILE])
def test_a_half_written_folder_is_not_taken_for_a_finished_merge(lora, name, tmp_path):
    output = tmp_path / "merged"
    cases.merge(lora, output)
    os.truncate(output / name, 100)
    with pytest.raises(InputError, match=f"not a finished merge: {name}"):
        cases.merge(lora, output)
    assert not stage.merge(cases.job(lora, output, replace=True))[1]
    assert read_complete(output)


def test_the_base_and_the_adapter_are_never_written_over(bases, lora, tmp_path):
    base = shutil.copytree(bases("llama"), tmp_path / "models/base")
    adapter = shutil.copytree(lora, tmp_path / "adapters/one")
    links = shutil.copytree(base, tmp_path / "links", copy_function=os.symlink)
    for named, output in [
        (base, base),
        (base, adapter),
        (base, base.parent),
        (base, base / "in"),
        (links, base),
    ]:
        with pytest.raises(InputError, match="would write over"):
            cases.merge(adapter, output, base=named, replace=True)


def test_a_merge_that_lost_its_lease_publishes_nothing(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", flock_with(DVS))
    job = cases.job(lora, tmp_path / "merged")
    with outputs.place(job.output).claimed(), pytest.raises(RunError, match="took over its lock"):
        shutil.rmtree(tmp_path / ".merged.lock.lease")
        with outputs.staged(job) as folder:
            (folder / "config.json").write_text("{}")
    assert [path.name for path in tmp_path.iterdir()] == [".merged.lock"]


@pytest.mark.parametrize("number", [WORKS, DVS])
def test_two_merges_do_not_write_one_output(lora, tmp_path, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", flock_with(number))
    claim = outputs.place(tmp_path / "merged").claimed()
    with claim, pytest.raises(RunError, match="Another merge"):
        cases.merge(lora, tmp_path / "merged")


@pytest.mark.parametrize("format", ["safetensors", "bin"])
def test_out_of_room_leaves_the_earlier_output(lora, format, tmp_path):
    output = tmp_path / "merged"
    cases.merge(lora, output, dtype="float16")
    earlier = content(output)
    job = cases.job(lora, output, replace=True, format=format)

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(RunError, match="no room"):
            stage.merge(job)

    assert os.waitpid(forked(limited), 0)[1] == 0
    assert content(output) == earlier
    assert list(tmp_path.glob("*/")) == [output]
    assert stage.merge(job)[0].dtype == "float32"


def forked(work):
    """A child that need not import torch again."""
    if child := os.fork():
        return child
    try:
        # The parent's thread pool does not exist here.
        sys.modules["torch"].set_num_threads(1)
        signal.alarm(60)
        work()
        os._exit(0)
    finally:
        os._exit(1)


def check_after_kill(job, earlier):
    """The output is the earlier one or the new one, and running again succeeds and tidies up."""
    report = read_complete(job.output)
    assert content(job.output) == earlier or report.fingerprint == job.fingerprint
    assert list(job.output.parent.glob("[!.]*")) == [job.output]
    assert stage.merge(job)[0].fingerprint == job.fingerprint
    assert list(job.output.parent.glob("*/")) == [job.output]


def restore(output, earlier):
    shutil.rmtree(output)
    output.mkdir()
    for name, data in earlier.items():
        (output / name).write_bytes(data)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.slow)])
def test_killed_before_any_change_to_the_disk_it_leaves_a_whole_output(lora, stride, tmp_path):
    output = tmp_path / "merged"
    cases.merge(lora, output, dtype="float16")
    earlier = content(output)
    job = cases.job(lora, output, replace=True)

    def killed_at(moment):
        events = itertools.count()

        def watch(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            changes = writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
            if changes and next(events) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        stage.merge(job)

    for moment in itertools.count(0, stride):
        status = os.waitpid(forked(lambda moment=moment: killed_at(moment)), 0)[1]
        check_after_kill(job, earlier)
        if status != signal.SIGKILL:
            break
        restore(output, earlier)
    assert status == 0
    assert moment > 50


@pytest.mark.slow
def test_killed_at_random_times_it_leaves_a_whole_output(lora, tmp_path):
    output = tmp_path / "merged"
    seconds = sum(cases.merge(lora, output, dtype="float16").seconds.values())
    earlier = content(output)
    job = cases.job(lora, output, replace=True)
    draw = random.Random(0)
    for _ in range(20):
        child = forked(lambda: stage.merge(job))
        time.sleep(draw.uniform(0, 2 * min(seconds, 1)))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        check_after_kill(job, earlier)
        restore(output, earlier)


def test_without_an_atomic_swap_the_earlier_output_is_put_back(lora, tmp_path, monkeypatch):
    output = tmp_path / "merged"
    cases.merge(lora, output, dtype="float16")
    earlier = content(output)
    monkeypatch.setattr(swapping, "_exchange", lambda *_: False)
    job = cases.job(lora, output, replace=True)

    def killed_between_the_renames():
        def watch(event, arguments):
            if event == "os.rename" and str(arguments[1]) == str(output):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        stage.merge(job)

    assert os.waitpid(forked(killed_between_the_renames), 0)[1] == signal.SIGKILL
    assert stage.merge(cases.job(lora, output, dtype="float16"))[1]
    assert content(output) == earlier
    assert stage.merge(job)[0].dtype == "float32"
    assert list(tmp_path.glob("*/")) == [output]


def test_neighbours_in_the_order_of_writing_lie_in_different_shards(tmp_path):
    layout = {name: tensors.Spec(torch.float32, (1024,)) for name in "abcdef"}
    options = MergeConfig.model_construct(max_shard_size=3 * 4096)
    order = writing.across_files(tensors.create_weights(tmp_path, layout, options))
    assert [set(order[start : start + 2]) for start in (0, 2, 4)] == [*map(set, ("ad", "be", "cf"))]
