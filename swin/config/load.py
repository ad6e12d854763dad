"""Merge the defaults, BASE files, a config file and the command line into one frozen config."""

from __future__ import annotations

import copy
import difflib
import os
import re
import shlex
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence, Union

import yaml
from yacs.config import CfgNode

from swin.config import files
from swin.config.defaults import DATASET_CLASSES, KEYS, LACKING, SIMMIM_KEYS, TASK_DEFAULTS
from swin.config.validate import conflicts, unused_keys
from swin.errors import InputError, raise_all

Opts = Union[Sequence[Any], Mapping[str, Any], str]  # KEY VALUE ..., KEY=VALUE ..., or a dict

COMMAND_LINE = "the arguments"  # flags and --opts, or those of a Python call
ACCUMULATION = ("TRAIN.ACCUMULATION_STEPS", "IPU.GRADIENT_ACCUMULATION_STEPS")

_EXPERTS = "MODEL.SWIN_MOE.NUM_EXPERTS"
_MAX_FILES = 100
_SECTIONS = {key.rsplit(".", cut)[0] for key in KEYS for cut in (1, 2, 3)} - KEYS.keys()


class Source(NamedTuple):
    """The values that one file, checkpoint or command line sets, with its name for messages."""

    name: str
    values: Mapping[str, Any]  # KEY.PATH -> value


def load_config(path: str | os.PathLike[str] | CfgNode, opts: Opts = ()) -> CfgNode:
    """Load a file, a shipped config's name or an edited config, and apply `opts` to it."""
    if isinstance(path, CfgNode):
        return from_sources(_sources_of(path), opts)
    problems: list[str] = []
    sources: list[Source] = []
    _add_file(files.find(os.fspath(path)), [], sources, problems)
    return from_sources(sources, opts, problems)


def from_sources(
    sources: Sequence[Source], opts: Opts = (), problems: Sequence[str] = ()
) -> CfgNode:
    """Merge sources, of which the later wins. Raise one InputError that lists every problem."""
    found = list(problems)
    values = {name: copy.deepcopy(key.default) for name, key in KEYS.items()}
    origins: dict[str, str] = {}
    refused: set[str] = set()
    for source in [*sources, Source(COMMAND_LINE, parse_opts(opts, found))]:
        parsed = _parse(source, found)
        refused |= source.values.keys() - parsed.keys()
        values.update(parsed)
        # A key that is set again moves to the end, so that `origins` stays in source order.
        origins = {key: name for key, name in origins.items() if key not in parsed}
        origins.update(dict.fromkeys(parsed, source.name))
    if "MODEL.NUM_CLASSES" not in origins:
        values["MODEL.NUM_CLASSES"] = DATASET_CLASSES.get(values["DATA.DATASET"], 1000)
    named = re.search(r"_(\d{1,3})expert_", values["MODEL.NAME"])  # Microsoft's only record of it
    if named and values["MODEL.TYPE"] == "swin_moe" and _EXPERTS not in origins:
        values[_EXPERTS] = int(named[1])
    if "MODEL.TASK" not in origins and any(key.startswith(SIMMIM_KEYS) for key in origins):
        values["MODEL.TASK"] = "simmim"
    of_task = TASK_DEFAULTS.get(values["MODEL.TASK"], {})
    values.update({key: value for key, value in of_task.items() if key not in origins})

    # A refused key keeps its earlier value, which must not be blamed for a conflict.
    for key, problem, others in conflicts(_frozen(values, origins), origins):
        if not refused & {key, *others}:
            found.append(f"{origins.get(key, 'the defaults')}: {key} {problem}")
    raise_all(found)

    for key in unused_keys(values["MODEL.TYPE"], origins):
        values[key] = KEYS[key].default
        del origins[key]
    return _frozen(values, origins)


def with_overrides(
    cfg: CfgNode, changes: Mapping[str, Any], origin: str, underneath: bool = False
) -> CfgNode:
    """Return a validated copy of `cfg` with `changes`. With `underneath`, only defaults change."""
    kept = _sources_of(cfg)
    new = Source(origin, changes)
    return from_sources([new, *kept] if underneath else [*kept, new])


def _sources_of(cfg: CfgNode) -> list[Source]:
    """Recover a config's sources. Edits that the caller made to the CfgNode come last."""
    values = flatten(cfg)
    loaded = cfg.__dict__.get("loaded") or {name: key.default for name, key in KEYS.items()}
    edits = {key: value for key, value in values.items() if value != loaded.get(key)}
    origins = cfg.__dict__.get("origins", {})
    kept = [Source(name, {key: loaded[key]}) for key, name in origins.items()]
    return [*kept, Source("the config", edits)]


def origin_of(cfg: CfgNode, key: str) -> str | None:
    """Return the name of the source that set `key`, or None if it has its default."""
    return cfg.__dict__.get("origins", {}).get(key)


def is_set_later(cfg: CfgNode, key: str, other: str) -> bool:
    """Return whether `key` was set by a later source than `other` was."""
    order = [None, *dict.fromkeys(cfg.__dict__.get("origins", {}).values())]
    return order.index(origin_of(cfg, key)) > order.index(origin_of(cfg, other))


def stored_source(name: str, stored: Mapping[str, Any], leave_out: Sequence[str] = ()) -> Source:
    """Return a checkpoint's config as a source, without keys that have a prefix in `leave_out`."""
    values = flatten(stored)
    kept = {key: value for key, value in values.items() if not key.startswith(tuple(leave_out))}
    return Source(name, kept)


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Convert nested mappings to one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in node.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def as_plain(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a config to nested dicts, which `torch.load(weights_only=True)` can open."""
    return _nest(flatten(cfg))


def dump(cfg: Mapping[str, Any]) -> str:
    """Format a config as YAML that `load_config` reads back."""
    return yaml.dump(as_plain(cfg), Dumper=_Dumper, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes each list on the line of its key."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: Any = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


def as_words(opts: Opts) -> list[Any]:
    """Convert any form of `opts` to a flat list of command-line words."""
    if isinstance(opts, Mapping):
        return [word for pair in flatten(opts).items() for word in pair]
    return shlex.split(opts) if isinstance(opts, str) else list(opts)


def parse_opts(opts: Opts, problems: list[str]) -> dict[str, Any]:
    """Return the unparsed value of each key in `opts`, appending mistakes to `problems`."""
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
    return values


def _is_unclosed(text: str) -> bool:
    opened, closed = (sum(map(text.count, brackets)) for brackets in ("[(", "])"))
    return text.startswith(("[", "(")) and opened > closed


def _add_file(path: Path, chain: list[Path], sources: list[Source], problems: list[str]) -> None:
    if path.resolve() in (link.resolve() for link in chain):
        raise InputError(f"BASE goes in a circle: {' -> '.join(map(str, [*chain, path]))}.")
    if len(chain) + len(sources) >= _MAX_FILES:
        raise InputError(f"{path}: BASE brings in more than {_MAX_FILES} files.")
    values = files.read(path, problems)
    bases = values.pop("BASE", None)
    for base in filter(None, bases if isinstance(bases, list) else [bases]):
        _add_file(files.find(str(base), beside=path), [*chain, path], sources, problems)
    sources.append(Source(str(path), values))


def _parse(source: Source, problems: list[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for key, value in source.values.items():
        if key in KEYS:
            try:
                parsed[key] = KEYS[key].kind(value)
            except ValueError as expected:
                shown = "empty" if value is None else repr(value)[:80]
                problems.append(f"{source.name}: {key} is {shown}; it must be {expected}.")
        elif (problem := _unknown(key, value)) and f"{source.name}: {problem}" not in problems:
            problems.append(f"{source.name}: {problem}")
    spellings = [parsed[key] for key in ACCUMULATION if key in parsed]
    if len(set(spellings)) > 1:
        problems.append(
            f"{source.name}: {' and '.join(ACCUMULATION)} are one setting, but are "
            f"{spellings[0]} and {spellings[1]}; keep one."
        )
    return {**parsed, **dict.fromkeys(ACCUMULATION, spellings[0])} if spellings else parsed


def _unknown(key: str, value: Any) -> str | None:
    """Return the message for a key that we do not have, or None if it can be ignored."""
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
    """Return the keys whose last part contains that of `typed`, or else is spelled almost alike."""
    last = typed.rpartition(".")[2]
    endings = {key: key.rpartition(".")[2] for key in KEYS}
    near = [ending for ending in endings.values() if f"_{last}_" in f"_{ending}_"]
    near = near or difflib.get_close_matches(last, list(endings.values()), 1, cutoff=0.8)
    return [key for key, ending in endings.items() if ending in near]


def _nest(values: Mapping[str, Any]) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        node = root
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = copy.deepcopy(value)
    return root


def _frozen(values: Mapping[str, Any], origins: dict[str, str]) -> CfgNode:
    cfg = CfgNode(_nest(values))
    cfg.__dict__["origins"] = origins  # an attribute would become a key
    cfg.__dict__["loaded"] = copy.deepcopy(dict(values))
    cfg.freeze()
    return cfg
