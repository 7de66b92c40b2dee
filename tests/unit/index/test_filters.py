"""Validation of filters. `test_search.py` checks which items they select."""

import pytest

from crossray.errors import UserError
from crossray.index.filters import parse_filter


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"cost": 1}, "Cannot filter by 'cost'; the index has price"),
        ({"price": "1"}, "needs a number"),
        ({"price": True}, "needs a number"),
        ({"price": float("nan")}, "needs a number"),
        ({"price": 2**63}, "needs a number"),
        ({"price": {"gt": [1]}}, "needs a number"),
        ({"label": [["a"]]}, "needs text"),
        ({"label": {"gt": 3}}, "lexicographically"),
        ({"price": {"near": 1}}, "no operator 'near'"),
        ({"price": [0] * 1001}, "at most 1000"),
        ({"label": None}, "give a value or an operator"),
        ({"label": {}}, "give a value or an operator"),
    ],
)
def test_parse_filter_names_the_cause_of_an_error(rules, message):
    with pytest.raises(UserError, match=message):
        parse_filter(rules, {"price": "number"})
