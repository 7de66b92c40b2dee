from crossray.preprocessing.text import normalize_text


def test_normalization_removes_differences_in_case_whitespace_and_composition():
    assert normalize_text("  CAFE\u0301\n au  Lait") == "café au lait"
