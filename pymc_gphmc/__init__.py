"""Exact Bayesian inference for expensive likelihoods: Gaussian-process HMC for PyMC."""

from pymc_gphmc._warning import GPHMCWarning
from pymc_gphmc.campaign import Campaign
from pymc_gphmc.exploration import explore
from pymc_gphmc.forecasting import forecast
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.io.dataset import read_store
from pymc_gphmc.reporting import report
from pymc_gphmc.sensitivities import sensitivity
from pymc_gphmc.simulator.blackbox import blackbox
from pymc_gphmc.simulator.errors import EvaluationError
from pymc_gphmc.steps.gphmc import GPHMC
from pymc_gphmc.steps.reference import HMC, MetropolisHastings
from pymc_gphmc.surrogate import Surrogate

__all__ = [
    "GPHMC",
    "HMC",
    "Campaign",
    "EvaluationError",
    "GPHMCWarning",
    "GradientGPR",
    "MetropolisHastings",
    "Surrogate",
    "blackbox",
    "explore",
    "forecast",
    "read_store",
    "report",
    "sensitivity",
]
