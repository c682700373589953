"""`program`, which makes a blackbox of an outside program that works on files.

Read `program` first, and then `runs` for the life of one run.

- The *model folder* holds the files that the program needs, and is never changed.
- A *run folder* is a copy of it for one call, with that call's input files.
- A *writer* (`inputs`) makes the input files, and a *reader* (`outputs`) returns the results.
"""
