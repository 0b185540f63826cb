import inspect

import numpy as np
import pandas as pd
import pytest

from workspaces import EscapeError, EscapeWarning, Workspace, current, detach, leverage


def line():
    return inspect.currentframe().f_back.f_lineno


def test_raise_comes_after_the_scope_is_left_and_names_the_line():
    with pytest.raises(EscapeError) as caught, Workspace("w", on_escape="raise") as workspace:
        kept, made_at = np.ones(128), line()
    assert f"{__file__}:{made_at}: 1 array, 1 KiB" in str(caught.value)
    assert (current(), kept.sum(), workspace.stats.escaped_arrays) == (None, 128, 1)
    with workspace:
        np.ones(3)


def test_warn_points_at_the_block():
    with pytest.warns(EscapeWarning, match="'w': 1 array") as caught:  # noqa: SIM117
        with Workspace("w", on_escape="warn"):
            kept = np.ones(128)
    assert (caught[0].filename, kept.size) == (__file__, 128)


def test_copies_garbage_and_errors_are_not_escapes():
    workspace = Workspace("w", on_escape="raise")
    with Workspace("outer"), workspace:
        copies = detach(np.ones(3)), leverage(np.ones(3))
        garbage = [np.ones(3)]
        garbage.append(garbage)
        del garbage
    with pytest.raises(KeyError), workspace:
        raise KeyError(np.ones(len(copies)))


def test_a_loops_locals_need_one_retained_cycle():
    workspace, hoard = Workspace("w", on_escape="raise", retain_cycles=1), []
    for _ in range(5):
        with workspace:
            local = np.ones(3)
    assert (workspace.stats.live_arrays, workspace.stats.escaped_arrays) == (1, 0)
    hoard.append(local)
    with pytest.raises(EscapeError, match=r"1 array.*the cycle and 1 more"), workspace:
        local = np.ones(3)


def test_what_a_decorated_function_returns_is_exempt_and_the_rest_is_not():
    hoard = []

    @Workspace("w", on_escape="raise")
    def step(leak):
        hoard.extend(np.ones(7) for _ in range(leak))
        return {"view": np.ones(9)[2:], "frame": pd.DataFrame({"a": np.arange(5.0)})}

    result = step(0)
    with pytest.raises(EscapeError, match="2 arrays, 112 B"):
        step(2)
    assert result["frame"]["a"].sum() == 10


def test_a_deferred_functions_result_is_exempt_only_in_its_own_workspace():
    ones = Workspace("library", defer=True, on_escape="raise")(np.ones)
    kept = [ones(3)]
    with pytest.raises(EscapeError, match="'w': 1 array"), Workspace("w", on_escape="raise"):
        kept.append(ones(3))
