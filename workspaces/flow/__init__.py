"""Run independent operations at once, and dependent ones in order.

with FlowController() as flow:
    flow.submit(np.add, a, b, c, reads=[a, b], writes=[c])
"""

from ._controller import FlowController

__all__ = ["FlowController"]
