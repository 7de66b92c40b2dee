"""Immutable index snapshots, and the vector and keyword search over them.

`builder` writes a `snapshot`. `query_builder` turns user input into a `query`, and `search` answers it by merging the
results of each `shard`. `tombstones` hides removed items from every snapshot.
"""
