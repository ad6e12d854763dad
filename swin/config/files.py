"""Find config files, and read them into flat mappings from `KEY.PATH` to the unparsed value."""

from __future__ import annotations

import contextlib
import difflib
import os
from pathlib import Path
from typing import Any, Iterator

import yaml

from swin.errors import InputError
from swin.utils.text import open_text

MAX_BYTES = 256 * 1024
MAX_NODES = 10_000  # after aliases are expanded
MAX_NESTING = 20

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find(name: str, beside: Path | None = None) -> Path:
    """Find a config by its path, relative to the file `beside` if given, or by a shipped name."""
    folder = beside.parent if beside else Path()
    path = Path(name.replace("\\", "/") if beside else name)
    with contextlib.suppress(RuntimeError, ValueError):  # `~user` may name no home folder
        path = path.expanduser()
    candidates = [folder / path]
    if path.parent in (Path(), Path("configs")):
        candidates += [SHIPPED / path.name, SHIPPED / f"{path.name}.yaml"]
    for candidate in filter(os.path.isfile, candidates):
        # `BASE: swin_t.yaml` in a user's own swin_t.yaml means the shipped one.
        is_itself = beside and candidate.resolve() == beside.resolve()
        if not (is_itself and (SHIPPED / path.name).is_file()):
            return candidate
    close = difflib.get_close_matches(path.stem, shipped_names(), 1)
    raise InputError(
        (f"{beside}: BASE names" if beside else "The config is")
        + f" {name!r}, which is neither a file nor a shipped config. "
        + (f"Did you mean {close[0]}? " if close else "")
        + f"Shipped: {', '.join(shipped_names())}."
    )


def read(path: Path, problems: list[str]) -> dict[str, Any]:
    """Read a YAML file into a flat mapping, appending any repeated keys to `problems`.

    Scalars stay text, as YAML's own typing would make `1e-3` a string and `TAG: 010` the number 8.
    """
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes; a config may have {MAX_BYTES:,}.")
    with open_text(path) as file:
        content = file.read().replace("\xa0", " ")
    try:
        root = yaml.compose(content, Loader=yaml.SafeLoader)
    except RecursionError:
        raise InputError(f"{path} nests deeper than {MAX_NESTING} levels.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # as from "\UFFFFFFFF"
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent with spaces, not tabs." if "'\\t'" in problem else ""
        raise InputError(f"{path}{line}: this is not valid YAML ({problem}).{hint}") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no `KEY: value` lines, so it is not a config.")
    for count, depth in enumerate(_depths(root, 0)):
        if count > MAX_NODES or depth > MAX_NESTING:
            raise InputError(
                f"{path} expands to more than {MAX_NODES:,} values or {MAX_NESTING} levels. "
                "Look for aliases that repeat or contain one another."
            )
    return _flatten(root, "", path, problems)


def _depths(node: yaml.Node, depth: int) -> Iterator[int]:
    yield depth
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            parts = child if isinstance(child, tuple) else [child]  # a mapping holds (key, value)
            for part in parts:
                yield from _depths(part, depth + 1)


def _flatten(
    node: yaml.MappingNode, prefix: str, path: Path, problems: list[str]
) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    values: dict[str, Any] = {}
    for key, value in node.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = prefix + str(key.value).strip().upper()
        if key.value == "<<":
            parts = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for part in parts:
                if not isinstance(part, yaml.MappingNode):
                    raise InputError(f"{where}: `<<` must name a mapping.")
                merged = {**_flatten(part, prefix, path, problems), **merged}
            continue
        if isinstance(value, yaml.MappingNode):
            found = _flatten(value, f"{name}.", path, problems)
        else:
            found = {name: _value(value)}
        repeated = found.keys() & values.keys()
        problems += [f"{where}: {again} is set twice; keep one." for again in sorted(repeated)]
        values.update(found)
    return {**merged, **values}


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    return [_value(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else {}
