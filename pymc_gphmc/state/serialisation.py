"""Conversion of a loop state to the bytes that a store keeps, and back."""

from dataclasses import replace
from io import BytesIO
from time import perf_counter

from pymc_gphmc.common.errors import StoreError
from pymc_gphmc.common.hashes import digest
from pymc_gphmc.model.factorisation import Factorisation
from pymc_gphmc.posterior import compatibility
from pymc_gphmc.posterior.evaluations import Evaluations
from pymc_gphmc.runs.store.schema import UNTOUCHED
from pymc_gphmc.state import documents, surrogate_file
from pymc_gphmc.state.exploration import Exploration
from pymc_gphmc.state.loop_state import LoopState


def surrogate_digest(exploration: Exploration) -> str:
    """Return a hash of the surrogate that is the same on any machine that reads it from a file."""
    draws = [mode.draws for mode in exploration.q.modes]
    return digest(*(each.position for each in draws), *(each.logp for each in draws))


def serialise(state: LoopState, factorisation: Factorisation) -> bytes:
    """Return `state` as the bytes of a surrogate file."""
    surrogate_file.dump(documents.describe_state(state, factorisation), file := BytesIO())
    return file.getvalue()


def deserialise(file: bytes, factorisation: Factorisation, name: str) -> LoopState | None:
    """Return the stored state, or None if it belongs to another model that has the same key.

    The state's runs are marked as replayed. `name` identifies the file in error messages.
    """
    began = perf_counter()
    try:
        document = surrogate_file.parse(BytesIO(file), name)
    except ValueError as error:
        raise StoreError(f"{error} {UNTOUCHED}") from error
    if compatibility.density_change(documents.read_runs(document), factorisation):
        return None
    state = documents.rebuild_state(document, factorisation)
    reused = Evaluations(
        each._replace(run=each.run and replace(each.run, replayed=True))
        for each in state.evaluations
    )
    return replace(state, evaluations=reused, seconds=perf_counter() - began)
