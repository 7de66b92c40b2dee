"""The selection of distinct hits."""

from crossray.index.distinct import select_distinct


def test_select_distinct_skips_a_repeated_group_or_caption():
    assert select_distinct(["a", "a", "b", "c"], ["x", "y", "x", "z"], 10) == [0, 3]


def test_skipped_hit_does_not_block_later_hits():
    assert select_distinct(["a", "a", "b"], ["x", "y", "y"], 10) == [0, 2]


def test_none_matches_nothing_and_groups_never_match_captions():
    assert select_distinct([None, None, 0, 1], [0, 1, None, None], 10) == [0, 1, 2, 3]


def test_select_distinct_stops_at_max_count():
    assert select_distinct("abc", "xyz", 2) == [0, 1]
