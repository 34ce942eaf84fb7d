"""Filling in a template. Everything is escaped, so that users' names stay text."""

from pathlib import Path
from typing import Any

import jinja2

from segtrain.pictures import drawing
from segtrain.runtime.console import figure


def render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"score": figure, "colour": lambda label: "#{:02x}{:02x}{:02x}".format(*drawing.colour(label))}
    return templates.get_template(template).render(**values)
