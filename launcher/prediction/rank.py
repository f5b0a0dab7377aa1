"""One rank of a prediction: `python -m launcher.prediction.rank FOLDER`.

The ranks never talk. Each takes every so-manyth batch, unless that is done.
"""

import os
import sys
from itertools import islice
from pathlib import Path

from launcher import imports
from launcher.cluster import environment
from launcher.inference.predictor import predictor_for
from launcher.prediction.folder import PredictionFolder, Results
from launcher.runs import faults


def _predict(folder: PredictionFolder, rank: int) -> None:
    task, topology = folder.task(), folder.records.plan().topology
    assert task and topology
    environment.settle_in(topology.ranks_per_node)
    with imports.quickly():
        from launcher.compat import needless
        from launcher.distributed import devices

        device = devices.working_device(rank, topology)
        needless.import_transformers()
        import torch

        from launcher.inference.loading import LoadedModel
    trained = folder.trained(task)
    predictor = predictor_for(trained, task.decoding)
    loaded = LoadedModel.of(trained, predictor.new_token_ids, device)
    loaded.merge_where_exact()
    done = Results(folder).refreshed().places.keys()
    with torch.no_grad(), folder.writing_results() as add:
        computation = predictor.start(loaded, folder.parts())
        for batch in islice(computation.batches(), rank, None, topology.ranks):
            if not done >= set(batch):
                add(batch, computation.results(batch))


def main(folder: PredictionFolder) -> int:
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    try:
        _predict(folder, rank)
    except Exception as error:
        fault = faults.traced(error).model_copy(update={"log": str(folder.rank_log(rank))})
        folder.records.write("fault", fault)
        return 1
    return 0


if __name__ == "__main__":
    code = main(PredictionFolder(Path(sys.argv[1])))
    sys.stdout.flush()
    os._exit(code)
