"""HTML pages that need no other file. Names stay text, whatever they hold."""

from __future__ import annotations

import base64
import io
from typing import Any

import jinja2
from PIL import Image
from torch import Tensor

from swin.data.transforms.preprocess import as_viewable
from swin.utils.text import printable

_THUMBNAIL = 160


def render(template: str, title: str, subject: str, figures: dict[str, str], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("swin.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda value, digits=0: f"{value:.{digits}%}"
    environment.filters["thousands"] = "{:,}".format
    page = environment.get_template(template)
    return page.render(title=title, subject=subject, figures=figures, **values)


def thumbnail(pixels: Tensor) -> str:
    """A `data:` URL."""
    image = as_viewable(pixels)
    scale = _THUMBNAIL / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
