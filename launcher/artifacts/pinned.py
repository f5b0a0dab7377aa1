"""Which files a model's name stood for when it was checked."""

from pathlib import Path

from pydantic import BaseModel

from launcher.artifacts.heads import ClassifierHead


class PinnedModel(BaseModel):
    """A model or adapter whose files are on disk, so that jobs need no network."""

    name: str
    revision: str | None
    """The hub commit; none for a folder of the user's."""
    asked: str | None = None
    """The branch, tag or commit that the config named."""
    path: Path
    fingerprint: str
    """Quick to take, since it only samples large files."""
    stamp: str | None = None
    """Of the sizes and times of those files, if it has any."""
    digest: str | None = None
    """Of all their content. If that is slow to take, the first job does it."""
    head: ClassifierHead | None = None
    """The one that a run gives it, if its task has labels or scores answers."""

    def with_head_of(self, other: "PinnedModel") -> "PinnedModel":
        return self.model_copy(update={"head": other.head})

    def at(self, other: Path | None) -> "PinnedModel":
        """To be looked for there, if it is no longer where it was."""
        is_moved = other and not self.path.exists()
        return self.model_copy(update={"path": other}) if is_moved else self
