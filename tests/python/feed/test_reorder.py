from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from kerasfleet.feed import reorder


@given(
    arrays.array_shapes(min_dims=2, max_dims=5, max_side=7),
    st.sampled_from(["bool", "uint8", "float16", "float32", "int64"]),
    st.sampled_from([2, 6]),
)
def test_every_value_keeps_its_index_with_any_tiles_and_threads(shape, dtype, cores):
    values = np.random.default_rng(1).integers(0, 2 if dtype == "bool" else 256, shape)
    array = np.asfortranarray(values, dtype)
    with (
        mock.patch.multiple(reorder, _TILE_BYTES=64, _BYTES_PER_THREAD=8),
        mock.patch("os.cpu_count", return_value=cores),
    ):
        result = reorder.in_row_order(array)
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.c_contiguous
    assert result.ctypes.data % 64 == 0
    assert not np.shares_memory(result, array)
