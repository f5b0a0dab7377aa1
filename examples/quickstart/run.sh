#!/usr/bin/env bash
# Installs the launcher into .venv, fine-tunes a small model on this machine, and asks it something.
set -euo pipefail
cd "$(dirname "$0")/../.."

python3 -m venv .venv
.venv/bin/pip install --quiet torch==2.13.0
.venv/bin/pip install --quiet --editable '.[test]'
.venv/bin/python -m launcher submit examples/quickstart/run.yaml
.venv/bin/launcher chat runs/quickstart --base "My job needs a GPU. Which partition do I use?"
