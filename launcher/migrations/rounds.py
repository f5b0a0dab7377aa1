"""A federated run's rounds from before manifests."""

import re

_ADAPTER = r"adapter_model\.safetensors|adapter_config\.json"
_CLIENT = rf"({_ADAPTER}|client\.json|metrics\.jsonl)"
FILES = re.compile(
    rf"rounds/\d+/(adapter/({_ADAPTER})|clients/[^/]+/{_CLIENT})"
    r"|fedit/\d+/(adapter_model\.bin|local_output_[^/]+/pytorch_model\.bin)"
)
"""The paths in a run's folder that were written."""
