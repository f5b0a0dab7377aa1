"""transformers' private API for the dtypes that it loads a model's weights in."""

from typing import Any


def kept_in_float32(model: Any, dtype: Any) -> list[str]:
    """Regular expressions for the names of the parameters that stay float32 under this dtype."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
