"""Configuration files: from bytes to fields under their proper names. Loaded on first use."""

import functools
import io
import json
import os
import re
import tomllib
from collections.abc import Iterable
from typing import Any

from .._errors import ConfigurationError
from ._values import fold, show

_VERSION = 1
_MAX_BYTES = 1_000_000
_TOO_DEEP = "the file is nested too deep. Settings need three levels at most."
_YAML_TAGS = {
    f"tag:yaml.org,2002:{kind}"
    for kind in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp")
}


def read_fields(path: str) -> dict[str, Any]:
    """Return a file's arguments for Configuration. What is out of shape is left for it to find."""
    path = os.path.abspath(os.path.expanduser(path))
    folder, name = os.path.split(path)
    document = _parse(name.lower(), _read_text(path))
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ConfigurationError(f"the file must hold a table of settings, not {show(document)}.")

    fields = _folded(document)
    if name.lower() == "pyproject.toml" or "tool" in fields:
        tools = fields.get("tool")
        table = _folded(tools).get("workspaces") if isinstance(tools, dict) else None
        if not isinstance(table, dict):
            raise ConfigurationError("the file has no [tool.workspaces] table.")
        fields = _folded(table)

    version = fields.pop("version", _VERSION)
    if show(version).strip("' ") not in (f"{_VERSION}", f"{_VERSION}.0"):
        raise ConfigurationError(
            f"version = {show(version)} is not a format that this release reads. Write"
            f" version = {_VERSION}, or upgrade numpy-workspaces if the file is newer."
        )
    if "defaults" in fields:
        fields["defaults"] = _workspace_fields(fields["defaults"], folder)
    if isinstance(tables := fields.get("workspaces"), dict):
        fields["workspaces"] = {id: _workspace_fields(tables[id], folder) for id in tables}
    return fields


def _workspace_fields(table: object, folder: str) -> object:
    if not isinstance(table, dict):
        return table
    fields = _folded(table)
    if isinstance(directory := fields.get("directory"), str) and directory.strip():
        fields["directory"] = os.path.join(folder, os.path.expanduser(directory.strip()))
    return fields


def _folded(table: dict[str, Any]) -> dict[str, Any]:
    return _unique((fold(key), value) for key, value in table.items())


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ConfigurationError(
                f"{show(key)} is given twice, as {show(table[key])} and as {show(value)}. Keep one."
            )
        table[key] = value
    return table


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigurationError(f"the file cannot be read: {reason}.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigurationError("the file is over 1 MB, too large to be a configuration.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeError:
        raise ConfigurationError("the file is not UTF-8 or UTF-16. Save it as UTF-8.") from None


def _parse(name: str, text: str) -> object:
    parsers = {"toml": _toml, "json": _json, "yaml": _yaml, "yml": _yaml}
    extension = name.rpartition(".")[2]
    if extension not in parsers:
        raise ConfigurationError("the file's name must end in .toml, .json, .yaml or .yml.")
    try:
        return parsers[extension](text) if text.strip() else None
    except RecursionError:
        raise ConfigurationError(_TOO_DEEP) from None
    except ConfigurationError:
        raise
    except ValueError as error:
        raise ConfigurationError(f"the file is not valid {extension.upper()}: {error}") from None


def _json(text: str) -> object:
    return json.loads(text, object_pairs_hook=_unique)


def _toml(text: str) -> object:
    # tomllib takes time and memory that are quadratic in the parts of a dotted key.
    if re.search(r"""(?:\.[ \t]*+[\w"'-]++[ \t]*+){64}""", text):
        raise ConfigurationError(_TOO_DEEP)
    try:
        return tomllib.loads(text + "\n")
    except tomllib.TOMLDecodeError as error:
        # Its messages give a position but no key, so the line is quoted.
        position = re.search(r"at line (\d+)", str(error))
        if position is None:
            raise
        line = text.split("\n")[int(position[1]) - 1].strip()
        mend = ""
        if re.search("overwrite|twice|Duplicate", str(error)):
            mend = " A key is given twice. Keep one."
        elif re.fullmatch(r"[^=]+=[^\"'\[{]+", line):
            mend = ' Text needs quotes, as in "2 GiB".'
        raise ValueError(f"{error}, in {show(line)}.{mend}") from None


def _yaml(text: str) -> object:
    """Build plain data with every scalar as text: YAML would take ``no`` or ``010`` for others."""
    try:
        import yaml
    except ImportError:
        raise ConfigurationError(
            "reading YAML needs PyYAML: pip install 'numpy-workspaces[yaml]'"
        ) from None

    @functools.cache  # Aliases of aliases would otherwise take exponential time.
    def plain(node: yaml.Node) -> object:
        line = node.start_mark.line + 1
        if node.tag not in _YAML_TAGS:
            raise ConfigurationError(f"line {line}: only plain data is read, not {node.tag!r}.")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        inherited: dict[str, Any] = {}
        pairs = []
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigurationError(f"line {line}: a key must be text.")
            content = plain(value)
            if not key.tag.endswith(":merge"):
                pairs.append((key.value, content))
                continue
            for base in content if isinstance(content, list) else [content]:
                if not isinstance(base, dict):
                    raise ConfigurationError(f"line {line}: '<<' takes tables, not {show(base)}.")
                inherited = base | inherited
        return inherited | _unique(pairs)

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(str(error).replace('in "<unicode string>", ', "at ")) from None
    return None if root is None else plain(root)
