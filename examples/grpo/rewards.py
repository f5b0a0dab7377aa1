"""A reward gets a group of answers, and returns a number for each."""


def brief(completions: list[str], **_: object) -> list[float]:
    return [1 / len(text.split()) if text.strip() else 0.0 for text in completions]
