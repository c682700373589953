"""A surrogate's file: NumPy arrays and one JSON document in a zip, and no pickles.

The format is described in docs/surrogate-format.md. It names no class of this package, so the code
can change while old files keep opening.
"""

import json
import os
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymc_gphmc._types import Array, FilePath
from pymc_gphmc.emulation.ceiling import Ceiling
from pymc_gphmc.emulation.emulator import Emulator
from pymc_gphmc.emulation.inputs import InputMap, Warp
from pymc_gphmc.emulation.landscape import Landscape, Territories
from pymc_gphmc.emulation.outputs import Link, OutputMap
from pymc_gphmc.exploration.findings import Findings
from pymc_gphmc.exploration.modes import Mode
from pymc_gphmc.exploration.rounds import Round
from pymc_gphmc.gp import Predictor
from pymc_gphmc.mcmc.hamiltonian import Dynamics
from pymc_gphmc.mcmc.mixture import Mixture
from pymc_gphmc.mcmc.population import Population
from pymc_gphmc.mcmc.state import State
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior.exact import Evaluation
from pymc_gphmc.simulator.runs import Run

FORMAT, VERSION = "pymc_gphmc surrogate", 1

# A record's "kind" in the file, and what it is read into. Its other keys are the fields.
_KINDS: dict[str, Any] = {
    "call": Run,
    "ceiling": Ceiling,
    "dynamics": Dynamics,
    "emulator": Emulator,
    "evaluation": Evaluation,
    "input_map": InputMap,
    "link": Link,
    "mixture": Mixture,
    "mode": Mode,
    "output_map": OutputMap,
    "population": Population,
    "predictor": Predictor,
    "round": Round,
    "state": State,
    "territories": Territories,
    "warp": Warp,
}
_NAMES = {cls: kind for kind, cls in _KINDS.items()}


def save(findings: Findings, path: FilePath) -> None:
    """Write `findings`. An interrupted write leaves any earlier file as it was."""
    arrays: dict[str, list[Array]] = {}
    landscape = findings.landscape
    emulate = landscape.factorisation.emulate
    contents = vars(findings) | {"landscape": [landscape.emulators, landscape.territories]}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "model": landscape.factorisation.signature,
        "emulate": emulate if isinstance(emulate, str) else None,
        "findings": {key: _encode(value, arrays) for key, value in contents.items()},
    }
    pools: dict[str, Any] = {dtype: np.concatenate(parts) for dtype, parts in arrays.items()}
    partial = Path(f"{os.fspath(path)}.partial")
    with partial.open("wb") as file:
        np.savez_compressed(file, document=np.bytes_(json.dumps(document)), **pools)
    partial.replace(path)


class Archive:
    """A surrogate's file, read but not yet joined to a model."""

    def __init__(self, path: FilePath) -> None:
        try:
            with open(path, "rb") as file:
                self._pools = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            self._document = json.loads(self._pools["document"].item())
            version = self._document["version"]
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise ValueError(f"{path} is not a saved surrogate, or is damaged: {error}") from error
        if version > VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade pymc_gphmc."
            )
        self.signature, self.emulate = self._document["model"], self._document["emulate"]

    def findings(self, factorisation: Factorisation) -> Findings:
        taken = dict.fromkeys(self._pools, 0)
        parts = {key: self._decode(v, taken) for key, v in self._document["findings"].items()}
        return Findings(landscape=Landscape(factorisation, *parts.pop("landscape")), **parts)

    def _decode(self, value: Any, taken: dict[str, int]) -> Any:
        if isinstance(value, list):
            return tuple(self._decode(item, taken) for item in value)
        if not isinstance(value, dict):
            return value
        if value["kind"] != "array":
            parts = {key: self._decode(v, taken) for key, v in value.items() if key != "kind"}
            return _KINDS[value["kind"]](**parts)
        dtype, start = value["dtype"], taken[value["dtype"]]
        taken[dtype] += int(np.prod(value["shape"]))
        return self._pools[dtype][start : taken[dtype]].reshape(value["shape"])


def _encode(value: Any, arrays: dict[str, list[Array]]) -> Any:
    """`value` as JSON data. Arrays go, in order, into one pool for each dtype."""
    if isinstance(value, np.ndarray):
        arrays.setdefault(value.dtype.name, []).append(value.ravel())
        return {"kind": "array", "dtype": value.dtype.name, "shape": value.shape}
    if type(value) in _NAMES:
        names = [f.name for f in fields(value)] if is_dataclass(value) else value._fields
        parts = {name: _encode(getattr(value, name), arrays) for name in names}
        return {"kind": _NAMES[type(value)], **parts}
    if isinstance(value, list | tuple):
        return [_encode(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value
