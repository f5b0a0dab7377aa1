"""Tries the rewards before the queue, on the rows' own answers and on junk."""

import json
from itertools import islice
from statistics import median

from launcher.artifacts.files import weight_files
from launcher.config.schema import Config
from launcher.data import rows
from launcher.data.questions import PromptRow
from launcher.data.tokenizer import load_tokenizer
from launcher.errors import InputError, did_you_mean
from launcher.runs.plan import Plan
from launcher.tasks.grpo_spec import KEY, MODEL_KEY, GrpoSpec
from launcher.tasks.reward_model import RewardModel, require_reward_model
from launcher.tasks.rewards import AnswerGroup, Rewards, Scorer

_ROWS, _ROWS_FOR_COLUMNS = 8, 1000
_JUNK = ["", "zq ## lorem ipsum ((", "the " * 20]
_LONGEST_TO_MATCH = 32
_LARGEST_TRIED = 2**30
"""The bytes of a reward model that a login node is asked to load."""


def try_rewards(config: Config, plan: Plan) -> list[str]:
    options = config.task
    assert isinstance(options, GrpoSpec)
    by_model = _small_model(config, plan)
    scorer, tokenizer = Scorer(config, by_model), load_tokenizer(config, plan.model, plan.data)
    files = [file for file in plan.data.files if file.side == "train"]
    groups, columns = [], dict[str, None]()
    for file in files[:_ROWS]:
        for place, (row, record) in enumerate(islice(rows.good(config, file), _ROWS_FOR_COLUMNS)):
            assert isinstance(row, PromptRow)
            columns |= dict.fromkeys(row.cells)
            if place * len(files) < _ROWS:
                texts = [*filter(None, [row.expected]), *_JUNK]
                end = tokenizer.eos_token_id or 0  # Even an empty answer has that token.
                ids = [[*tokenizer.encode(one, add_special_tokens=False), end] for one in texts]
                stored = json.loads(json.dumps(row.for_rewards, default=str))
                groups.append(AnswerGroup(f"{file.path}:{record.line}", stored, texts, ids))
    for function in filter(None, scorer.functions):
        for name in (name for name in function.columns if name not in columns):
            problem = f'takes "{name}", but the rows have no such column.'
            raise InputError(function.plugin.says(KEY, problem + did_you_mean(name, columns)))
    scored, warnings = scorer.score(groups, 0, 1), []
    for number, name in enumerate(options.rewards):
        if name != "model" or by_model:
            found = [one.by_reward[number] for one in scored]
            if said := _problem(found, is_trivial=name == "exact_match"):
                warnings.append(f"{KEY}: {name.rpartition(':')[2]} {said}")
    lengths = [len(group.ids[0]) for group in groups if group.row["expected"]]
    is_whole = "exact_match" in options.rewards and not options.answer_pattern
    if is_whole and lengths and median(lengths) > min(_LONGEST_TO_MATCH, options.max_new_tokens):
        warnings.append(
            f"{KEY}: exact_match compares whole answers of about {median(lengths):.0f} tokens, so "
            "it will hardly ever be 1. Set task.answer_pattern to the part that counts."
        )
    return warnings


def _problem(found: list[Rewards], is_trivial: bool) -> str | None:
    if all(one is None for rewards in found for one in rewards):
        return f"applies to none of the first {len(found)} rows."
    answered = [rewards for rewards in found if len(rewards) > len(_JUNK)]
    if is_trivial or not answered or any(len(set(rewards)) > 1 for rewards in answered):
        return None
    return (
        f"gives the own answers of {len(answered)} rows what it gives junk, so it may teach "
        "nothing. That is harmless if those answers are not written as the model should."
    )


def _small_model(config: Config, plan: Plan) -> RewardModel | None:
    if not (model := plan.other_models.get(MODEL_KEY)):
        return None
    require_reward_model(model)
    if sum(path.stat().st_size for path in weight_files(model.path)) > _LARGEST_TRIED:
        return None
    import torch
    from transformers.utils import logging

    logging.disable_progress_bar()
    return RewardModel(model, torch.float32, torch.device("cpu"), config.model.trust_remote_code)
