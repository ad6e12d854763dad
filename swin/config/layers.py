"""Parses each source of config values (a file, flags or a checkpoint) into a `Layer` to merge."""

from __future__ import annotations

import contextlib
import copy
import difflib
import enum
import os
import shlex
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Union

import yaml

from swin.config.keys import KEYS, LACKING
from swin.errors import InputError
from swin.utils.text import open_text

Opts = Union[Sequence[Any], Mapping[str, Any], str]  # KEY VALUE ..., KEY=VALUE ..., or a dict

COMMAND_LINE = "the arguments"  # the name of the layer of flags and --opts, or of a Python call
USER_MODEL = "the model"  # the name of the layer with the settings of a user's `model`

_ACCUMULATION = ("TRAIN.ACCUMULATION_STEPS", "IPU.GRADIENT_ACCUMULATION_STEPS")
_SECTIONS = {key.rsplit(".", cut)[0] for key in KEYS for cut in (1, 2, 3)} - KEYS.keys()

_MAX_FILES = 100
MAX_BYTES = 256 * 1024
MAX_NODES = 10_000  # after aliases are expanded
MAX_NESTING = 20

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Level(enum.IntEnum):
    """The precedence of a config source. Higher levels override lower ones and the defaults."""

    WEIGHTS = enum.auto()  # what pretrained weights, or a user's model, say about themselves
    SHIPPED = enum.auto()  # a file in our configs/ folder
    STORED = enum.auto()  # the config in a checkpoint
    USER = enum.auto()  # the user's files and flags, in the order in which they were given
    RESOLVED = enum.auto()  # what follows from the data or the device, such as the class count


class Layer(NamedTuple):
    """The parsed config values from one source, such as a YAML file, and any errors in them."""

    name: str
    level: Level
    values: Mapping[str, Any]  # KEY.PATH -> value
    problems: Sequence[str] = ()  # which `merge` reports together with those of the other layers
    unparsed: frozenset[str] = frozenset()  # the keys whose values could not be parsed

    @classmethod
    def parse(
        cls, name: str, level: Level, written: Mapping[str, Any], problems: Sequence[str] = ()
    ) -> Layer:
        """Build a `Layer` by parsing `written`, the raw config values of the source `name`.

        An unknown key or invalid value does not raise. Its error message is stored in the layer,
        after the earlier messages in `problems`.
        """
        values: dict[str, Any] = {}
        errors = []
        for key, value in written.items():
            if key not in KEYS:
                errors.append(_describe_unknown(key, value))
                continue
            try:
                values[key] = KEYS[key].kind(value)
            except ValueError as expected:
                shown = "empty" if value is None else repr(value)[:80]
                errors.append(f"{key} is {shown}; it must be {expected}.")
        spellings = [values[key] for key in _ACCUMULATION if key in values]
        if len(set(spellings)) > 1:
            errors.append(
                f"{' and '.join(_ACCUMULATION)} are one setting, but are {spellings[0]} and "
                f"{spellings[1]}; keep one."
            )
        if spellings:
            values.update(dict.fromkeys(_ACCUMULATION, spellings[0]))
        named = [f"{name}: {error}" for error in dict.fromkeys(errors) if error]
        return cls(name, level, values, [*problems, *named], frozenset(written) - values.keys())


def file_layers(name: str) -> list[Layer]:
    """Return a `Layer` of values for each file that a config inherits by BASE, then for itself.

    `name` is the config's path, or the name of a config that is bundled with swin.
    """
    layers: list[Layer] = []
    _add_file(find(name), [], layers)
    return layers


def _add_file(path: Path, chain: list[Path], layers: list[Layer]) -> None:
    if path.resolve() in (link.resolve() for link in chain):
        raise InputError(f"BASE goes in a circle: {' -> '.join(map(str, [*chain, path]))}.")
    if len(chain) + len(layers) >= _MAX_FILES:
        raise InputError(f"{path}: BASE brings in more than {_MAX_FILES} files.")
    problems: list[str] = []
    values = read(path, problems)
    bases = values.pop("BASE", None)
    for base in filter(None, bases if isinstance(bases, list) else [bases]):
        _add_file(find(str(base), beside=path), [*chain, path], layers)
    is_shipped = SHIPPED.resolve() in path.resolve().parents
    # A shipped file that BASE lists after one of the user's must still win over that one.
    follows_user = bool(layers) and layers[-1].level is Level.USER
    level = Level.SHIPPED if is_shipped and not follows_user else Level.USER
    layers.append(Layer.parse(str(path), level, values, problems))


def opts_layer(opts: Opts) -> Layer:
    """Parse config overrides from the command line, or from a Python call, into a `Layer`."""
    problems: list[str] = []
    values: dict[str, Any] = {}
    words = as_words(opts)
    while words:
        key, equals, value = str(words.pop(0)).partition("=")
        key = key.strip().upper()
        if not equals:
            if not words:
                problems.append(f"{COMMAND_LINE}: {key} has no value; write KEY VALUE.")
                break
            value = words.pop(0)
        is_list = key not in KEYS or not isinstance(KEYS[key].default, str)
        # A shell splits `[2, 2]` at the space.
        while words and is_list and _is_unclosed(str(value)):
            value += " " + str(words.pop(0))
        if key in values and str(values[key]) != str(value):
            problems.append(
                f"{COMMAND_LINE}: {key} is set twice, to {values[key]!r} and {value!r}; keep one."
            )
        values[key] = value
    return Layer.parse(COMMAND_LINE, Level.USER, values, problems)


def as_words(opts: Opts) -> list[Any]:
    """Convert config overrides (a dict, string or list) to a flat list like [KEY, VALUE, ...]."""
    if isinstance(opts, Mapping):
        return [word for pair in flatten(opts).items() for word in pair]
    return shlex.split(opts) if isinstance(opts, str) else list(opts)


def _is_unclosed(text: str) -> bool:
    opened, closed = (sum(map(text.count, brackets)) for brackets in ("[(", "])"))
    return text.startswith(("[", "(")) and opened > closed


def _describe_unknown(key: str, value: Any) -> str | None:
    """Return the error message for an unknown config key, or None if it is safe to ignore."""
    for name, (harmless, instead) in LACKING.items():
        if key == name or key.startswith(f"{name}."):
            is_harmless = str(value).lower() in harmless
            return None if is_harmless else f"{name} is not supported: {instead}."
    if key in _SECTIONS:
        return None if value is None else f"{key} is a section; set one of the keys inside it."
    if near := _near_keys(key):
        return f"{key} is not a config key. It may be {' or '.join(near)}."
    return f"{key} is not a config key, nor near to one. Any run's config.yaml has them all."


def _near_keys(typed: str) -> list[str]:
    """Return the config keys that the unknown key `typed` may have meant, to suggest in an error.

    Only the names after the last dot are compared: by containment, or else by similar spelling.
    """
    last = typed.rpartition(".")[2]
    endings = {key: key.rpartition(".")[2] for key in KEYS}
    near = [ending for ending in endings.values() if f"_{last}_" in f"_{ending}_"]
    near = near or difflib.get_close_matches(last, list(endings.values()), 1, cutoff=0.8)
    return [key for key, ending in endings.items() if ending in near]


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in node.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert dotted keys to nested dicts, as a checkpoint stores a config."""
    root: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        node = root
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = copy.deepcopy(value)
    return root


def dump(nested: Mapping[str, Any]) -> str:
    """Format a nested config as YAML that `--cfg` reads back."""
    return yaml.dump(nest(flatten(nested)), Dumper=_Dumper, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes each list on the line of its key."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find(name: str, beside: Path | None = None) -> Path:
    """Return the path of the config `name`, which is a path or a bundled config's name.

    A relative path starts from the folder of the file `beside`, if given. Raise InputError if there
    is no such config.
    """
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
    """Read a YAML config into a dict by dotted key. Add an error to `problems` per duplicate key.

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
    """Yield each YAML node's nesting depth, lazily, as aliases can make the tree infinite."""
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
