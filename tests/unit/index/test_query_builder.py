"""The conversion of user input to a query."""

import pytest

from crossray.errors import UserError
from crossray.index.query import FilterCondition, QueryTerm, SearchOptions
from crossray.index.query_builder import MAX_KEYWORD_CHARACTERS, build_query, build_terms


def test_build_terms_strips_text_and_omits_blank_text():
    assert build_terms(text=" red ", item="7", weight=2) == [QueryTerm("item", "7", 2), QueryTerm("text", "red", 2)]
    assert build_terms(text=" ") == []


def test_build_query_parses_the_filter_and_keeps_the_options():
    query = build_query(
        [], {"price": "number"}, target="text", k=3, offset=6, filter={"price": 5}, distinct=False, keywords=" AB-1 "
    )
    assert query.options == SearchOptions("text", 3, (FilterCondition("price", "in", (5,)),), 6, False, "AB-1")


def test_keywords_true_takes_the_start_of_the_text():
    query = build_query(build_terms(text="a" * 1000), {}, keywords=True)
    assert query.options.keywords == "a" * MAX_KEYWORD_CHARACTERS


def test_encode_terms_replaces_only_texts_and_images():
    query = build_query(build_terms(text="red", image=b"file", item="7", vector=[1.0]), {})
    assert query.modalities == {"image", "text"}
    encoded_query = query.encode_terms(lambda modality, value: f"encoded {modality}")
    assert [term.value for term in encoded_query.terms] == ["7", "encoded image", "encoded text", [1.0]]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"text": " "}, {"keywords": " "}, "query is empty"),
        ({"item": "7"}, {"keywords": True}, "has no text"),
        ({"item": "7"}, {"k": 0}, "k=0"),
        ({"item": "7"}, {"offset": -1}, "offset=-1"),
        ({"item": "7"}, {"target": "audio"}, "not 'audio'"),
    ],
)
def test_build_query_rejects_invalid_input(inputs, options, message):
    with pytest.raises(UserError, match=message):
        build_query(build_terms(**inputs), {}, **options)
