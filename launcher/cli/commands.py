"""The table of commands. Each is the function of its name, in the module of its name."""

from typing import NamedTuple


class CommandHelp(NamedTuple):
    summary: str
    """One whole sentence that fits on its line in the list of commands."""
    details: str
    examples: tuple[str, ...]
    """Each as it follows the command's name."""


GROUPS = {
    "Train a model": {
        "init": CommandHelp(
            "Write a first config, for your data or from another trainer's.",
            "It chooses the task, the held-out rows and max_length from the data, or imports an "
            "axolotl or LLaMA-Factory config. It never overwrites a file.",
            ("rows.jsonl --model Qwen/Qwen3-0.6B", "--from axolotl.yml --gpus 4 --output a.yaml"),
        ),
        "doctor": CommandHelp(
            "Try this machine, or a config's cluster, in one short job.",
            "It checks the nodes, their GPUs, the shared folder and the network, and trains a tiny "
            "model under each engine. It needs no model or data, and exits with 0 if a run would "
            "work.",
            ("run.yaml", "site.yaml slurm.nodes=2 --json"),
        ),
        "check": CommandHelp(
            "Check a run without starting it, and show its plan.",
            "It reads the config, the dataset and the model, and reports the mistakes that "
            "`submit` would refuse.",
            ("run.yaml", "run.yaml train.epochs=2 --json"),
        ),
        "submit": CommandHelp(
            "Check a run, then queue it on Slurm or train on this machine.",
            "A config with a `slurm:` section is queued. Give the same command again to resume a "
            "run that stopped.",
            (
                "run.yaml",
                "run.yaml train.learning_rate=1e-4 output=runs/slow --wait",
                "run.yaml --extend train.epochs=2",
            ),
        ),
        "run": CommandHelp(
            "Train in your own allocation, or under torchrun or accelerate.",
            "Put it in your own batch script, without srun. It starts the ranks itself, and "
            "resumes after a requeue.",
            ("run.yaml engine.type=zero3",),
        ),
    },
    "Follow a run": {
        "status": CommandHelp(
            "Show the state of a run or sweep, or list all runs in a folder.",
            "Without a path, it lists the runs below the working directory. It exits with 0 "
            "whatever the state is.",
            ("runs/support", "runs"),
        ),
        "logs": CommandHelp(
            "Print the logs of every stage and attempt of a run.",
            "",
            ("runs/support --follow",),
        ),
        "finish": CommandHelp(
            "End a run's training now, and deliver its result.",
            "The run may be running, queued or stopped. With `keep_best` the result is the best "
            "step so far. The later stages, such as the merge, follow.",
            ("runs/support", "runs/support slurm.time=20m --wait"),
        ),
        "cancel": CommandHelp(
            "Stop a run, and take its jobs from the queue.",
            "Training saves a checkpoint first, from which `submit` resumes it.",
            ("runs/support",),
        ),
    },
    "Use the result": {
        "chat": CommandHelp(
            "Talk with a run's model, or have it answer one prompt.",
            "It uses the template, system prompt and stop tokens of training, and runs on this "
            "machine. A prompt may also come from a pipe.",
            ("runs/support", 'runs/support "Which partition has GPUs?" --base'),
        ),
        "predict": CommandHelp(
            "Add an answer, embedding or score to each row of a file.",
            "A run with a `slurm:` section does it in a job. Give the command again to resume.",
            (
                "runs/support questions.jsonl --output answers.jsonl",
                "runs/support questions.csv --output answers.jsonl slurm.nodes=2",
            ),
        ),
        "evaluate": CommandHelp(
            "Score a run's model and its base on the same held-out rows.",
            "In a series, or with --against, the current model is scored too.",
            (
                "runs/support",
                "runs/support data.eval=test.jsonl",
                "runs/support/checkpoints/step-50",
            ),
        ),
        "merge": CommandHelp(
            "Merge adapters into their base model, and check the result.",
            "It takes any PEFT adapter, also one that was trained elsewhere.",
            ("runs/support", "adapters/a adapters/b --weight 0.5 --weight 0.5 --output merged"),
        ),
        "export": CommandHelp(
            "Write a run's model for llama.cpp, Ollama or vLLM, and check it.",
            "Where the server is installed, it must give the trained model's prompts and answers.",
            (
                "runs/support --format gguf --quantize q8_0",
                "runs/support --format ollama",
                "runs/support --format vllm --output served",
            ),
        ),
        "push": CommandHelp(
            "Upload a run's adapter, merged model or export to the hub.",
            "The repository is private unless you give --public. Data, logs and state never go.",
            ("runs/support me/support-lora", "runs/support/merged me/support"),
        ),
        "report": CommandHelp(
            "Write one self-contained HTML page on a run, a series or a sweep.",
            "",
            ("runs/support --output support.html", "runs/rates", "runs/a runs/b"),
        ),
    },
    "Manage many runs": {
        "compare": CommandHelp(
            "Rank runs or a sweep's trials in one table, best first.",
            "It shows the settings that differ, each result's held-out metrics, and GPU-hours.",
            ("runs", "runs/a runs/b --metric accuracy --json"),
        ),
        "clean": CommandHelp(
            "Free checkpoints, merged copies and unused cache entries.",
            "It lists what can go, and asks. In a script it deletes only with --yes. A cleaned "
            "run stays completed.",
            ("runs", "runs --only checkpoints --yes"),
        ),
    },
    "Retrain on a schedule": {
        "retrain": CommandHelp(
            "Train again if the dataset, config or base has changed.",
            "The new model is evaluated, and becomes the current one if it passes the gate.",
            ("run.yaml --wait",),
        ),
        "schedule": CommandHelp(
            "Print, install or remove the crontab entry for `retrain`.",
            "",
            ('run.yaml --cron "0 2 * * *" --install',),
        ),
        "rollback": CommandHelp(
            "Make the previous model of a series the current one again.",
            "Promotions are then held until `retrain --accept`.",
            ("runs/support",),
        ),
    },
    "Prepare a dataset": {
        "prepare": CommandHelp(
            "Check and tokenize all rows now, and show the exact counts.",
            "The tokens are cached, so `submit` does not make them again.",
            ("run.yaml",),
        ),
        "partition": CommandHelp(
            "Split a dataset into the clients of a federated run.",
            "",
            ("train.jsonl clients --clients 10 --by dirichlet",),
        ),
    },
}

COMMANDS = {name: one for group in GROUPS.values() for name, one in group.items()}
