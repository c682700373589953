"""The SQLite file that keeps every run, and what is needed to resume from it.

Read `store` first. `schema` has the file's layout, which docs/store-format.md describes.

- *Query*: an input, whether a Jacobian is wanted, and which repeat is wanted at that input.
- *Data key*: a hash of the data in the simulator's arguments. Each key has its own runs.
- *Plan*: a batch's inputs and the reasons for them, recorded before the calls are made.
- *Journal*: all that a store keeps beside its runs, namely plans, finished surrogates and seeds.
"""
