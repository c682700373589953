"""Random likelihoods."""

from tests.benchmarks.markdown import paragraph
from tests.benchmarks.scoring import RIGHT
from tests.benchmarks.suites.tolerance import compare

METHOD = """Each log-likelihood has normal noise of standard deviation 1 and mean -0.5, and is a
`blackbox(stochastic=True)`. A default run makes 4 x 1,000 draws."""


def run(options):
    paragraph(METHOD, RIGHT)
    compare(options, "noisy")
