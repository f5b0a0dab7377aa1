import contextlib
import functools
import inspect
import os
import shutil
from pathlib import Path

import pytest

from tests import driver, ranks, simulated, testbed, tiny
from tests.testbed import apptainer as images
from tests.testbed import flock, servers

MAX_WORKERS = 8
SHARED_FIXTURES = ("story", "past", "tuned")


def pytest_configure(config):
    # The models are tiny, and the ranks that tests start need the other cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # On some CPUs, importing bitsandbytes would fetch this kernel from the hub.
    os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"
    # All other tests expect float32 on CPUs, and more ranks than a machine has GPUs.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        import torch

        ranks.real_gpus = torch.cuda.device_count()
    testbed.Site.default_version = config.option.slurm


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only what answers in two minutes")
    parser.addoption("--slow", action="store_true", help="also run full matrices and real models")
    parser.addoption("--write-docs", action="store_true", help="update the table of families")
    parser.addoption(
        "--slurm",
        choices=testbed.VERSIONS,
        default=testbed.Site.default_version,
        help="the version of Slurm on the test cluster",
    )


def pytest_xdist_auto_num_workers(config):
    """Each worker imports torch, which pays only for the whole suite."""
    if config.args_source == pytest.Config.ArgsSource.ARGS or config.option.markexpr == "gpu":
        return 0
    cores = len(os.sched_getaffinity(0))
    # The cluster tests spend much of their time waiting for Slurm.
    return min(cores if config.option.quick else cores + 1, MAX_WORKERS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # Under `-n`, tests that share a costly fixture share a process, and the longest start first.
    for item in items:
        shared = [name for name in SHARED_FIXTURES if name in item.fixturenames]
        item.add_marker(pytest.mark.xdist_group(shared[0] if shared else item.module.__name__))
    slowest = {item.module for item in items if _has(item, "slurm", "quick")}
    items.sort(key=lambda item: item.module not in slowest)
    left_out = {item for item in items if not _is_wanted(item, config.option)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _has(item, *markers):
    return any(map(item.get_closest_marker, markers))


def _is_wanted(item, option):
    if option.quick:
        return _has(item, "quick") or not _has(item, "ranks", "slurm", "gpu", "slow")
    return option.slow or not _has(item, "slow")


def pytest_runtest_setup(item):
    ranks.allowed = _has(item, "quick") or not item.config.option.quick
    driver.Run.forks = not _has(item, "slow", "gpu")
    if _has(item, "simulated") and ranks.real_gpus:
        pytest.skip("left out: the tests that only a simulated GPU can serve")
    if _has(item, "gpu") and not ranks.real_gpus and (missing := simulated.what_is_missing()):
        leave_out(f"the GPU tests ({missing}; or give `-m gpu` on a machine with a GPU)")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """This process has no simulated GPU, so a test that wants one itself is sent to another."""
    if not _has(pyfuncitem, "gpu") or _has(pyfuncitem, "ranks") or ranks.real_gpus:
        return None
    names = inspect.signature(pyfuncitem.obj).parameters
    test = functools.partial(pyfuncitem.obj, **{name: pyfuncitem.funcargs[name] for name in names})
    if outcome := ranks.on_gpu(_outcome, test):
        verdict, text = outcome
        pytest.skip(text) if verdict == "skipped" else pytest.fail(text, pytrace=False)
    return True


def _outcome(test):
    try:
        test()
    except pytest.skip.Exception as skipped:
        return "skipped", skipped.msg
    except (Exception, pytest.fail.Exception):
        # pytest has not rewritten the assertions in this process, so the values are shown.
        return "failed", str(pytest.ExceptionInfo.from_current().getrepr(True, "short"))
    return None


def leave_out(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"left out: {what}")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public datasets that the slow tests train on; see docs/testing.md."""
    if "LAUNCHER_REAL_DATA" not in os.environ:
        leave_out("the tests on real data (LAUNCHER_REAL_DATA is not set)")
    return Path(os.environ["LAUNCHER_REAL_DATA"])


@pytest.fixture(scope="session")
def _testbed():
    if missing := testbed.what_is_missing():
        leave_out(f"the tests on a real Slurm cluster ({missing})")


@pytest.fixture(scope="session")
def _cluster(_testbed):
    with testbed.running() as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    """Two nodes with the default rules, which the tests of one process share."""
    yield _cluster
    _cluster.run("scancel", "--partition=batch")
    _cluster.run("scancel", "--partition=urgent")


@pytest.fixture
def new_cluster(_testbed):
    """Starts a cluster for this test alone, with the given fields of `testbed.Site`."""
    with contextlib.ExitStack() as stack:
        yield lambda **rules: stack.enter_context(testbed.running(**rules))


@pytest.fixture(scope="session")
def apptainer(_testbed):
    if not shutil.which("micromamba"):
        leave_out("the tests in a container (micromamba, which fetches apptainer, is missing)")
    return images.installed()


@pytest.fixture(scope="session")
def serving_tools():
    """The variables under which llama.cpp and Ollama are found."""
    if missing := servers.what_is_missing():
        leave_out(f"the tests of exports ({missing})")
    return servers.installed()


@pytest.fixture(scope="session")
def failing_flock(_testbed):
    """Gives the variables under which every flock fails with an errno."""
    if not shutil.which("cc"):
        leave_out("the tests without flock (they need a C compiler)")
    return flock.failing
