"""Provide what users call once they have draws: `report`, `forecast`, `sensitivity`, `data_worth`.

Read `report`, `forecast`, `sensitivity` or `worth` first. The modules whose names begin with one of
those hold its parts, and `sobol` computes the indices for `sensitivity`.

`forecast` and `sensitivity` do not use the surrogate's emulator. Each fits a *global emulator* of
its own, over the posterior draws under new conditions or over the whole prior. A *level* is one
value of a discrete input. An index is *withheld* when it is given as NaN, with a reason. A
*candidate* is a measurement that could be made, and its *worth* is the share of a target's variance
that it is expected to remove.
"""
