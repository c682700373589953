"""A simulator with 40 inputs and 2,000 outputs."""

from functools import partial

from tests.benchmarks import footprint
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems import Heat
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import RIGHT

PROBLEM = """The heat equation in a rod: 40 coefficients of its log conductivity, from temperatures
at 50 places and 40 times. The reference is 4 x 2,500 draws of NUTS on the adjoint gradient. The
targets are 0.3 effective draws per call, and a peak under 2 GB."""


def run(options):
    paragraph(PROBLEM, footprint.METHOD, RIGHT)
    table(*footprint.COLUMNS)
    problem = Heat(dimension=40, n_draws=2500)
    measure = partial(footprint.measure, problem, "simulator", time_limit=options.time_limit)
    row(*footprint.figures(Runs(measure, options.seeds)))
