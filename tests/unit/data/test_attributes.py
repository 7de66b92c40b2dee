import json

import pyarrow as pa
import pytest

from crossray.data.attributes import build_attribute_columns
from crossray.errors import UserError


def create_items(prices):
    return pa.table({"attributes": [json.dumps({"Price": price}) for price in prices]})


def test_null_nan_and_infinite_values_are_missing():
    columns = build_attribute_columns(create_items([1.5, None, float("nan"), float("-inf")]), ["price"])
    assert columns["price"].to_pylist() == [1.5, None, None, None]


@pytest.mark.parametrize(
    ("prices", "name", "expected_message"),
    [
        ([1], "label", "`label` cannot be"),
        ([1], "brand", "No item has the attribute 'brand'.*Price"),
        ([1, "cheap"], "price", "number for some items and text for others"),
        ([2**70], "price", "too large"),
    ],
)
def test_error_for_unusable_attribute_names_the_cause(prices, name, expected_message):
    with pytest.raises(UserError, match=expected_message):
        build_attribute_columns(create_items(prices), [name])
