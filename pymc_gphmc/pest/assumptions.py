"""The prior and the noise that are taken for a control file, which states neither in full."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from pymc_gphmc.common.messages import listed, printable
from pymc_gphmc.common.types import Array, FilePath
from pymc_gphmc.pest.control import Case
from pymc_gphmc.pest.matrices import read_matrix

_SIGMA_RANGE = 4.0  # standard deviations between a parameter's bounds, as in PEST++
_COARSE = 1e-4  # the relative rounding error that is worth a mention
_PARCOV_OPTIONS = "parcov", "parameter_covariance", "parcov_filename"
_UNUSED_OPTIONS = "_en", "_ensemble", "_csv"  # how the options that name ensembles end


class Assumptions:
    """A case's prior and noise, which print as a few sentences.

    Attributes
    ----------
    covariance : ndarray of shape (d, d) or (d,)
        The prior covariance of the transformed parameters, or its diagonal if that is all.
    noise_sd : ndarray
        The standard deviation of each observation that has a weight.
    """

    NOISE_FACTOR = 10.0
    """The factor on a group's noise that lies one prior standard deviation from 1."""

    def __init__(
        self, case: Case, parcov: FilePath | pd.DataFrame | None, *, is_by_group: bool
    ) -> None:
        self._case = case
        self.is_by_group = is_by_group
        self._measured = [each for each in case.observations if each.weight]
        self.noise_sd = np.array([each.sd or 1 / each.weight for each in self._measured])
        lines = [case.options[name] for name in _PARCOV_OPTIONS if name in case.options]
        if parcov is None and lines and lines[0].text:
            parcov = lines[0].file(case.folder, lines[0].text)
        self.covariance, self._spread = self._from_bounds() if parcov is None else self._of(parcov)

    def __str__(self) -> str:
        lines = (
            textwrap.fill(printable(each), 100, subsequent_indent="  ")
            for each in self._sentences()
        )
        return "\n".join(lines)

    def _from_bounds(self) -> tuple[Array, str]:
        """Return the variances that PEST++ assumes, and words for them."""
        line = self._case.options.get("par_sigma_range")
        n_sigmas = line.value(line.text, "par_sigma_range") if line else _SIGMA_RANGE
        if line and n_sigmas <= 0:
            raise line.error("par_sigma_range must be above 0.")
        adjustable = self._case.parameters.adjustable
        ranges = [
            each.transformed(each.upper) - each.transformed(each.lower) for each in adjustable
        ]
        stated = np.array([each.sd for each in adjustable])
        words = f"independent, with a standard deviation of their bounds' range / {n_sigmas:g}"
        words += f", or the stated one for {np.count_nonzero(stated)} of them" * bool(stated.any())
        return np.where(stated, stated, np.divide(ranges, n_sigmas)) ** 2, words

    def _of(self, parcov: FilePath | pd.DataFrame) -> tuple[Array, str]:
        """Return the adjustable parameters' part of a covariance, and words for it."""
        if isinstance(parcov, pd.DataFrame):
            source = "parcov"
            frame = parcov.rename(index=str.lower, columns=str.lower)
        else:
            beside = self._case.folder / parcov
            source = str(beside if beside.exists() else Path(parcov).expanduser())
            frame = read_matrix(Path(source))
        names = [each.name for each in self._case.parameters.adjustable]
        known = {*frame.index} & {*frame.columns}
        if missing := [name for name in names if name not in known]:
            raise ValueError(f"{source} lacks the adjustable parameters {listed(missing)}.")
        matrix = frame.loc[names, names].to_numpy(float)
        variances = np.diag(matrix)
        with np.errstate(all="ignore"):
            correlation = matrix / np.sqrt(np.outer(variances, variances))
        is_symmetric = np.allclose(correlation, correlation.T, atol=1e-4)
        if not (is_symmetric and np.linalg.eigvalsh(correlation)[0] > 1e-12):
            raise ValueError(
                f"{source} is no covariance: it must be symmetric and positive definite."
            )
        is_diagonal = np.count_nonzero(matrix) == len(matrix)
        return variances if is_diagonal else matrix, f"with the covariance in {Path(source).name}"

    def _sentences(self) -> Iterator[str]:
        case = self._case
        adjustable = case.parameters.adjustable
        n_logged = sum(each.transform == "log" for each in adjustable)
        prior = (
            f"Prior: the {len(adjustable)} adjustable parameters, {n_logged} of them as log10, are "
            f"normal about their initial values, {self._spread}."
        )
        if case.equations:
            prior += (
                f" Each of the {len(case.equations)} equations of prior information adds a normal "
                "with a standard deviation of 1 / weight. No regularisation weight is adjusted."
            )
        if unused := [name for name in case.options if name.endswith(_UNUSED_OPTIONS)]:
            prior += f" No ensemble is read, so {listed(unused)} has no effect."
        yield prior
        yield (
            "Bounds: the prior is cut off at each parameter's bounds, and at those of any "
            "parameter that is tied to it. No value outside them reaches the program."
        )
        noise = (
            f"Noise: the {len(self._measured)} observations with a weight have independent normal "
            "errors, with a standard deviation of 1 / weight"
        )
        if n_stated := sum(bool(each.sd) for each in self._measured):
            noise += f", or the stated one for {n_stated} of them"
        if self.is_by_group:
            yield (
                f"{noise}, times an unknown factor for each group. Its prior is log-normal, with "
                f"two thirds between {1 / self.NOISE_FACTOR:g} and {self.NOISE_FACTOR:g}."
            )
        else:
            yield f'{noise}. If the weights were set to balance the groups, pass noise="by group".'
        if n_forecasts := len(case.observations) - len(self._measured):
            yield f"Forecasts: the {n_forecasts} observations of weight 0 are recorded in outputs."
        if rounded := self._coarsely_rounded():
            yield (
                f"Rounding: the templates' spaces keep few digits of {listed(rounded)}. The "
                "posterior is that of the program with its inputs so rounded."
            )

    def _coarsely_rounded(self) -> list[str]:
        """Return the parameters that are rounded by much of their range, or of their size."""
        parameters = self._case.parameters
        extents = np.abs(
            parameters.numbers(parameters.upper) - parameters.numbers(parameters.lower)
        )
        found = {}
        for share in 1 / np.pi, 2 / np.e:  # These give numbers that are not round.
            point = parameters.lower + share * (parameters.upper - parameters.lower)
            spelt = self._case.spelt(point)
            for each, x, extent in zip(
                parameters.all, parameters.numbers(point), extents, strict=True
            ):
                if abs(float(spelt.get(each.name, x)) - x) > _COARSE * min(
                    abs(x), extent or np.inf
                ):
                    found[each.name] = True
        return [*found]
