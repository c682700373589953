"""One road to the expensive function: failures, the store and the workers."""

from pymc_gphmc.evaluation.call import Call, Simulator
from pymc_gphmc.evaluation.dataset import read_store
from pymc_gphmc.evaluation.errors import EvaluationError, ResultError, StoreError, WorkerError
from pymc_gphmc.evaluation.evaluator import Evaluator

__all__ = [
    "Call",
    "EvaluationError",
    "Evaluator",
    "ResultError",
    "Simulator",
    "StoreError",
    "WorkerError",
    "read_store",
]
