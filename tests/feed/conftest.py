import faulthandler
import os

import pytest


@pytest.fixture(autouse=True)
def _watchdog(capfd):
    """A test that hangs prints every thread's stack, and ends the run."""
    with capfd.disabled():
        terminal = os.dup(2)
    faulthandler.dump_traceback_later(120, exit=True, file=terminal)
    yield
    faulthandler.cancel_dump_traceback_later()
    os.close(terminal)
