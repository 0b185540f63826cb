"""The process's workspaces: their settings, and the arenas that threads have in them."""

import functools
import importlib
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from . import _deallocator, _loky
from ._arena import Arena, huge_thresholds, is_limited, native_limit
from ._deallocator import lock
from ._errors import ConfigurationError
from ._log import log
from ._native import core
from .config import (
    KEEP,
    Configuration,
    HugePages,
    Keep,
    Layers,
    Mode,
    WorkspaceConfiguration,
    check_id,
    format_size,
)

_FIXED = ("alignment", "location", "directory", "device", "mirroring", "initial_size")
"""The settings that an arena is built on."""


class Record(core.Ledger):
    """A workspace. It is remembered for the life of the process, with its latest options."""

    def __init__(self, key: int) -> None:
        self.id = _ids[key]
        self.options: Mapping[str, Any] = {}
        self.tenants: dict[Tenant, None] = {}
        self.last_call: tuple[object, dict[str, Any], Mapping[str, Any]] = (None, {}, {})
        """The latest arguments and what they came to, so that a loop need not parse them anew."""
        self._config: WorkspaceConfiguration | None = None

    @property
    def config(self) -> WorkspaceConfiguration:
        with lock:
            if self._config is None:
                self.adopt(layers().resolve(self.id, self.options))
            assert self._config is not None
            return self._config

    def adopt(self, config: WorkspaceConfiguration | None) -> None:
        self._config = config
        if config is not None:
            limited = is_limited(config, layers().merged)
            self.set_limit(native_limit(config.memory_limit), limited)

    def arenas(self) -> list[Arena]:
        found = (tenant.arenas.get(self) for tenant in list(self.tenants))
        return [arena for arena in found if arena is not None and not arena.retired]


class Tenant:
    """A thread, as far as it has arenas."""

    def __init__(self) -> None:
        self.ident, self.name = threading.get_ident(), threading.current_thread().name
        self.arenas: dict[Record, Arena] = {}

    def end(self) -> None:
        for record in list(self.arenas):
            if arena := _detach(self, record):
                scopes = core.open_scopes(arena)
                unstand([scope for scope in scopes if scope in _standing])
                for scope in scopes:  # A generator's may stay open for long.
                    scope.move(None)
                _retire(arena)


class _Lease:
    """Dies with its thread."""

    def __init__(self, tenant: Tenant) -> None:
        self.tenant = tenant

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self.tenant.end()


class _Here(threading.local):
    arenas: Mapping[Record, Arena] = {}
    lease: _Lease | None = None


here = _Here()
records: dict[str, Record] = core.records
_ids: dict[int, str] = {}  # By the key of each one's ledger.
_keys = itertools.count(1)
_layers: Layers | None = None
_standing: dict[core.Scope, tuple[Tenant, Record]] = {}


def layers() -> Layers:
    if _layers is None:
        configure()
    assert _layers is not None
    return _layers


def record_of(id: str) -> Record:
    check_id(id)
    _guard_forks()
    with lock:
        if id not in records:
            key = next(_keys)
            _ids[key] = id = str.__str__(id)
            records.setdefault(id, Record(key))
        return records[id]


def id_of(key: int) -> str | None:
    return _ids.get(key)


def all_arenas() -> list[Arena]:
    return [arena for record in list(records.values()) for arena in record.arenas()]


def cuda() -> Any:
    """Return the one door to the floor above, for a workspace or an array on a GPU."""
    return importlib.import_module("workspaces.cuda._hooks")


def _tenant() -> Tenant:
    if here.lease is None:
        here.lease = _Lease(Tenant())
        here.arenas = here.lease.tenant.arenas
        _loky.watch()
    return here.lease.tenant


# Arenas


def target_for(record: Record, *, standing: bool) -> Arena | int:
    """Return the calling thread's arena, new if need be, or what stands for it in bypass mode."""
    if sys.is_finalizing():  # Too little of the interpreter is left to set one up.
        return core.ORDINARY
    tenant = _tenant()
    with lock:
        arena, new = _arena_of(tenant, record)
    if arena is None:
        # A scope of `install` must be able to move into an arena, if `configure` can allow that.
        movable = standing and layers().origin("mode") != "WORKSPACES_MODE"
        return core.WATCHED if movable else core.ORDINARY
    if new:
        try:
            log.debug("Workspace %r has a new arena in thread %r.", record.id, tenant.name)
            if arena.config.initial_size:
                _warn_if_overbooked(each.config for each in all_arenas())
            # Most threads that a program starts never make a large array.
            arena.fill(lazily=standing)
        except BaseException:
            _detach(tenant, record)
            _retire(arena)
            raise
    return arena


def _arena_of(tenant: Tenant, record: Record) -> tuple[Arena | None, bool]:
    if record.config.mode is Mode.BYPASS:
        return None, False
    arena = tenant.arenas.get(record)
    if arena is not None and not arena.retired:
        return arena, False
    kind = Arena if record.config.device == "cpu" else cuda().arena_class(record.config)
    arena = kind(record.id, tenant.name, record, record.config, layers().merged)
    record.tenants[tenant] = None
    tenant.arenas[record] = arena
    return arena, True


def _detach(tenant: Tenant, record: Record) -> Arena | None:
    with lock:
        record.forget_recent()
        record.tenants.pop(tenant, None)
        return tenant.arenas.pop(record, None)


def _retire(arena: Arena) -> None:
    if arena.retire():
        _deallocator.forget(arena)
    else:
        arena.trim()


def _warn_if_overbooked(configs: Iterable[WorkspaceConfiguration]) -> None:
    total = sum(config.initial_size for config in configs if config.location == "ram")
    limit = layers().merged.memory_limit
    if limit is not None and total > limit:
        warnings.warn(
            f"Preallocations (initial_size) add up to {format_size(total)}, more than the process's"
            f" memory_limit of {format_size(limit)}. They will not all stay resident.",
            RuntimeWarning,
            stacklevel=4,
        )


def destroy(record: Record, *, all_threads: bool) -> None:
    """Retire arenas. One with a block open is trimmed now, and retired when that is left."""
    with lock:
        installed = {tenant for tenant, each in _standing.values() if each is record}
        arenas = []
        for tenant in list(record.tenants) if all_threads else [_tenant()]:
            if (arena := tenant.arenas.get(record)) is not None:
                arenas.append(arena)
                if tenant in installed or not core.open_scopes(arena):
                    _detach(tenant, record)
    _dispose(arenas)


def _dispose(arenas: Iterable[Arena]) -> None:
    """Retire arenas, and find new ones for the scopes of ``install`` that were in them."""
    for scope, (tenant, record) in list(_standing.items()):
        _rehouse(scope, tenant, record)
    for arena in arenas:
        log.debug("Workspace %r destroys its arena in thread %r.", arena.id, arena.thread)
        _retire(arena)


def _rehouse(scope: core.Scope, tenant: Tenant, record: Record) -> None:
    """Move a scope to its thread's arena, and again if another thread destroyed that meanwhile."""
    tried = scope.arena
    while True:
        with lock:
            if scope not in _standing:
                return
            arena, new = _arena_of(tenant, record)
        if arena is not None and new:
            arena.fill(lazily=True)
        if arena is tried:
            return
        if (tried := arena) is not scope.arena:
            scope.move(arena)


def _detach_all(record: Record) -> list[Arena]:
    return [arena for tenant in list(record.tenants) if (arena := _detach(tenant, record))]


def stand(door: core.Door, record: Record) -> core.Scope:
    """Open the calling thread's scope of ``install``."""
    scope = door._stand()
    _standing[scope] = _tenant(), record
    _deallocator.follow(scope)
    return scope


def standing(door: core.Door | None) -> list[core.Scope]:
    """Return the scopes that ``stand`` has open for this very handle."""
    return [scope for scope in list(_standing) if scope.door is door]


def unstand(scopes: Iterable[core.Scope]) -> None:
    """Close scopes that ``stand`` opened."""
    for scope in scopes:
        with lock:
            _standing.pop(scope, None)
        _deallocator.unfollow(scope)
        try:
            scope.close()
        except MemoryError:
            continue  # It has been logged, and there is no block whose exit could raise it.


# Settings


def reconcile(record: Record, options: Mapping[str, Any], *, replace: bool) -> None:
    """Make the workspace follow a call's options, or raise if its arenas contradict them."""
    with lock:
        if options == record.options:
            return
        arenas, conflicts = record.arenas(), _conflicts(record, options)
        if not conflicts and not replace:
            if not options.keys() <= record.options.keys():
                record.options = {**record.options, **options}
            return
        if arenas and not replace:
            raise ConfigurationError(
                f"Workspace {record.id!r} is in use with {conflicts}. Pass replace=True to start it"
                " afresh, destroy it first, or take another id."
            )
        config = layers().resolve(record.id, options)
        outdated = _detach_all(record) if any(each.config != config for each in arenas) else []
        record.options = options
        record.adopt(config)
    _dispose(outdated)


def _conflicts(record: Record, options: Mapping[str, Any]) -> str:
    try:
        config = record.config
    except ConfigurationError:
        return "settings that contradict each other"
    moot = {"mode"} if layers().merged.mode is not Mode.NORMAL else set()
    if options.get("aggressiveness", "") is None and not record.options.get("aggressiveness"):
        moot.add("aggressiveness")
    return ", and ".join(
        f"{name} = {_plain(getattr(config, name))!r}, not {_plain(value)!r}"
        for name, value in options.items()
        if name not in moot and getattr(config, name) != value
    )


def _plain(value: object) -> object:
    return str(value) if isinstance(value, str) else value


def configure(
    source: Configuration | str | os.PathLike[str] | Keep | None = KEEP, /, **fields: Any
) -> None:
    """Change the process's settings, for the arenas that exist too, and re-read the environment.

    ``fields`` are those of ``Configuration``, and add to what code has set so far. A
    ``Configuration`` replaces that, a path replaces the file named before, and None forgets both.
    On an error nothing changes.
    """
    global _layers
    _guard_forks()
    with lock:
        new = (_layers or Layers()).updated(source, fields)
        configs = {record: _reconfigured(record, new) for record in list(records.values())}
        _layers, process, outdated = new, new.merged, []
        for record, config in configs.items():
            record.adopt(config)
            if config is not None and config.mode is Mode.BYPASS:
                outdated += _detach_all(record)
            for arena in record.arenas():
                arena.apply(record.config, process)
        _deallocator.set_memory_limit(process.memory_limit)
        core.set_ordinary_huge(*huge_thresholds(HugePages.AUTO))
        core.set_limits(native_limit(process.memory_limit), native_limit(process.max_cache))
    _dispose(outdated)
    _deallocator.nudge()
    _warn_if_overbooked(process.workspaces.values())


def _reconfigured(record: Record, new: Layers) -> WorkspaceConfiguration | None:
    """Return a workspace's new settings, or None if they are wrong and nobody is using it."""
    in_use = bool(record.arenas())
    try:
        config = new.resolve(record.id, record.options)
    except ConfigurationError:
        if in_use:
            raise
        return None
    for name in _FIXED if in_use else ():
        if getattr(config, name) != getattr(record.config, name):
            raise ConfigurationError(
                f"{name} cannot change from {_plain(getattr(record.config, name))!r} to"
                f" {_plain(getattr(config, name))!r} for workspace {record.id!r}, whose arenas were"
                " built on it. Call destroy_all(all_threads=True) first, after any uninstall()."
            )
    return config


def configuration() -> Configuration:
    """Return the process's settings, merged from files, the environment and code."""
    return layers().merged


# Forks


@functools.cache
def _guard_forks() -> None:
    _deallocator.guard_forks()
    os.register_at_fork(after_in_child=_in_child)


def _in_child() -> None:
    """The other threads are gone, and a cache shared with the parent would only be copied."""
    try:
        ident = threading.get_ident()
        unstand([scope for scope, (tenant, _) in _standing.items() if tenant.ident != ident])
        for tenant in {tenant for record in records.values() for tenant in record.tenants}:
            if tenant.ident != ident:
                tenant.end()
        for arena in all_arenas():
            arena.trim()
    finally:
        _deallocator.restart()
