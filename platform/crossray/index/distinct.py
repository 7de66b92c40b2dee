"""Selects distinct hits: at most one per group, and at most one per caption."""

from collections.abc import Hashable, Iterable


def select_distinct(
    group_keys: Iterable[Hashable | None], caption_keys: Iterable[Hashable | None], max_count: int
) -> list[int]:
    """Return the positions of the first `max_count` hits that share no group and no caption with an earlier selection.

    `group_keys` and `caption_keys` have one key for each hit, in rank order. A key of None matches no other key.
    A shard passes integer codes, and the merge of several shards passes strings, since codes differ between shards.
    """
    positions: list[int] = []
    selected_groups: set[Hashable] = set()
    selected_captions: set[Hashable] = set()
    for position, (group_key, caption_key) in enumerate(zip(group_keys, caption_keys, strict=True)):
        if group_key in selected_groups or caption_key in selected_captions:
            continue
        positions.append(position)
        if len(positions) == max_count:
            break
        if group_key is not None:
            selected_groups.add(group_key)
        if caption_key is not None:
            selected_captions.add(caption_key)
    return positions
