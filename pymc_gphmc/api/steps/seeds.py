"""The seed of a chain that can be resumed."""

import numpy as np

from pymc_gphmc.runs.store.journal import Journal

_LARGEST_SEED = 2**96  # Without a seed, NumPy draws 128 bits.


def resumable_rng(
    rng: np.random.Generator, journal: Journal, surrogate: str, step: str
) -> np.random.Generator:
    """Return `rng` if the user seeded it, or else the generator that a store has for this chain.

    All the chains of one `pm.sample` share their entropy, and differ in their spawn keys.
    """
    seed = rng.bit_generator.seed_seq
    if not isinstance(seed, np.random.SeedSequence):
        return rng
    if not isinstance(seed.entropy, int) or seed.entropy < _LARGEST_SEED:
        return rng
    entropy = journal.adopt_seed(surrogate, step, seed.entropy)
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=seed.spawn_key))
