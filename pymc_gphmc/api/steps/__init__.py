"""Step methods, which translate between `pm.sample` and the mathematics.

Read `base` first, for what all the step methods share, and then `gphmc`. `reference` holds the
plain samplers that GPHMC is compared with.

- A *point* is PyMC's dict of values, and a *position* is the same values as one flat vector.
- The *free* coordinates are those of the step's own variables. Other step methods move the rest.
- A *check* is a call at a proposal. Under a tolerance, only some proposals get one (`tolerance`).
- A *finding* is a reason to doubt the draws, which reaches the user as a warning (`monitor`).
"""
