"""Which way each of a model's kinds of attention takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from launcher.models.attention.blockwise import BLOCKWISE
from launcher.models.attention.flash import FLASH
from launcher.models.attention.flex import FLEX, FLEX_IN_SMALL_TILES
from launcher.models.attention.sdpa import SDPA
from launcher.models.attention.trial import objection
from launcher.models.attention.way import Kind, Way

FUSED = FLASH, FLEX, FLEX_IN_SMALL_TILES
"""They take the whole row in one call. The best comes first."""
PLAIN = SDPA, BLOCKWISE


@dataclass
class Choice:
    """A kind takes a plain way until `admit` has proved a better one."""

    fused: Sequence[Way] = FUSED
    """Those that may be tried."""
    as_on_gpu: bool = False
    notes: list[str] = field(default_factory=list)
    """For the user, of each way that was refused."""
    _assumed: Sequence[Way] = ()
    _taken: dict[Kind, Way] = field(default_factory=dict)

    def assume(self, *ways: Way) -> None:
        """For dry runs that count: go as on a GPU that has admitted these ways."""
        self.as_on_gpu, self._assumed = True, ways
        self.forget()

    def forget(self) -> None:
        self._taken.clear()
        self.notes.clear()

    def way_for(self, kind: Kind) -> Way:
        if kind not in self._taken:
            self._taken[kind] = next(way for way in (*self._assumed, *PLAIN) if way.takes(kind))
        return self._taken[kind]

    @property
    def names(self) -> list[str]:
        """Of the ways in use."""
        return list(dict.fromkeys(way.name for way in self._taken.values()))

    @property
    def is_plain(self) -> bool:
        return all(way in PLAIN for way in self._taken.values())

    def admit(self, everywhere: Callable[[bool], bool] = bool) -> str | None:
        """Give each kind that has been asked for the best way that is right on all ranks.

        If some kind has none, it returns the reason.
        """
        return next(
            filter(None, (self._admit(kind, everywhere) for kind in list(self._taken))), None
        )

    def refuse(self, reason: str) -> None:
        """Go back to the plain ways."""
        for kind, way in list(self._taken.items()):
            if way not in PLAIN:
                self._taken[kind] = next(one for one in PLAIN if one.takes(kind))
                self._note(way.name, reason, self._taken[kind])

    def _admit(self, kind: Kind, everywhere: Callable[[bool], bool]) -> str | None:
        refused: dict[str, str] = {}
        for way in (*self.fused, *PLAIN):
            if not (way.takes(kind) and everywhere(way.runs_on(kind.device))):
                continue
            reason = objection(way, kind)
            if everywhere(reason is None):
                self._taken[kind] = way
                for name in [name for name in refused if name != way.name]:
                    self._note(name, refused[name], way)
                return None
            refused.setdefault(way.name, reason or "it failed its trial on another rank")
        return f"{BLOCKWISE.name} is off on this device ({refused[BLOCKWISE.name]})"

    def _note(self, name: str, reason: str, instead: Way) -> None:
        note = f"{name} is off, because {reason}. Training uses {instead.name}, which is slower."
        if note not in self.notes:
            self.notes.append(note)
