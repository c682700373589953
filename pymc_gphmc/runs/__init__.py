"""The record of a simulator's calls: in memory, in a store, and in users' tables.

Read `run` first. It defines `Run`, the record of one call, which `store` keeps on disk and `tables`
reads from users' files.

- *Phase*: the purpose of a call, such as "search" or "sample".
- *Result*: one array that a simulator returns. The outputs are all results, flattened and joined.
- *Label*: the name of one number, such as `head[north]` or `head[0]`.
- *Coords*: the model's names for the positions along each axis of an array, such as `north`.
"""
