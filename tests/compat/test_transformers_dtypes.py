import re

import torch

from launcher.compat.transformers_dtypes import kept_in_float32
from tests.families import catalog


def test_the_patterns_name_what_transformers_loads_in_float32(tmp_path):
    model = catalog.released(catalog.build("gpt-oss", tmp_path), dtype=torch.float16)
    patterns = kept_in_float32(model, torch.float16)
    named = {key for key in model.state_dict() if any(re.search(one, key) for one in patterns)}
    assert named
    assert named == {key for key, one in model.state_dict().items() if one.dtype == torch.float32}
