"""A user's DeepSpeed tuning, checked by DeepSpeed's own schema."""

import logging
import sys
from contextlib import redirect_stdout

from pydantic import ValidationError

from launcher.compat.deepspeed import zero_config_class
from launcher.config.engine_request import EngineRequest
from launcher.config.hints import for_spelling
from launcher.errors import InputError


def require_valid_tuning(request: EngineRequest) -> None:
    tuning = request.deepspeed.get("zero_optimization", {})
    given = {key: value for key, value in tuning.items() if value != "auto"}
    if not tuning:
        return
    # DeepSpeed logs to stdout, where --json goes, and warns that a login node has no GPU.
    logging.disable(logging.WARNING)
    try:
        with redirect_stdout(sys.stderr):
            schema = zero_config_class()
    finally:
        logging.disable(logging.NOTSET)

    fields = schema.model_fields
    known = {*fields, *(field.alias for field in fields.values() if field.alias)}
    where = "engine.config: zero_optimization"
    if unknown := sorted(tuning.keys() - known):
        raise InputError(
            *(
                f"{where}.{key} is unknown to DeepSpeed.{for_spelling(key, known)}"
                for key in unknown
            )
        )
    try:
        schema(**given, stage=request.zero_stage)
    except ValidationError as failure:
        errors = ((".".join([where, *map(str, e["loc"])]), e["msg"]) for e in failure.errors())
        raise InputError(*(f"{key}: {problem}." for key, problem in errors)) from None
