"""Writing to and reading from the feature cache."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossray.inference.feature_cache import FeatureCache


def generate_value(key):
    """Return bytes whose content and length are unique to the single letter `key`."""
    return key.encode() * ord(key)


@given(st.lists(st.dictionaries(st.sampled_from("abcdefgh"), st.none(), min_size=1), max_size=4))
def test_find_rows_returns_the_values_of_all_segments_in_key_order(tmp_path_factory, segments):
    cache = FeatureCache(tmp_path_factory.mktemp("cache"))
    for keys in segments:
        cache.add_rows(list(keys), [generate_value(key) for key in keys])
    requested_keys = list("hgfedcba")
    is_cached, blobs = cache.find_rows(pa.array(requested_keys))
    expected_keys = sorted({key for keys in segments for key in keys}, reverse=True)
    assert np.array(requested_keys)[is_cached].tolist() == expected_keys
    assert blobs.read() == [generate_value(key) for key in expected_keys]


def test_require_rows_reports_missing_keys(tmp_path):
    cache = FeatureCache(tmp_path)
    cache.add_rows(["a"], [generate_value("a")])
    with pytest.raises(OSError, match="lacks 1 of the 2 values"):
        cache.require_rows(pa.array(["a", "b"]))
