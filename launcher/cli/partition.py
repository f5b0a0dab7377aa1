from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from launcher.cli.console import err, out, print_json, printable
from launcher.cli.options import Json
from launcher.config.data import Source
from launcher.data import sources
from launcher.errors import InputError
from launcher.federated.partition import Method, PartitionOptions
from launcher.federated.partition import partition as divide

_SHOWN = 8
"""The most categories in a line of the table."""


def partition(
    data: Annotated[str, typer.Argument(help="A file, glob, folder or hub dataset.")],
    output: Annotated[Path, typer.Argument(help="The folder to make.")],
    split: Annotated[str | None, typer.Option(help="A split or slice, as train[:500].")] = None,
    subset: Annotated[str | None, typer.Option(help="The subset of a dataset.")] = None,
    clients: Annotated[
        int | None, typer.Option(min=1, help="How many clients: 10, unless --by column.")
    ] = None,
    by: Annotated[
        Method,
        typer.Option(
            help="At random, by shards of the sorted categories, by a Dirichlet draw, or a client "
            "for each value of the column."
        ),
    ] = "even",
    column: Annotated[str, typer.Option(help="The column of the categories.")] = "category",
    shards: Annotated[int, typer.Option(min=1, help="The shards of each client.")] = 2,
    alpha: Annotated[float, typer.Option(help="Dirichlet's concentration; less is skewer.")] = 0.5,
    min_rows: Annotated[int, typer.Option(min=1, help="The fewest rows of a client.")] = 1,
    test_size: Annotated[
        float, typer.Option(help="The share or number of rows for global_test.json.")
    ] = 0,
    test_per_category: Annotated[
        int, typer.Option(min=0, help="Or that many rows of each category.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides every draw.")] = 0,
    json: Json = False,
) -> None:
    if clients and by == "column":
        raise InputError("--clients: --by column makes a client of each value. Leave it out.")
    options = PartitionOptions(
        clients or 10, by, column, shards, alpha, min_rows, test_size, seed, test_per_category
    )
    chosen = sources.select(Source(path=data, split=split, subset=subset))
    for note in chosen.notes:
        err.print(printable(note.removeprefix("data.train: ")))
    files = divide(chosen.files, output.absolute(), options)
    if json:
        listed = [
            {"file": name, "rows": counts.total(), "categories": dict(_named(counts))}
            for name, counts in files.items()
        ]
        print_json({"output": output.absolute(), "files": listed})
        return
    table = Table("file", "rows", "categories", box=None, pad_edge=False)
    for name, counts in files.items():
        named = _named(counts)
        text = ", ".join(f"{category} {count:,}" for category, count in named[:_SHOWN])
        more = f" and {len(named) - _SHOWN:,} more" * (len(named) > _SHOWN)
        table.add_row(name, f"{counts.total():,}", printable(text) + more)
    out.print(table, soft_wrap=False)


def _named(counts: Counter[str | None]) -> list[tuple[str, int]]:
    return [(name, count) for name, count in counts.most_common() if name]
