"""The arena's contract, over pinned and device memory."""

import importlib.util
from pathlib import Path

import pytest

from workspaces import Workspace, owner

_spec = importlib.util.spec_from_file_location(
    "contract", Path(__file__).parents[1] / "core" / "test_contract.py"
)
contract = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(contract)

KINDS = {name: options for name, options in contract.KINDS.items() if "location" not in options}


def workspace(kind, **options):
    return Workspace("contract", device="cuda:0", **KINDS[kind], **options)


@pytest.mark.parametrize(
    ("mirroring", "kind"),
    [("host_only", "default"), ("host_only", "preallocated"), ("full", "immediate")],
)
@pytest.mark.parametrize(
    "clause",
    [
        contract.test_generated_programs_keep_every_byte,
        contract.test_a_long_random_churn_keeps_every_byte,
        contract.test_counters_are_exact,
    ],
)
def test_pinned_memory(cupy, mirroring, kind, clause):
    clause(workspace(kind, mirroring=mirroring))


def test_vast_pinned_zeros(cupy):
    pinned = workspace("default", mirroring="host_only")
    for dense in (True, False):
        contract.test_vast_zeros_are_zero_on_dirty_memory_and_resize_whole(pinned, dense)


@pytest.mark.parametrize("kind", KINDS)
def test_device_memory(cupy, kind, monkeypatch):
    """The same programs make CuPy arrays. Those cannot be resized, so that step changes stream."""
    streams = [cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)]

    class OnDevice(contract.Program):
        stream = 0

        def keep(self, template):
            door = self.open[-1] if self.open else None
            with streams[self.stream]:
                array = cupy.full(template.size, mark := next(self.marks), "u1")
            home = "contract" if door is self.doors[0] else None
            assert home is None or array.data.ptr % max(door.config.alignment, 512) == 0
            self.arrays.append([array, mark, home])

        @contract.rule()
        def resize(self):
            self.stream = 1 - self.stream

        @contract.rule()
        def every_array_is_intact(self):
            """A step, not an invariant, so that arrays are freed with their kernels pending."""
            cupy.cuda.runtime.deviceSynchronize()
            for array, mark, home in self.arrays:
                assert array.get().tobytes() == bytes([mark]) * array.size
                assert owner(array) == home

        def teardown(self):
            self.every_array_is_intact()
            super().teardown()

    monkeypatch.setattr(contract, "Program", OnDevice)
    contract.test_generated_programs_keep_every_byte(workspace(kind))
