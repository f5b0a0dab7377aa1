"""The `data:` section."""

from pydantic import Field, PositiveInt

from launcher.config.fields import PathOrName, Section


class Data(Section):
    """The rows to train and evaluate on."""

    train: PathOrName
    """A file, glob, folder or hub data set."""
    eval: PathOrName | None = None
    """Held-out rows."""
    columns: dict[str, str] = Field(default_factory=dict)
    """The rows' own names, where they are unusual: `{prompt: question, completion: answer}`."""
    max_length: PositiveInt = 1024
    """The most tokens in one example."""
    shuffle: bool = True
    """If false, rows are trained in file order."""
