"""Parses a request's filter and evaluates it on item columns.

Filter values are only compared with column values. They are never inserted into an expression that is then parsed.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crossray.data.attributes import AttributeType, infer_attribute_type
from crossray.errors import UserError
from crossray.index.query import FilterCondition, FilterValue

MAX_FILTER_VALUES = 1000
MAX_FILTER_CHARACTERS = 100_000
# Each range operator, with the function of `pyarrow.compute` that implements it.
_RANGE_FUNCTIONS = {"gt": "greater", "gte": "greater_equal", "lt": "less", "lte": "less_equal"}
_OPERATORS = ("eq", "in", *_RANGE_FUNCTIONS)


def parse_filter(
    rules: Mapping[str, Any] | None, attribute_types: Mapping[str, AttributeType]
) -> tuple[FilterCondition, ...]:
    """Return the conditions that `rules` describes, or raise `UserError` if it is invalid or too large.

    Each key of `rules` is "label" or a name in `attribute_types`. Its rule is a value, a list of values, or a mapping
    of operators such as `{"gte": 1, "lt": 5}`.
    """
    field_types: dict[str, AttributeType] = {**attribute_types, "label": "text"}
    conditions, value_count, character_count = [], 0, 0
    for field, rule in (rules or {}).items():
        if field not in field_types:
            raise UserError(f"Cannot filter by {field!r}; the index has {', '.join(field_types)}.")
        for operator, operand in _parse_rule(field, rule).items():
            operands = operand if operator == "in" and isinstance(operand, list) else [operand]
            value_count += max(1, len(operands))
            character_count += sum(len(value) for value in operands[:MAX_FILTER_VALUES] if isinstance(value, str))
            if value_count > MAX_FILTER_VALUES or character_count > MAX_FILTER_CHARACTERS:
                raise UserError(
                    f"A filter takes at most {MAX_FILTER_VALUES} values and {MAX_FILTER_CHARACTERS:,} characters."
                )
            if operator in _RANGE_FUNCTIONS and field_types[field] == "text" and not isinstance(operand, str):
                raise UserError(f"{field!r} is text, so {operator!r} needs text, which it compares lexicographically.")
            values = tuple(_convert_value(value, field, field_types[field]) for value in operands)
            conditions.append(FilterCondition(field, "in" if operator == "eq" else operator, values))
    return tuple(conditions)


def _parse_rule(field: str, rule: Any) -> dict[str, Any]:
    """Return the rule on `field` as a mapping from operator to operand. A bare value or list means "in"."""
    if rule is None or rule == {}:
        rule_json = "null" if rule is None else "{}"
        raise UserError(f"The filter on {field!r} is {rule_json}; give a value or an operator, or omit the field.")
    if not isinstance(rule, dict):
        return {"in": rule}
    for operator in rule:
        if operator not in _OPERATORS:
            raise UserError(f"A filter has no operator {operator!r}; choose {', '.join(_OPERATORS)}.")
    return rule


def _convert_value(value: Any, field: str, field_type: AttributeType) -> FilterValue:
    """Return `value` as a value of `field_type`, or raise `UserError` if it has another type."""
    if isinstance(value, str):
        value = value.encode(errors="replace").decode()  # Arrow rejects unpaired surrogates, which JSON allows
    elif isinstance(value, int | float) and infer_attribute_type(value) == "number":
        if field_type == "text":
            value = str(value)  # a numeric class label is stored as text
        elif not abs(value) < 2**63:
            value = None  # NaN, or outside the range of int64
    if not isinstance(value, FilterValue) or infer_attribute_type(value) != field_type:
        expected = "text" if field_type == "text" else f"a {field_type}"
        raise UserError(f"The filter on {field!r} needs {expected}.")
    return value


def evaluate_condition(column: pa.ChunkedArray, condition: FilterCondition) -> np.ndarray:
    """Return a boolean mask of the rows of `column` that satisfy `condition`. A null never matches."""
    operator, values = condition.operator, list[Any](condition.values)
    if pa.types.is_integer(column.type):
        # Round the operands instead of casting the column, since a float cannot represent every large integer.
        round_operand = math.floor if operator in ("gt", "lte") else math.ceil
        values = [round_operand(value) for value in values if operator != "in" or value == int(value)]
    elif pa.types.is_floating(column.type):
        values = [float(value) for value in values]
    operands = pa.array(values, column.type)
    if operator == "in":
        matches = pc.is_in(column, operands)
    else:
        matches = getattr(pc, _RANGE_FUNCTIONS[operator])(column, operands[0])
    mask: np.ndarray = matches.fill_null(False).to_numpy()
    return mask
