"""The models behind the files here. Changing one orphans its files.

Each folder was written by the code of its time, `format_2` by version 0.1.0, and is never written
again. A release with a new format adds its own: ``python tests/released/models.py FOLDER``.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy.stats import norm

from pymc_gphmc import GPHMC, Campaign, blackbox, explore, read_store

TIMES = np.array([0.5, 1.0, 2.0, 4.0])
READINGS = np.array([2.3, 1.5, 0.9, 0.2])


def bend(x):
    return np.array([x[0] + np.sin(x[1]) / 2, np.tanh(x[0]) - x[1]])


def two_peaks(x):
    left, right = (-((np.sinh(x[0]) - centre) ** 2) / 0.5 for centre in (-3, 4))
    return np.logaddexp(left, right + np.log(2))


def decay(x):
    return np.exp(x[0] - np.multiply.outer(TIMES, x[1])) * np.where(x[1] > 0.8, np.nan, 1)


def decay_slopes(x):
    return np.transpose([decay(x), -TIMES * decay(x)])


def bend_model(wrap=lambda function: function):
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=2)
        pm.Normal("y", blackbox(named(wrap, bend), 2)(x), 0.3, observed=[0.8, 0.1])
    return model


def two_peaks_model(wrap=lambda function: function):
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=1)
        pm.Potential("loglik", blackbox(named(wrap, two_peaks))(x))
    return model


def decay_model(wrap=lambda function: function):
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=2)
        predicted = blackbox(named(wrap, decay), 4, gradient=decay_slopes)(x)
        pm.Normal("y", pm.math.log(predicted), 0.15, observed=np.log(READINGS))
    return model


def chained_model(wrap=lambda function: function):
    """`bend`, behind another blackbox."""
    with pm.Model() as model:
        x = blackbox(np.flip, 2)(pm.Normal("x", 0, 2, shape=2)[::-1])
        pm.Normal("y", blackbox(named(wrap, bend), 2)(x), 0.3, observed=[0.8, 0.1])
    return model


def queued_model():
    """`bend` for a campaign, with data among keywords that are not in alphabetical order."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2, shape=2)
        outputs = blackbox(shape=2)(width=x[0], cells=64, angle=x[1])
        pm.Normal("y", outputs, 0.3, observed=[0.8, 0.1])
    return model


def queued_results(batch):
    outputs = bend(batch[["width", "angle"]].to_numpy().T).T
    return batch.join(pd.DataFrame(outputs, batch.index, ["y[0]", "y[1]"]))


def named(wrap, function):
    """Files know a simulator by its name, so a wrapper must keep that."""
    wrapped = wrap(function)
    wrapped.__name__, wrapped.__qualname__ = function.__name__, function.__qualname__
    return wrapped


MODELS = {"bend": bend_model, "two_peaks": two_peaks_model, "decay": decay_model}
LOG_LIKELIHOODS = {
    "bend": lambda x: norm.logpdf(bend(x).T, [0.8, 0.1], 0.3).sum(axis=1),
    "two_peaks": two_peaks,
    "decay": lambda x: norm.logpdf(np.log(decay(x).T), np.log(READINGS), 0.15).sum(axis=1),
}


def quadrature(name):
    """The posterior's mean and standard deviation, and the log evidence, by the midpoint rule."""
    ticks = np.arange(-4, 4, 0.01) + 0.005
    d = 1 if name == "two_peaks" else 2
    x = np.reshape(np.meshgrid(*[ticks] * d), (d, -1))
    mass = np.nan_to_num(np.exp(LOG_LIKELIHOODS[name](x) + norm.logpdf(x, 0, 2).sum(axis=0)))
    mean = np.average(x, 1, mass)
    return mean, np.average((x.T - mean) ** 2, 0, mass) ** 0.5, np.log(mass.sum() * 0.01**d)


def write_files(folder):
    folder.mkdir()
    with bend_model():
        pm.sample(
            100, tune=10, chains=2, cores=1, step=GPHMC(store=folder / "bend.sqlite"), random_seed=1
        )
    surrogates = {
        "two_peaks": explore(two_peaks_model(), starts=8),
        "decay": explore(decay_model()),
    }
    surrogates["decay"].sample(100, audit=40, random_seed=1)
    facts = {"bend": Counter(read_store(folder / "bend.sqlite")["phase"].values.tolist())}
    for name, surrogate in surrogates.items():
        surrogate.save(folder / f"{name}.npz")
        facts[name] = {key: getattr(surrogate, key) for key in ("n_calls", "n_modes", "error")}
        facts[name]["failures"] = [call.phase for call in surrogate.failures]
    (folder / "facts.json").write_text(json.dumps(facts) + "\n")
    write_later_files(folder)


def write_later_files(folder):
    """Those of features that came with format 2."""
    chained = explore(chained_model(), max_calls=60, starts=1, store=folder / "chained.sqlite")
    chained.save(folder / "chained.npz")
    campaign = Campaign(queued_model(), store=folder / "campaign.sqlite")
    while not campaign.done:
        campaign.tell(queued_results(campaign.ask(40)))
    campaign.surrogate().save(folder / "campaign.npz")
    campaign.ask(3).to_csv(folder / "pending.csv", index=False)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
