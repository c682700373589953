"""Pictures of a run. They need Matplotlib, make no calls, and each takes and returns axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "pymc_gphmc.plots needs Matplotlib. Install it with `pip install matplotlib`, or install "
        "this package with its `plots` extra."
    ) from error

from pymc_gphmc.plots._accuracy import learning, predictions
from pymc_gphmc.plots._coverage import coverage
from pymc_gphmc.plots._fit import fit
from pymc_gphmc.plots._pairs import pairs
from pymc_gphmc.plots._sensitivity import sensitivity
from pymc_gphmc.plots._slice import landscape

__all__ = ["coverage", "fit", "landscape", "learning", "pairs", "predictions", "sensitivity"]
