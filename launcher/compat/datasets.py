"""The undocumented functions by which `datasets` finds a dataset's files."""

from typing import Any

from launcher import imports


def patterns_by_split(folder: str, declared: Any) -> dict[Any, list[str]]:
    """From a card's `data_files`, or without any from the names of the files in the folder.

    Raises FileNotFoundError if there are neither.
    """
    with imports.quickly():
        from datasets.data_files import get_data_patterns, sanitize_patterns

    found = get_data_patterns(folder) if declared is None else sanitize_patterns(declared)
    return dict(found)


def matching_files(pattern: str, folder: str) -> list[str]:
    """Raises FileNotFoundError if there are none."""
    from datasets.data_files import resolve_pattern

    return list(resolve_pattern(pattern, folder))


def reader_of(names: list[str]) -> str:
    """The builder that would be chosen for these files, such as "json"."""
    from datasets.load import infer_module_for_data_files_list

    return str(infer_module_for_data_files_list(names)[0])


def subsets(card: dict[str, Any]) -> tuple[dict[str, dict[str, Any]], str | None]:
    """The options of each subset that a card's metadata declares, and the default's name."""
    with imports.quickly():
        from datasets.utils.metadata import MetadataConfigs

    configs = MetadataConfigs.from_dataset_card_data(card)
    return dict(configs), configs.get_default_config_name()
