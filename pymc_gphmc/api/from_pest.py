"""Build a PyMC model, with its program, priors and data, from a PEST control file."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Interval
from scipy.special import ndtr

from pymc_gphmc.blackboxes.blackbox import blackbox
from pymc_gphmc.common.errors import EvaluationError
from pymc_gphmc.common.types import Array, FilePath
from pymc_gphmc.pest.assumptions import Assumptions
from pymc_gphmc.pest.control import Case
from pymc_gphmc.programs.folders import ModelFolder, file_hash
from pymc_gphmc.programs.inputs import write_input
from pymc_gphmc.programs.outputs import InstructionReader
from pymc_gphmc.programs.program import checked_command
from pymc_gphmc.programs.runs import Program

_INSET = 1e-3  # how far inside its range a parameter starts, if its initial value is on a bound


def from_pest(
    path: FilePath,
    *,
    parcov: FilePath | pd.DataFrame | None = None,
    noise: str = "weights",
    command: Sequence[FilePath] | None = None,
    timeout: float | None = None,
    link: Sequence[str] = (),
    keep: int = 10,
) -> pm.Model:
    """Return the model that a PEST control file describes, and print what it had to assume.

    The free variable "parameters" holds the adjustable parameters on PEST's transformed scale,
    which is log10 for a log-transformed one. The Deterministic "outputs" holds the simulated value
    of every observation, among them those of weight 0. Their dims are "parameter" and
    "observation", labelled by PEST's names in lower case. The data are the variable "observed".

    Parameters
    ----------
    path : path
        A control file of either version. Each run gets a copy of its folder.
    parcov : path or DataFrame, optional
        The prior covariance of the transformed parameters, as a matrix file in PEST's text form.
        By default it is the control file's own or, if that has none, PEST++'s diagonal one.
    noise : "weights" or "by group"
        Whether an observation's standard deviation is 1 / weight, or that times an unknown
        "noise_factor" for its group.
    command : list of str, optional
        The program and its arguments, in place of the control file's command line.
    timeout, link, keep
        As for `program`.
    """
    if noise not in ("weights", "by group"):
        raise ValueError(f"noise must be 'weights' or 'by group', not {noise!r}.")
    case = Case(Path(path).expanduser().absolute())
    assumed = Assumptions(case, parcov, is_by_group=noise == "by group")
    solver = _solver(case, command, timeout, link, keep)
    rows = [row for row, each in enumerate(case.observations) if each.weight]
    measured = [case.observations[row] for row in rows]
    coords = {
        "parameter": [each.name for each in case.parameters.adjustable],
        "observation": [each.name for each in case.observations],
        "measurement": [each.name for each in measured],
    }
    with pm.Model(coords=coords, model=None) as model:
        parameters = _prior(case, assumed.covariance)
        outputs = pm.Deterministic("outputs", solver(parameters), dims="observation")
        sigma = assumed.noise_sd
        if assumed.is_by_group:
            sigma = _noise_factors([each.group for each in measured]) * sigma
        data = [each.value for each in measured]
        pm.Normal("observed", outputs[rows], sigma, observed=data, dims="measurement")
    print(assumed)
    return model


class _VectorInterval(Interval):
    """PyMC's transform of an interval, for each element of a multivariate variable."""

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return super().log_jac_det(value, *inputs).sum(axis=-1)


def _prior(case: Case, covariance: Array) -> Any:
    """Add the parameters to the model, as a normal that is cut off at the bounds, and return them.

    `covariance` is a matrix, or the variances of independent parameters.
    """
    mean, lower, upper = case.parameters.initial, case.parameters.lower, case.parameters.upper
    inset = _INSET * (upper - lower)
    start = np.where(mean <= lower, lower + inset, np.where(mean >= upper, upper - inset, mean))
    if covariance.ndim == 1:
        transform = Interval(bounds_fn=lambda *_: (lower, upper))
        normal = pm.TruncatedNormal.dist(mean, np.sqrt(covariance), lower=lower, upper=upper)
    else:
        transform = _VectorInterval(bounds_fn=lambda *_: (lower, upper))
        normal = pm.MvNormal.dist(mean, chol=np.linalg.cholesky(covariance))
    # With initval= for the start, PyMC would refuse compute_log_likelihood, do and observe.
    parameters = pm.CustomDist(
        "parameters",
        dist=partial(_bounded_draws, mean, covariance, lower, upper),
        logp=partial(pm.logp, normal),
        support_point=lambda rv, size: pt.zeros_like(rv) + start,
        signature="->()" if covariance.ndim == 1 else "->(d)",
        default_transform=transform,
        dims="parameter",
    )
    if case.equations:
        factors, values, weights = map(np.array, zip(*case.equations, strict=True))
        residuals = weights * (pm.math.dot(factors, parameters) - values)
        pm.Potential("prior_information", -pm.math.sum(residuals**2) / 2)
    return parameters


def _bounded_draws(mean: Array, covariance: Array, lower: Array, upper: Array, size: Any) -> Any:
    """Return draws in which each parameter is a truncated normal, joined by a Gaussian copula.

    With hundreds of correlated parameters, rejection would never find a draw within all bounds.
    """
    if covariance.ndim == 1:
        sd = np.sqrt(covariance)
        return pm.TruncatedNormal.dist(mean, sd, lower=lower, upper=upper, size=size)
    sd = np.sqrt(np.diag(covariance))
    scores = pm.MvNormal.dist(0 * mean, chol=np.linalg.cholesky(covariance), size=size) / sd
    low, high = ndtr((lower - mean) / sd), ndtr((upper - mean) / sd)
    return mean + sd * pm.math.probit(low + (high - low) * pm.math.invprobit(scores))


def _noise_factors(groups: Sequence[str]) -> Any:
    """Add an unknown factor for each group to the model, and return that of each of `groups`."""
    codes, names = pd.factorize(pd.Series(groups))
    pm.modelcontext(None).add_coord("group", [*names])
    logs = pm.Normal("log_noise_factor", 0, np.log(Assumptions.NOISE_FACTOR), dims="group")
    return pm.Deterministic("noise_factor", pt.exp(logs), dims="group")[codes]


def _solver(
    case: Case, command: Sequence[FilePath] | None, timeout: float | None, link: Any, keep: int
) -> Any:
    """Return the blackbox that maps the transformed parameters to all the observations."""
    files: list[Any] = [*case.templates, *case.instructions]
    own = [file.path for file, _ in files]
    omitted = [Path(os.path.relpath(path, case.folder)) for path in own]
    model = ModelFolder(case.folder, link, omitted + [Path(name) for _, name in files])
    reader = InstructionReader(case.instructions, len(case.observations))
    order = [reader.indices[each.name] for each in case.observations]
    function = Program(
        case.path.stem,
        _in_shell(case.command) if command is None else checked_command(command, model),
        model,
        partial(_write, case),
        lambda folder: reader(folder)[order],
        sources=[*map(file_hash, own), repr([each[1:] for each in case.parameters.all])],
        timeout=timeout,
        keep=keep,
    )
    return blackbox(function, len(order))


def _write(case: Case, folder: Path, parameters: Array) -> None:
    try:
        numbers = case.spelt(parameters)
    except ValueError as error:
        raise EvaluationError(str(error)) from error
    for template, name in case.templates:
        write_input(folder / name, template.filled(numbers), template.path)


def _in_shell(line: str) -> list[str]:
    """Return a command that has a shell run `line`, and look for programs in its folder too."""
    return (
        ["/bin/sh", "-c", f'PATH="$PATH:."; {line}'] if os.name == "posix" else ["cmd", "/c", line]
    )
