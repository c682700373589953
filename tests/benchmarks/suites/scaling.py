"""Calls, time and memory as the inputs grow."""

from functools import partial

from tests.benchmarks import footprint
from tests.benchmarks.markdown import paragraph, row, table
from tests.benchmarks.problems import Skewed
from tests.benchmarks.running import Runs
from tests.benchmarks.scoring import RIGHT

PROBLEM = """A nonlinear simulator with as many outputs as inputs, whose posterior is skewed and
correlated. The target is a peak under 2 GB."""


def run(options):
    paragraph(PROBLEM, footprint.METHOD, RIGHT)
    table("Inputs", "Form", *footprint.COLUMNS)
    for n_inputs in options.inputs:
        problem = Skewed(n_inputs)
        for form in options.forms:
            measure = partial(footprint.measure, problem, form, time_limit=options.time_limit)
            row(n_inputs, form, *footprint.figures(Runs(measure, options.seeds)))
