import faulthandler
import sys

import pytest


@pytest.fixture(autouse=True)
def _watchdog():
    """A test that hangs prints every thread's stack, and ends the run."""
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
