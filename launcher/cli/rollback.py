from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.console import err, out, print_json
from launcher.cli.options import Json
from launcher.series import promotion
from launcher.series.folder import Series


def rollback(
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The folder of a series.")],
    json: Json = False,
) -> None:
    series = Series.open(output)
    left, back = promotion.roll_back(series)
    (err if json else out).print(
        f"{series.link} now points to {back.name if back else 'the base'}, not {left.name}. "
        "Promotions are held until `retrain --accept`."
    )
    # The newest config knows best how the server is reloaded today.
    hook = next(series.newest_first()).config().retrain.on_promote
    promotion.run_hook(series, hook, "rolled back")
    if json:
        print_json({"current": back and back.name, "before": left.name})
