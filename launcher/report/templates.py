"""The pages' templates. All that they are given is escaped."""

import time
from pathlib import Path

import jinja2

from launcher.config.fields import format_size


def template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["date"] = lambda when: time.strftime("%Y-%m-%d %H:%M", time.localtime(when))
    pages.filters["figure"] = _figure
    pages.filters["size"] = format_size
    return pages.get_template(name)


def _figure(value: object) -> object:
    if not isinstance(value, float):
        return value
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"
