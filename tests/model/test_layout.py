"""Flattening a point loses nothing, whatever its shapes and types."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from pymc_gphmc.model.layout import Layout

values = hnp.arrays(
    st.sampled_from(["float64", "float32", "int32", "int8", "bool"]),
    hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
)
points = st.dictionaries(st.text(min_size=1), values, min_size=1, max_size=4)
seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(points)
def test_a_point_comes_back_whole_in_any_order(point):
    layout = Layout.of(point)
    with np.errstate(invalid="ignore"):  # A signalling NaN warns when it is cast.
        position = layout.flatten(dict(reversed(point.items())))
    assert (position.shape, position.dtype) == ((layout.size,), np.float64)
    for name, value in layout.unflatten(position).items():
        np.testing.assert_array_equal(value, point[name], strict=True)
        assert not np.shares_memory(value, position)


@seeded
@given(points)
def test_masks_pick_out_their_variables(point):
    layout = Layout.of(point)
    owners = layout.flatten({name: np.full(point[name].shape, i) for i, name in enumerate(point)})
    for i, name in enumerate(point):
        np.testing.assert_array_equal(layout.mask([name]), owners == i)
        assert (layout.continuous[owners == i] == (point[name].dtype.kind == "f")).all()
