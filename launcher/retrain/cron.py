"""Entries of a crontab, or of Slurm's scrontab, that leave the user's other lines as they are."""

import hashlib
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.errors import InputError, RunError

Program = Literal["crontab", "scrontab"]

MAX_COMMAND = 990
"""Cron refuses, or cuts off, a command of 1,000 bytes."""

_NICKNAMES = re.compile("@(hourly|daily|midnight|weekly|monthly|yearly|annually|reboot)")
_DAYS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_FIELDS = {
    "minute": (0, 59, ""),
    "hour": (0, 23, ""),
    "day of the month": (1, 31, ""),
    "month": (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    "day of the week": (0, 7, "sun mon tue wed thu fri sat"),
}


def checked_times(text: str) -> str:
    fields = text.split()
    if len(fields) == 1 and _NICKNAMES.fullmatch(fields[0]):
        return fields[0]
    if len(fields) != len(_FIELDS):
        raise InputError(
            f'--cron: needs five fields in quotes ({", ".join(_FIELDS)}), such as "0 2 * * *".'
        )
    _, _, days, months, _ = (
        _values(field, name) for field, name in zip(fields, _FIELDS, strict=True)
    )
    # Where days of the week are named too, cron fires on either.
    if fields[4].startswith("*") and min(days) > max(_DAYS[month - 1] for month in months):
        raise InputError(f"--cron: none of these months has a day {min(days)}, so it never fires.")
    # Some crons take a range up to Sunday for an empty one, unless Sunday is written as 7.
    fields[4] = re.sub(r"(?i)(?<!sun)(?<!0)-(sun|0+)\b", "-7", fields[4])
    return " ".join(fields)


def _values(field: str, name: str) -> set[int]:
    low, high, names = _FIELDS[name]
    numbers = {word: low + n for n, word in enumerate(names.split())}
    numbers |= {f"{n:0{width}}": n for n in range(low, high + 1) for width in (1, 2)}
    values: set[int] = set()
    for item in field.lower().split(","):
        match = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+)|$))(?:/([1-9]\d{0,3}))?", item, re.ASCII)
        ends = [numbers.get(end, -1) for end in match.group(1, 2) if end] if match else [-1]
        first, last = (ends[0], ends[-1]) if ends else (low, high)
        if name == "day of the week" and first > last == 0:
            last = 7
        if not match or -1 in ends or first > last:
            raise InputError(f'--cron: "{item}" is not a {name} ({low} to {high}) or a range.')
        step = int(match[3] or 1)
        if step > high - low + 1:
            raise InputError(
                f'--cron: "{item}" steps past the last {name}, where cron counts anew, so '
                f"it means {name} {first}. Put a longer interval in the field of a larger unit."
            )
        values.update(range(first, last + 1, step))
    return values


@dataclass(frozen=True)
class Table:
    program: Program

    def command(self, folder: str, words: list[str], log: str = "") -> str:
        if not all(word.isprintable() for word in (folder, log, *words)):
            raise InputError("A crontab line cannot hold line breaks or control characters.")
        logging = ""
        if log:
            place, file = self._quoted(str(Path(log).parent)), self._quoted(log)
            logging = f"mkdir -p {place}; exec >> {file} 2>&1; "
        return f"{logging}cd {self._quoted(folder)} && {' '.join(map(self._quoted, words))}"

    def entry(self, key: str, times: str, command: str, options: dict[str, str]) -> str:
        """`options` are the sbatch options of a scrontab entry. A switch has no value."""
        if self.program == "crontab" and len(command.encode() + _mark(key).encode()) > MAX_COMMAND:
            raise InputError(
                f"The command is longer than the {MAX_COMMAND} characters that cron takes. Move "
                "overrides into the config, or call it from a copy of slurm/retrain.sh."
            )
        lines = [f"#SCRON --{name}" + f"={value}" * bool(value) for name, value in options.items()]
        # scrontab splits these lines at blanks, and takes quotes for part of the value.
        if split := [name for name, value in options.items() if re.search(r"\s", name + value)]:
            raise InputError(f"slurm.{split[0]}: scrontab cannot take a value with a blank.")
        return "\n".join([*lines, f"{times} {command}{_mark(key)}"]) + "\n"

    def replace(self, key: str, entry: str) -> bool:
        """Put `entry`, which may be empty, in place of the key's. Returns whether there was one."""
        before = self._run("-l")
        kept: list[str] = []
        found = False
        for line in before.removesuffix("\n").split("\n") if before else []:
            if line.rstrip().endswith(_mark(key)):
                found = True
                # Options belong to the entry that follows them.
                while self.program == "scrontab" and kept and kept[-1].startswith("#SCRON"):
                    kept.pop()
            else:
                kept.append(line)
        if found or entry:
            # At the end, so that the user's MAILTO and CRON_TZ apply to it.
            self._run("-", "".join(f"{line}\n" for line in kept) + entry)
        return found

    def _quoted(self, word: str) -> str:
        quoted = shlex.quote(word)
        if self.program == "scrontab":
            return quoted
        # To cron, % ends the command, and whether two backslashes are one depends on its make.
        return quoted.replace("\\", "\\''").replace("%", "\\%")

    def _run(self, argument: str, text: str = "") -> str:
        try:
            done = subprocess.run(
                [self.program, argument],
                input=os.fsencode(text),
                capture_output=True,
                env=os.environ | {"LC_ALL": "C"},
                timeout=120,
            )
        except (FileNotFoundError, subprocess.TimeoutExpired):
            raise RunError(f"{self.program} is not on the PATH, or does not answer.") from None
        said = os.fsdecode(done.stderr or done.stdout).strip()
        if argument == "-l" and said.startswith("no crontab for"):
            return ""
        # Any other failure to list must not be taken for an empty table, which would be written.
        if done.returncode:
            raise RunError(f"{self.program} refuses: {' '.join(said.split())}")
        return os.fsdecode(done.stdout)


def _mark(key: str) -> str:
    return f" # launcher-{hashlib.sha256(os.fsencode(key)).hexdigest()[:12]}"
