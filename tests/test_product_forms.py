"""However a kernel writes a product and what it adds to it, a GPU runs it as a lone product.

The factors are small whole numbers, so every sum is exact in any order.
"""

from pathlib import Path

import numpy as np
import pytest

import tilec as package
from test_chains import explain, picked_plan, product, whole_numbers

KERNELS = package.load(Path(__file__).parent / "kernels" / "product_forms.tile")
UPDATES = ["added_to", "started_from", "summed_in_memory", "whole_depth"]
NAMES = [*UPDATES, "over_zeros", "over_elements"]


def tensors(m, n, k):
    return whole_numbers(m, k), whole_numbers(k, n), whole_numbers(m, n, dtype="f4")


@pytest.mark.parametrize("name", NAMES)
def test_each_way_loads_and_stores_by_the_copy_engine(name):
    plan = picked_plan(getattr(KERNELS, name), tensors(1280, 1536, 320))
    assert "products run on into the next" in plan
    assert "stores each warpgroup's pieces" in plan
    assert ("the copy engine loads it ahead" in plan) == (name in UPDATES)
    assert "a barrier" not in plan


def test_a_deep_update_is_split_over_clusters():
    assert explain(KERNELS.added_to, tensors(128, 768, 8192)).count("mapped to") == 1


def assert_exact(name, target, shape):
    a, b, c = tensors(*shape)
    expected = product(a, b) + (c if name in UPDATES else 0)
    getattr(KERNELS, name).options(target=target)(a, b, c)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("shape", [(2104, 2328, 200), (136, 200, 2056), (75, 51, 33), (40, 24, 0)])
@pytest.mark.parametrize("name", NAMES)
def test_each_way_is_exact_on_cuda(tilec, name, shape):
    tilec.require("cuda")
    assert_exact(name, "cuda", shape)


@pytest.mark.parametrize("name", ["summed_in_memory", "whole_depth", "over_zeros"])
def test_the_rewrites_of_all_targets_are_exact_on_opencl(tilec, name):
    tilec.require("opencl")
    assert_exact(name, "opencl", (13, 11, 33))


def test_old_values_are_loaded_before_the_store_on_cuda(tilec):
    tilec.require("cuda")
    a, b, c = tensors(2104, 2328, 200)
    before, old = c.copy(), np.empty_like(c)
    KERNELS.with_old_values.options(target="cuda")(a, b, c, old)
    np.testing.assert_array_equal(old, before)
    np.testing.assert_array_equal(c, before + product(a, b))
