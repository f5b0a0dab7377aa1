"""A reward gets a group of answers, and returns a number for each."""

import re


def in_the_list(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """Whether the answer starts with any word of the list."""
    listed = re.findall(r"(\w+)[,.]", prompts[0])
    firsts = (re.split(r"\W", text.lstrip())[0] for text in completions)
    return [float(word in listed) for word in firsts]
