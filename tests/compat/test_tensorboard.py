"""TensorBoard reads the records that launcher/compat/tensorboard.py appends."""

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from launcher.compat.tensorboard import write_header, write_scalar


def test_appended_scalars_are_read_back(tmp_path):
    path = tmp_path / "events.out.tfevents.0"
    with path.open("wb") as file:
        write_header(file)
    with path.open("ab") as file:
        write_scalar(file, 3, "loss", 0.5)
    header, event = LegacyEventFileLoader(str(path)).Load()
    (value,) = event.summary.value
    assert header.file_version == "brain.Event:2"
    assert (event.step, value.tag, make_ndarray(value.tensor)) == (3, "loss", 0.5)
