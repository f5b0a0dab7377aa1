"""Runs on this machine, through the command line."""

import json
import shutil
import signal
import socket
import sys

import psutil
import pytest

from launcher.config.fields import format_size
from tests import tiny
from tests.driver import ROOT, Run
from tests.testbed import wait_until

pytestmark = pytest.mark.ranks


def test_finished_run_is_reported_and_not_done_again(undisturbed):
    result = undisturbed.result
    assert (result["state"], result["step"], result["steps"]) == ("completed", 100, 100)
    before, after = (line["eval_loss"] for line in undisturbed.lines() if "eval_loss" in line)
    assert after == result["eval_loss"] < before
    assert (undisturbed.path / "merged" / "model.safetensors").exists()

    assert "already done" in undisturbed.cli("submit", undisturbed.config)
    assert len(undisturbed.attempts()) == 1
    assert "step 100" in undisturbed.cli("logs", undisturbed.path, "--follow")
    listing = json.loads(undisturbed.cli("status", undisturbed.path.parent, "--json"))
    assert [run["run"] for run in listing] == [str(undisturbed.path)]


def test_run_resumes_after_ctrl_c_and_after_its_command_is_killed(tmp_path, llama, undisturbed):
    run = Run(tmp_path, llama, train={"checkpoint_steps": 7}, engine={"ranks_per_node": 2})
    command = run.launch("submit", run.config)
    run.wait_for_training(1)
    for pid, has_torch in ((command.pid, False), (run.pid(0), True)):
        assert any("libtorch" in one.path for one in psutil.Process(pid).memory_maps()) == has_torch
    command.send_signal(signal.SIGINT)
    assert "stopped" in run.finish(command, code=1)
    assert (run.path / "checkpoints" / f"step-{run.step()}").exists()

    command = run.launch("submit", run.config, "engine.ranks_per_node=1")
    run.wait_for_training(2)
    rank = psutil.Process(run.pid(0))
    command.kill()
    command.communicate()
    wait_until(lambda: not rank.is_running() or rank.status() == "zombie", "the orphan's end", 10)
    assert run.status()["error"] == "the train stage ended without a word"

    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ("--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}")
    program = ("-m", "launcher", "run", run.config, "engine.type=fsdp")
    run.finish(run.start(*torchrun, *meeting, *program, env={"GLOO_SOCKET_IFNAME": "lo"}))
    run.assert_ends_like(undisturbed)
    assert run.status()["state"] == "completed"


def test_changed_data_is_refused_and_restart_deletes_nothing(tmp_path, undisturbed):
    run = Run(tmp_path, undisturbed.path / "merged", steps=100, merge=True)
    shutil.copytree(undisturbed.path, run.path)
    tiny.write_jsonl(tmp_path / "train.jsonl", tiny.rows(44))
    refusal = run.cli("submit", run.config, code=2)
    assert "data.train: the content of" in refusal
    assert "model.name: was" in refusal
    assert "data.eval" not in refusal  # it has only moved

    # A signal while the model loads ends the attempt at once.
    command = run.launch("submit", run.config, "--restart")
    run.wait(lambda: (run.path / "earlier/1/state").exists() and run.attempts(), "the new run")
    run.signal(0, signal.SIGTERM)
    assert "received SIGTERM" in run.finish(command, code=1)
    assert not run.lines()
    for old in (path for path in undisturbed.path.rglob("*") if path.is_file()):
        if not old.relative_to(undisturbed.path).parts[0].startswith("."):  # locks stay
            kept = run.path / "earlier" / "1" / old.relative_to(undisturbed.path)
            assert kept.read_bytes() == old.read_bytes()


SHORT_OF_MEMORY = """
import sys
if "launcher.stages.rank" in sys.orig_argv:
    import torch
    embed = torch.nn.Embedding.forward
    def forward(self, ids):
        if ids.numel() > 300:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return embed(self, ids)
    torch.nn.Embedding.forward = forward
"""


def test_running_out_of_memory_lowers_the_token_budget(tmp_path, llama, undisturbed):
    (tmp_path / "sitecustomize.py").write_text(SHORT_OF_MEMORY)
    run = Run(tmp_path, llama, train={"retries": 0}, engine={"token_budget": 8192})
    result = run.submit(env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    # No micro-batch came near the budget, so halving that would have changed nothing.
    first, second = (attempt["token_budget"] for attempt in result["attempts"])
    assert first is None
    assert second <= 300
    assert f"{second} tokens" in result["warnings"][0]
    run.assert_ends_like(undisturbed)


def test_the_peak_memory_is_recorded_and_shown_beside_the_estimate(undisturbed):
    peaks = [line["peak_memory"] for line in undisturbed.lines() if "loss" in line]
    assert peaks == sorted(peaks)
    assert undisturbed.result["peak_memory"] == peaks[-1] > 2**27
    estimate = undisturbed.result["estimated_memory"]
    both = f"{format_size(peaks[-1])} per rank (estimated {format_size(estimate)})"
    assert f"peak {both}" in undisturbed.cli("status", undisturbed.path)
    assert f"peak memory: {both}" in undisturbed.logs()


BROKEN_RANK = """
import atexit, os, sys, time
if "launcher.stages.rank" in sys.orig_argv and os.environ["RANK"] == "1":
    import torch
    atexit.register(time.sleep, 3600)
    torch.Tensor.backward = lambda *_, **__: {}["planted"]
"""


def test_first_real_error_ends_all_ranks_and_is_not_retried(tmp_path, llama):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_RANK)
    run = Run(tmp_path, llama, engine={"ranks_per_node": 2}, merge=True)
    result = run.submit(env={"PYTHONPATH": str(tmp_path)}, code=1)
    assert result["error"] == f"rank 1 on {socket.gethostname()}: KeyError: 'planted'"
    assert len(result["attempts"]) == 1
    assert [stage["state"] for stage in result["stages"]] == ["failed", "stopped"]
    assert "Traceback" in run.cli("logs", run.path)


@pytest.mark.slow
def test_rank_that_never_joins_is_named(tmp_path, llama):
    stuck = BROKEN_RANK.replace(
        "atexit.register(time.sleep, 3600)",
        "torch.device = lambda *_: time.sleep(3600)",
    )
    (tmp_path / "sitecustomize.py").write_text(stuck)
    engine = {"ranks_per_node": 2, "connect_timeout": "20s"}
    run = Run(tmp_path, llama, engine=engine, train={"retries": 0})
    error = run.submit(env={"PYTHONPATH": str(tmp_path)}, code=1)["error"]
    assert error.startswith(f"rank 1 on {socket.gethostname()}: it did not start, or did not")


@pytest.mark.slow
def test_hang_while_loading_is_noticed(tmp_path, llama):
    stuck = BROKEN_RANK.replace(
        "atexit.register(time.sleep, 3600)",
        "torch.nn.Embedding.forward = lambda *_: time.sleep(3600)",
    )
    (tmp_path / "sitecustomize.py").write_text(stuck)
    train = {"retries": 0, "hang_timeout": "10s"}
    run = Run(tmp_path, llama, engine={"ranks_per_node": 2}, train=train)
    assert "made no progress" in run.submit(env={"PYTHONPATH": str(tmp_path)}, code=1)["error"]
    assert "sitecustomize.py" in (run.path / "logs" / "train.attempt-1.rank-1.log").read_text()


@pytest.mark.slow
def test_run_is_the_program_of_accelerate_launch(tmp_path, llama, undisturbed):
    run = Run(tmp_path, llama, merge=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # --multi_gpu is how accelerate starts several local processes, with or without GPUs.
    accelerate = (sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu")
    place = ("--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}")
    program = ("-m", "launcher", "run", run.config)
    run.finish(run.start(*accelerate, *place, *program, env={"GLOO_SOCKET_IFNAME": "lo"}))
    run.assert_ends_like(undisturbed)
    assert run.attempts()[0]["layout"]["ranks_per_node"] == 2
    assert run.status()["merged"]
