import errno

import pytest

from launcher.errors import InputError
from launcher.runs.attempts import Mailbox
from launcher.runs.faults import from_exception, of_silent_job
from launcher.runs.records import Fault


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (InputError("out of memory is not a column"), "input"),
        (KeyError("x"), "error"),
        (OSError(errno.ENOSPC, "No space left on device"), "error"),
        (OSError(errno.ESTALE, "Stale file handle"), "node"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "node"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "memory"),
        (RuntimeError("NCCL error in: NCCLUtils.cpp, remote process exited"), "communication"),
        (RuntimeError("Connection closed by peer"), "communication"),
    ],
)
def test_only_the_clusters_faults_are_of_a_kind_that_is_retried(error, kind):
    assert from_exception(error).kind == kind


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, "Disk quota exceeded"),
        Exception("Error while serializing: I/O error: No space left on device (os error 28)"),
    ],
)
def test_full_disk_is_recognised_also_in_a_librarys_own_error(error):
    assert from_exception(error).advice.startswith("Free some space")


def test_first_real_error_comes_before_echoes_from_a_node_whose_clock_is_behind(tmp_path):
    mailbox = Mailbox(tmp_path)
    for rank, (kind, time) in enumerate([("communication", 1), ("error", 9), ("error", 5)]):
        mailbox.post("fault", rank, Fault(kind=kind, message="", rank=rank, time=time))
    assert [fault.rank for fault in mailbox.faults()] == [2, 1, 0]


@pytest.mark.parametrize(
    ("state", "said", "advice"),
    [
        ("FAILED", ["module: not found", "error: entry 2 of slurm.setup failed"], "remove entry 2"),
        ("FAILED", ["python: No such file or directory"], "Check setup and python"),
        ("TIMEOUT", [], "Raise time"),
        ("OUT_OF_MEMORY", [], "Raise memory"),
        ("NODE_FAIL", [], "Give the same command again"),
    ],
)
def test_trying_again_is_advised_only_where_it_may_help(state, said, advice):
    assert advice in of_silent_job("train", "slurm", state, said).advice
