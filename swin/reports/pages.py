"""Renders HTML pages that need no other file, escaping every name that they show."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from swin.data.transforms.preprocess import as_viewable
from swin.utils.text import printable

_THUMBNAIL = 160


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader("swin.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters["percent"] = lambda value, digits=0: f"{value:.{digits}%}"
_environment.filters["thousands"] = "{:,}".format


def render(name: str, title: str, subject: str, figures: dict[str, str], /, **values: Any) -> str:
    """Fill the page of that name. `figures` are the headline numbers under its title."""
    page = _environment.get_template(name)
    return page.render(values, title=title, subject=subject, figures=figures)


def template(source: str | Path) -> jinja2.Template:
    """Compile Jinja source, or its file, for a page to include."""
    text = source.read_text("utf-8") if isinstance(source, Path) else source
    return _environment.from_string(text)


def thumbnail(pixels: Tensor) -> str:
    """Return a small JPEG of the image as a `data:` URL."""
    image = as_viewable(pixels)
    scale = _THUMBNAIL / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
