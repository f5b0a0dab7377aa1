"""TensorBoard's records. Its public writers can neither append to a file nor be synced."""

import time
from typing import Any, BinaryIO


def write_header(file: BinaryIO) -> None:
    _write(file, file_version="brain.Event:2")


def write_scalar(file: BinaryIO, step: int, name: str, value: float) -> None:
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb

    _write(file, step=step, summary=scalar_pb(name, value))


def _write(file: BinaryIO, **fields: Any) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
