"""Provide what users call once they have draws: `report`, `forecast` and `sensitivity`.

Each function has a module of its name, which is the one to read first. The `report_*` and
`forecast_*` modules hold the parts of those two, and `sobol` computes the indices for
`sensitivity`.

`forecast` and `sensitivity` do not use the surrogate's emulator. Each fits a *global emulator* of
its own, over the posterior draws under new conditions or over the whole prior. A *level* is one
value of a discrete input. An index is *withheld* when it is given as NaN, with a reason.
"""
