"""The report on a series, as a browser shows it."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from matplotlib.image import imread

from launcher.report.page import render
from launcher.runs.records import Fault
from tests.conftest import leave_out
from tests.series.team import HOSTILE

pytestmark = pytest.mark.ranks


def browse(page):
    """The DOM, the console's lines and a picture, from a Chromium that has no network."""
    if not shutil.which("chromium"):
        leave_out("the test in a browser (chromium is not installed)")
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        leave_out("the test in a browser (a network namespace needs root)")
    options = ["--headless", "--disable-gpu", "--enable-logging=stderr", "--window-size=1200,900"]
    options += [f"--user-data-dir={page.parent}/profile", f"--screenshot={page}.png", "--dump-dom"]
    options += ["--disable-background-networking", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["unshare", "--net", "chromium", *options, page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True)
    return done.stdout, re.findall(r".*:CONSOLE.*", done.stderr), imread(f"{page}.png")


def pixels(picture, colour):
    return int((np.abs(picture[..., :3] * 255 - list(bytes.fromhex(colour))).max(-1) < 40).sum())


def test_page_draws_offline_without_errors_and_shows_markup_as_text(past, series, tmp_path):
    run, page = series.run("run-0003"), tmp_path / "page.html"
    record = run.record("train")
    record.attempts.append(record.attempts[0].model_copy(update={"number": 2, "from_step": 25}))
    record.attempts[0].fault = Fault(kind="stop", message="preempted")
    record.attempts[0].ended = record.attempts[0].started + 1800
    record.attempts[0].layout = record.attempts[0].layout.model_copy(
        update={"gpus": True, "nodes": 3}
    )
    run.write("train", record)
    past.cli("report", series.path, "--output", page)

    dom, console, picture = browse(page)
    assert console == []
    assert pixels(picture, "2563eb") > 1000  # the curves
    assert pixels(picture, "c2410c") > 100  # the interruption
    assert "<script" not in dom
    assert HOSTILE.replace("<", "&lt;").replace(">", "&gt;") in dom
    assert not re.search(r"""(src|href)=["'](?!#|data:)""", dom)
    assert dom.count("<svg") == 5
    for shown in ("logits within", "rolled back", "preempted", "GPU-hours</dt><dd>1.50"):
        assert shown in dom
    assert past.history()[2]["verdict"]["checks"][0]["text"] in dom


@pytest.mark.slow
def test_browser_would_report_a_request(tmp_path):
    (page := tmp_path / "page.html").write_text(
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'"><img src="a">"""
    )
    assert browse(page)[1]


def test_long_federated_run_makes_a_small_page_with_its_rounds(series):
    run = series.run("run-0001")
    step = {"loss": 1.0, "learning_rate": 0.1, "tokens": 9, "seconds": 1.0, "round": 1}
    lines = [step | {"step": n, "loss": 1 + n % 7} for n in range(1, 50_000)]
    lines += [
        {"step": n, "round": n, "eval_loss": 0.125, "clients": ["<a>", "b"]} for n in range(3)
    ]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 5')
    page, _ = render(run)
    assert page.count("<td>0.125</td><td>&lt;a&gt;, b</td>") == 3
    assert len(page) < 300_000
