"""Describe an observed variable as the user laid it out, with its name, coords and gaps."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pymc as pm
from pytensor.graph.traversal import ancestors
from pytensor.tensor.subtensor import AdvancedIncSubtensor

from pymc_gphmc.common.types import Array
from pymc_gphmc.model.coords import variable_coords
from pymc_gphmc.runs.names import Coords, Shape, labels


@dataclass(frozen=True)
class Series:
    """The layout of one observed variable, whose *gaps* are its missing values.

    Attributes
    ----------
    name : str
        The user's name for the variable. If "y" has gaps, PyMC calls its seen part "y_observed".
    is_seen : ndarray of bool
        A mask in the shape of the user's data, which is false at the gaps.
    dims, coords : tuple
        The name of each axis, and the labels along it, if it has any.
    scales : tuple of ndarray or None
        For each axis, its coords if they are numbers or times, or its indices if it has no coords.
        An axis of categories has None.
    """

    name: str
    is_seen: Array
    dims: tuple[str | None, ...]
    coords: Coords
    scales: tuple[Array | None, ...]

    @classmethod
    def of(cls, model: pm.Model, name: str, shape: Shape) -> "Series":
        """Return the layout of the observed variable `name`, whose data have this `shape`."""
        is_seen = np.ones(shape, bool)
        whole = name.removesuffix("_observed")
        if whole != name and (mask := _seen_part(model, whole, shape)) is not None:
            name = whole
            is_seen = mask
        dims = model.named_vars_to_dims.get(name) or [None] * is_seen.ndim
        scales = tuple(map(_scale, map(model.coords.get, dims), is_seen.shape))
        return cls(name, is_seen, tuple(dims), variable_coords(model, name), scales)

    @property
    def labels(self) -> Array:
        """A label for each number that was observed."""
        every = labels([self.name], [self.is_seen.shape], {self.name: self.coords})
        return np.array(every)[self.is_seen.ravel()]

    def lines(self, axis: int) -> Array:
        """Return the observations' indices (lines, length), with one line along `axis` per row.

        Each line is sorted by the axis's scale, and has -1 at the gaps.
        """
        indices = np.full(self.is_seen.shape, -1)
        indices[self.is_seen] = np.arange(self.is_seen.sum())
        lines = np.moveaxis(indices, axis, -1).reshape(-1, indices.shape[axis])
        scale = self.scales[axis]
        return lines if scale is None else lines[:, np.argsort(scale, kind="stable")]

    @cached_property
    def sequences(self) -> list[Array]:
        """The `lines` along every axis, without their gaps."""
        lines = [line for axis in range(self.is_seen.ndim) for line in self.lines(axis)]
        return [line[line >= 0] for line in lines or [np.arange(1)]]

    @cached_property
    def neighbours(self) -> Array:
        """The indices (2, pairs) of the observations that are adjacent in the `sequences`."""
        return np.hstack([[each[:-1], each[1:]] for each in self.sequences])


def _seen_part(model: pm.Model, name: str, shape: Shape) -> Array | None:
    """Return the mask of the observed numbers in `name` if PyMC imputes the rest, or else None."""
    if not model.named_vars.keys() >= {name, f"{name}_unobserved"}:
        return None
    part = model[f"{name}_observed"]
    for tensor in ancestors([model[name]]):
        node = tensor.owner
        if node and isinstance(node.op, AdvancedIncSubtensor) and node.inputs[1] is part:
            mask = node.inputs[2].data
            # For a multivariate distribution, the mask may cover only the leading axes.
            return np.multiply.outer(mask, np.ones(shape[1:], bool))
    return None


def _scale(coord: tuple | None, length: int) -> Array | None:
    """Return an axis's numbers or times, its indices if unlabelled, or None for categories."""
    if coord is None or len(coord) != length:
        return np.arange(length)
    index = pd.Index(coord)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.inferred_type in ("date", "datetime64"):
        return pd.DatetimeIndex(index).tz_localize(None).to_numpy()
    return index.to_numpy() if index.dtype.kind in "iufm" else None
