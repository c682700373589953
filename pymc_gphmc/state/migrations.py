"""Migration of the documents in older surrogate files to the present format."""

import math
from typing import Any

import numpy as np

from pymc_gphmc.common.types import Array


def from_version_1(document: dict[str, Any], pools: dict[str, Array]) -> dict[str, Any]:
    """Return a version 1 document as version 2, with no emulator.

    Version 1 held the weights of its predictors but not their kernels, so the emulator has to be
    fitted again.
    """
    old = _restore_arrays(document["findings"], pools, dict.fromkeys(pools, 0))
    return {
        "model": document["model"],
        "emulate": document["emulate"],
        "runs": _runs(old["evaluations"]),
        "emulator": None,
        "modes": list(map(_mode, old["modes"])),
        "rounds": [each | {"noise": 0.0, "sigma": 0.0} for each in old["rounds"]],
        "search": {
            "n_starts": old["n_climbs"],
            "is_cut_short": old["is_search_cut_short"],
            "is_contested": old.get("is_search_contested", False),
        },
        **{key: old[key] for key in ("n_calls", "seconds", "uses_jacobian")},
        "gradient_fault": None,
        "randomness": None,
        "n_coarse_calls": 0,
    }


def from_version_2(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 2 document as version 3, which adds the names and the audit."""
    outputs = [""] * len(document["runs"]["shapes"])
    names = {"inputs": [], "outputs": outputs, "arguments": [], "columns": []}
    return document | {"names": names, "audit": None, "may_call": True}


def from_version_3(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 3 document as version 4, which can also hold an unfinished exploration."""
    return document | {
        "rounds": [each | {"leads": []} for each in document["rounds"]],
        "anchors": [],
        "probes": [],
        "blocks": (document["emulator"] or {}).get("blocks", []),
        "is_tested": True,
        "beta": 1.0,
        "fitted_beta": 1.0,
    }


def from_version_4(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 4 document as version 5, which can also hold sparse metrics."""
    return document | {"modes": [each | {"owners": None} for each in document["modes"]]}


def from_version_5(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 5 document as version 6, which adds the check of the walkers.

    In version 5, the states in a store also had no `may_call`.
    """
    return (
        {"may_call": True}
        | document
        | {
            "convergence": None,
            "ladder": None,
            "modes": [each | {"blocked": 0.0} for each in document["modes"]],
            "envelope": document.get("envelope", {}) | {"categories": np.zeros((0, 2), int)},
            "search": document["search"] | {"is_unscreened": False},
            "anchors": [each | {"is_neighbour": False} for each in document["anchors"]],
            "n_batches": 0,
        }
    )


def from_version_6(document: dict[str, Any]) -> dict[str, Any]:
    """Return a version 6 document as version 7, which can also hold a network and a box.

    In version 6, a ceiling fell from its height far from the runs.
    """

    def unboxed(mixture: dict[str, Any] | None) -> dict[str, Any] | None:
        return mixture and mixture | {"in_box": np.zeros(mixture["means"].shape, bool)}

    def with_modes(holder: dict[str, Any]) -> dict[str, Any]:
        modes = [m | {"box": None, "proposal": unboxed(m["proposal"])} for m in holder["modes"]]
        return holder | {"modes": modes}

    if emulator := document["emulator"]:
        experts = [each | {"ceiling": each["ceiling"]["height"]} for each in emulator["experts"]]
        emulator = emulator | {"experts": experts, "gate": unboxed(emulator.get("gate"))}
    return with_modes(document) | {
        "ladder": document["ladder"] and with_modes(document["ladder"]),
        "emulator": emulator,
    }


MIGRATIONS = from_version_2, from_version_3, from_version_4, from_version_5, from_version_6


def _restore_arrays(value: Any, pools: dict[str, Array], taken: dict[str, int]) -> Any:
    """Return `value` with each array read, in document order, from the flat pool of its dtype."""
    if isinstance(value, list):
        return [_restore_arrays(item, pools, taken) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") != "array":
        return {
            key: _restore_arrays(item, pools, taken) for key, item in value.items() if key != "kind"
        }
    dtype = value["dtype"]
    start = taken[value["dtype"]]
    taken[dtype] += math.prod(value["shape"])
    return pools[dtype][start : taken[dtype]].reshape(value["shape"])


def _runs(evaluations: list[dict[str, Any]]) -> dict[str, Any]:
    """Return version 1's list of evaluations as a table of columns."""
    calls = [each["call"] for each in evaluations]
    table = {key: [call[key] for call in calls] for key in calls[0]}
    return {
        **{key: table[key] for key in ("failure", "phase", "seconds", "replayed")},
        "inputs": np.array(table["inputs"]),
        "outputs": np.array([each for each in table["outputs"] if each is not None]),
        "shapes": next(filter(None, table["shapes"])),
        "jacobians": np.array([each for each in table["jacobian"] if each is not None]),
        "has_jacobian": [each is not None for each in table["jacobian"]],
        "positions": np.array([each["position"] for each in evaluations]),
        "logp": np.array([each["logp"] for each in evaluations]),
    }


def _mode(mode: dict[str, Any]) -> dict[str, Any]:
    """Return version 1's nested entry for a mode as a flat one."""
    draws = mode["population"]["draws"]
    dynamics = mode["population"]["dynamics"]
    return {
        "share": mode["share"],
        "draws": draws["position"],
        "logp": draws["logp"],
        "metric": dynamics["factor"],
        **{key: dynamics[key] for key in ("step_size", "n_steps", "jitter")},
        "proposal": mode["population"]["mixture"],
    }
