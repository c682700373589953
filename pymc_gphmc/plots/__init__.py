"""Plot a surrogate, its draws and the model's fit to the data.

The plots need Matplotlib and make no calls. Each takes optional axes and returns the axes that it
drew on. Each module holds one or two plots, and `_canvas`, which is the one to read first, holds
what they share. The *training calls* in a plot are the calls that the emulator learnt from.
"""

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
from pymc_gphmc.plots._worth import data_worth

__all__ = [
    "coverage",
    "data_worth",
    "fit",
    "landscape",
    "learning",
    "pairs",
    "predictions",
    "sensitivity",
]
