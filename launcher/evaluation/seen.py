"""What the current model was trained on. On such rows it would look better than it is."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from launcher.config.schema import Config
from launcher.data import rows
from launcher.data.cache import Prepared
from launcher.errors import InputError, RunError
from launcher.runs.folder import RunFolder


def hashes(run: RunFolder, config: Config) -> NDArray[np.uint64]:
    """Of the run's training rows and of their prompts, as `config` takes them."""
    found = [np.zeros(0, np.uint64)]
    with suppress(InputError, RunError, OSError):  # Without them, the gate only errs for the run.
        data = run.plan().data
        trained = Prepared(data.cache).train.rows
        found += [trained["hash"], trained["prompt"]]
        if (then := run.config()).data.split_by != config.data.split_by:
            settings = then.data.model_copy(update={"split_by": config.data.split_by})
            then = then.model_copy(update={"data": settings})
            both = [one[:2] for file in data.files for one in rows.hashed(then, file)]
            own, prompts = np.array(both, np.uint64).reshape(-1, 2).T
            found.append(prompts[np.isin(own, trained["hash"])])
    return np.unique(np.concatenate(found))
