"""NumPy before 2.0.2 computes otherwise on arrays that touch in memory."""

import numpy as np
import pytest

from workspaces import Workspace


@pytest.mark.parametrize("size", [8, 252, 256, 4096])
def test_a_product_does_not_depend_on_where_its_operands_lie(size):
    operands = np.random.default_rng(0).random((2, 2 * size)).view(complex)
    expected = operands[0] * operands[1]
    with Workspace("w"):
        products = [(a, b, a * b) for _ in range(9) for a, b in [map(np.copy, operands)]]
    assert {product.tobytes() for _, _, product in products} == {expected.tobytes()}
