"""The test cluster by hand. It needs root."""

import argparse
import os
import sys

from tests import testbed
from tests.testbed import accounting, apptainer, servers, slurm

parser = argparse.ArgumentParser(prog="python -m tests.testbed", description=__doc__)
commands = parser.add_subparsers(dest="action", required=True)
fetch = commands.add_parser("fetch", help="fetch programs now, not when a test first needs them")
fetch.add_argument("--slow", action="store_true", help="also what only the slow tests need")
start = commands.add_parser("start", help="start a cluster, with its files in a folder")
start.add_argument("folder")
start.add_argument("nodes", type=int, nargs="?", default=2)
start.add_argument("--slurm", choices=testbed.VERSIONS, default=testbed.Site.default_version)
start.add_argument("--accounting", action="store_true")
login = commands.add_parser("login", help="run a command on its login node")
login.add_argument("folder")
login.add_argument("command", nargs=argparse.REMAINDER)
commands.add_parser("stop", help="stop it").add_argument("folder")
options = parser.parse_args()

if missing := testbed.what_is_missing():
    sys.exit(missing)
match options.action:
    case "fetch":
        for version in testbed.VERSIONS if options.slow else [testbed.Site.default_version]:
            slurm.installed(version)
        servers.installed()
        if options.slow:
            accounting.installed()
            apptainer.installed()
    case "start":
        testbed.Cluster(options.folder).start(
            nodes=options.nodes, version=options.slurm, accounting=options.accounting
        )
    case "login":
        os.execvp("env", [*testbed.Cluster(options.folder).on("login"), *options.command])
    case "stop":
        testbed.Cluster(options.folder).stop()
