"""Exact Bayesian inference for expensive likelihoods: Gaussian-process HMC for PyMC."""

from pymc_gphmc.analysis.forecast import forecast
from pymc_gphmc.analysis.report import report
from pymc_gphmc.analysis.sensitivity import sensitivity
from pymc_gphmc.analysis.worth import data_worth
from pymc_gphmc.api.campaign.campaign import Campaign
from pymc_gphmc.api.explore import explore
from pymc_gphmc.api.from_pest import from_pest
from pymc_gphmc.api.steps.gphmc import GPHMC
from pymc_gphmc.api.steps.reference import HMC, MetropolisHastings
from pymc_gphmc.api.surrogate import Surrogate
from pymc_gphmc.blackboxes.blackbox import blackbox
from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.messages import GPHMCWarning
from pymc_gphmc.gp import GradientGPR
from pymc_gphmc.programs.program import program
from pymc_gphmc.queues.slurm import Slurm
from pymc_gphmc.runs.store.dataset import read_store

__all__ = [
    "GPHMC",
    "HMC",
    "Campaign",
    "EvaluationError",
    "GPHMCWarning",
    "GradientGPR",
    "MetropolisHastings",
    "Slurm",
    "Surrogate",
    "blackbox",
    "data_worth",
    "explore",
    "forecast",
    "from_pest",
    "program",
    "read_store",
    "report",
    "sensitivity",
]
