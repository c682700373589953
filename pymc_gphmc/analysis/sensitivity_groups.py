"""Put a simulator's inputs into groups that are independent under the prior, and label those."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from pymc_gphmc.common.arguments import as_list
from pymc_gphmc.common.messages import listed, printable, warn
from pymc_gphmc.common.types import Array
from pymc_gphmc.model.priors import inputs_from
from pymc_gphmc.runs.names import Names
from pymc_gphmc.state.prior import Prior

Members: TypeAlias = str | Sequence[str]
Groups: TypeAlias = str | Sequence[Members] | Mapping[str, Members]

_N_SPELT = 4  # the most names in a group's label


def grouped(prior: Prior, dependent: Array, asked: Groups) -> tuple[Array, Array]:
    """Return the number (d,) of each input's group, and its label (d,).

    Inputs share a group if they share a number in `dependent` (d,), or if the user `asked` for it.
    """
    names = prior.factorisation.simulator.names
    masks = _asked_masks(prior, asked)
    numbers = dependent.copy()
    for mask in masks.values():
        numbers[np.isin(numbers, numbers[mask])] = numbers[mask].min()
    labels = np.array(names.input_labels, object)
    for number in np.flatnonzero(np.bincount(numbers) > 1):
        labels[numbers == number] = _label(names, numbers == number)
    for label, mask in masks.items():
        group = numbers == numbers[mask][0]
        if np.array_equal(group, mask):
            labels[mask] = label
        else:
            warn(
                f"The group {label!r} depends on {printable(_label(names, group & ~mask))} under "
                "the prior, and has no share of its own. They are given one index together."
            )
    if len(set(labels)) < len(set(numbers)):
        raise ValueError("A group has the name of an input that is not in it. Give it another.")
    return numbers, labels


def _asked_masks(prior: Prior, asked: Groups) -> dict[str, Array]:
    """Return a mask (d,) of the inputs in each group that the user asked for, by its label."""
    if not isinstance(asked, Mapping):
        items = [asked] if isinstance(asked, str) else asked
        asked = {" + ".join(as_list(members)): members for members in items}
    masks = {
        str(label): np.any([_inputs_called(name, prior) for name in as_list(members)], axis=0)
        for label, members in asked.items()
    }
    if empty := [label for label, mask in masks.items() if not mask.any()]:
        raise ValueError(f"No input of the simulator is computed from the group {empty[0]!r}.")
    is_shared = np.sum([*masks.values()], axis=0) > 1
    if sharing := [label for label, mask in masks.items() if np.any(mask & is_shared)]:
        raise ValueError(
            f"The groups {listed(sharing)} share inputs of the simulator, and an input can be in "
            "only one. Join them, or pass the variables to the simulator as separate arguments."
        )
    return masks


def _inputs_called(name: str, prior: Prior) -> Array:
    """Return a mask (d,) of the inputs that have this name, or come from a variable that has."""
    factorisation = prior.factorisation
    names = factorisation.simulator.names
    mask = (_arguments(names) == name) | np.isin(names.input_labels, name)
    if mask.any():
        return mask
    if name not in factorisation.graph.quantities:
        raise ValueError(
            f"groups names {name!r}, which is neither a variable of the model nor one of the "
            f"simulator's inputs: {listed([*names.inputs])}."
        )
    return inputs_from(factorisation, name, prior.draws)


def _label(names: Names, mask: Array) -> str:
    """Return a label such as `field + k[sand]`, in which a whole argument goes by its name."""
    arguments = _arguments(names)
    parts = as_list(
        np.where(np.isin(arguments, arguments[~mask]), names.input_labels, arguments)[mask]
    )
    if len(parts) > _N_SPELT:
        parts = [parts[0], "...", parts[-1]]
    return " + ".join(parts)


def _arguments(names: Names) -> Array:
    """Return the name (d,) of the array that each input is in."""
    return np.repeat([*names.inputs], [*map(math.prod, names.inputs.values())])
