"""``workspaces config``: check a file, and print the merged settings as TOML."""

import re
from collections.abc import Iterator

import click

from ..config import Configuration, Layers, Share, WorkspaceConfiguration, format_size
from ..config._settings import TABLES, names_of
from ..config._values import spell_size

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}
_COMMENT_COLUMN = 36


@click.command("config")
@click.argument("file", required=False)
def command(file: str | None) -> None:
    """Check FILE and print the merged settings.

    The output is TOML that reads back equal, with the origin of each setting in a comment. FILE
    merges with WORKSPACES_CONFIG and the other WORKSPACES_* variables as in configure(FILE).
    """
    layers = Layers().updated(file)
    for id in layers.merged.workspaces:
        layers.resolve(id, {})
    # TOML is UTF-8, whatever the terminal's encoding.
    click.echo("\n".join(_document(layers)).encode())


def _document(layers: Layers) -> Iterator[str]:
    merged = layers.merged
    yield "version = 1"
    yield from _table(layers, merged)
    yield "\n[defaults]"
    yield from _table(layers, merged.defaults, "defaults")
    for id, config in merged.workspaces.items():
        yield f"\n[workspaces.{id if re.fullmatch('[A-Za-z0-9_-]+', id) else _quoted(id)}]"
        yield from _table(layers, config, "workspaces", id)


def _table(
    layers: Layers, config: Configuration | WorkspaceConfiguration, *keys: str
) -> Iterator[str]:
    """Defaults are comments: as settings they would override a lower layer when read back."""
    for name in names_of(type(config)):
        if name in TABLES:
            continue
        value = config.given.get(name, getattr(config, name))
        line = f"{name} = {_toml(name, value)}"
        if origin := layers.origin(*keys, name):
            share = f", {format_size(value)} here" if isinstance(value, Share) else ""
            yield f"{line:{_COMMENT_COLUMN}} # {_printable(origin)}{share}"
        elif "workspaces" not in keys:
            yield f"{'# ' + line:{_COMMENT_COLUMN}} # default"


def _toml(name: str, value: object) -> str:
    if value is None:
        return '""' if name in ("aggressiveness", "directory") else '"none"'
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, Share) or (
        isinstance(value, int) and value >= 1024 and "cycles" not in name
    ):
        return _quoted(spell_size(value))
    return str(value).lower()


def _quoted(text: str) -> str:
    return f'"{_printable("".join(_ESCAPES.get(c, c) for c in text))}"'


def _printable(text: str) -> str:
    return "".join(
        c if c.isprintable() else f"\\u{ord(c):04X}" if ord(c) < 2**16 else f"\\U{ord(c):08X}"
        for c in text
    )
