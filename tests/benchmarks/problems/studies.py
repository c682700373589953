"""Simulators of eight inputs and two series, for the questions that come after a fit.

Each also takes a `condition`, such as the size of a storm. The inputs are multipliers of nominal
values, with log-normal priors.
"""

from functools import cache

import numpy as np
import pymc as pm
from scipy.integrate import odeint

from pymc_gphmc import blackbox, explore
from tests.benchmarks.meter import call


class Study:
    """A subclass gives the attributes, `simulate`, and `observe` unless its noise is known."""

    inputs = ()
    shapes = None
    noise = None
    prior_sd = 0.3
    conditions = 1.0, 1.0, 1.0  # of the first data, of the second, and of the forecast

    def draw_inputs(self, n, rng):
        return rng.lognormal(0, self.prior_sd, (n, len(self.inputs)))

    def outputs(self, rows, condition):
        """The outputs (n, m) at `rows` (n, d) of inputs, for no metered call."""
        return np.array([np.concatenate([*self.simulate(x, condition).values()]) for x in rows])

    def noise_sd(self, name, mean):
        return self.noise[name]

    def measure(self, mean, name, rng):
        return rng.normal(mean, self.noise[name])

    def data(self, truth, condition, rng, wrong=None):
        """Noisy series. The `wrong` one also has a wave whose height is three noise deviations."""
        means = self.simulate(truth, condition)
        if wrong:
            cycles = rng.uniform(1.5, 2.5) * np.linspace(0, 1, len(means[wrong]))
            wave = np.sin(2 * np.pi * (cycles + rng.random()))
            means[wrong] = means[wrong] + 3 * self.noise_sd(wrong, means[wrong]) * wave
        return {name: self.measure(mean, name, rng) for name, mean in means.items()}

    def observe(self, name, mean, data):
        pm.Normal(f"observed_{name}", mean, self.noise[name], observed=data)

    def case(self, seed, wrong=None):
        """Two sets of data, from one draw of the inputs."""
        rng = np.random.default_rng(seed)
        [truth] = self.draw_inputs(1, rng)
        return [self.data(truth, condition, rng, wrong) for condition in self.conditions[:2]]

    def inputs_of(self, trace):
        return np.transpose([trace.posterior[name].values.ravel() for name in self.inputs])

    def model(self, *data_sets):
        """The model of one set of data or of two, each under its own condition."""
        n_sets = len(data_sets)

        def simulator(conditions, **inputs):
            def run(x):
                results = [self.simulate(x, condition) for condition in conditions]
                return {name: np.concatenate([r[name] for r in results]) for name in self.shapes}

            return call(run, np.array([inputs[name] for name in self.inputs]))

        with pm.Model() as model:
            inputs = {name: pm.LogNormal(name, 0, self.prior_sd) for name in self.inputs}
            conditions = pm.Data("conditions", np.array(self.conditions[:n_sets]))
            shapes = {name: n_sets * length for name, length in self.shapes.items()}
            for name, mean in blackbox(simulator, shapes)(conditions, **inputs).items():
                data = np.concatenate([each[name] for each in data_sets])
                self.observe(name, pm.Deterministic(name, mean), data)
        return model


class Storm(Study):
    """Rain runs off paved and green ground into a tank, which drains through an orifice."""

    inputs = "paved", "width", "roughness", "soak", "decay", "area", "orifice", "seepage"
    shapes = {"flow": 24, "depth": 36}  # noqa: RUF012
    noise = {"flow": 0.15, "depth": 0.03}  # noqa: RUF012
    conditions = 1.0, 0.7, 1.6

    def simulate(self, x, condition):
        paved, width, roughness, soak, decay, area, orifice, seepage = x

        def runoff(state):
            on_paved, on_green = np.maximum(state[:2], 0) ** (5 / 3)
            return 0.8 * width * on_paved, 0.3 * width / roughness * on_green

        def rates(state, hour):
            rain = 10 * condition * np.exp(-((hour - 1.5) ** 2) / 0.8)
            capacity = 2 * soak * (1 + 2 * np.exp(-decay * hour))
            from_paved, from_green = runoff(state)
            inflow = 0.4 * paved * from_paved + 0.6 * from_green + 0.1 * seepage
            outflow = 1.5 * orifice * np.sqrt(max(state[2], 0))
            soaked = capacity * np.tanh(state[1])
            return rain - from_paved, rain - soaked - from_green, (inflow - outflow) / (3 * area)

        states = odeint(rates, [0, 0, 0.1], np.arange(37) / 4, hmax=0.5)[1:].T
        from_paved, from_green = runoff(states)
        return {"flow": (0.4 * paved * from_paved + 0.6 * from_green)[:24], "depth": states[2]}


class Combustion(Study):
    """Dilute hydrogen burns in a flow reactor, by Cantera and its mechanism h2o2.yaml.

    The inputs multiply eight reactions' rates, the condition is the pressure in atmospheres, and
    each series has an unknown noise level.
    """

    reactions = 2, 8, 10, 16, 17, 20, 21, 27
    inputs = tuple(f"rate_{number}" for number in reactions)
    shapes = {"water": 24, "peroxide": 24}  # noqa: RUF012
    noise = {"water": 0.1, "peroxide": 0.04}  # noqa: RUF012
    prior_sd = 0.2
    conditions = 4.0, 5.0, 8.0

    def simulate(self, x, condition):
        import cantera

        gas = _mechanism()
        for number, multiplier in zip(self.reactions, x, strict=True):
            gas.set_multiplier(multiplier, number)
        gas.TPX = 930, condition * cantera.one_atm, {"H2": 0.01, "O2": 0.02, "N2": 0.97}
        reactor = cantera.IdealGasConstPressureReactor(gas, energy="off", clone=False)
        network = cantera.ReactorNet([reactor])
        fractions = []
        for seconds in np.linspace(0.05, 1.2, 24):
            network.advance(seconds)
            fractions.append(gas["H2O", "H2O2"].X)
        water, peroxide = np.transpose(fractions)
        return {"water": 1e3 * water, "peroxide": 1e5 * peroxide}

    def observe(self, name, mean, data):
        sd = pm.LogNormal(f"noise_{name}", np.log(self.noise[name]), 0.7)
        pm.Normal(f"observed_{name}", mean, sd, observed=data)


@cache
def _mechanism():
    import cantera

    return cantera.Solution("h2o2.yaml")


class Outbreak(Study):
    """An SEIR epidemic that a lockdown slows, seen in Poisson counts of cases and of patients.

    The condition scales the rate of contact.
    """

    inputs = "contact", "onset", "recovery", "seeds", "reported", "severe", "stay", "lockdown"
    shapes = {"cases": 30, "patients": 30}  # noqa: RUF012
    prior_sd = 0.15
    conditions = 1.0, 0.9, 1.2

    def simulate(self, x, condition):
        contact, onset, recovery, seeds, reported, severe, stay, lockdown = x

        def rates(state, day):
            susceptible, exposed, ill, patients = state
            rate = 0.5 * condition * contact / (1 + lockdown / (1 + np.exp(10 - day / 3)))
            infections = rate * susceptible * ill / 20_000
            onsets = 0.3 * onset * exposed
            stays = 0.05 * severe * ill - 0.15 * patients / stay
            return -infections, infections - onsets, onsets - 0.2 * recovery * ill, stays

        start = [20_000, 150 * seeds, 100 * seeds, 20]
        _, exposed, _, patients = odeint(rates, start, 2.0 * np.arange(31))[1:].T
        return {"cases": 10 + 0.15 * reported * onset * exposed, "patients": 10 + patients}

    def noise_sd(self, name, mean):
        return np.sqrt(mean)

    def measure(self, mean, name, rng):
        return rng.poisson(mean)

    def observe(self, name, mean, data):
        pm.Poisson(f"observed_{name}", mean, observed=data)


def fitted(model, seed, **options):
    """A surrogate, and 4 x 250 of its draws."""
    surrogate = explore(model, rng=seed, progressbar=False, **options)
    return surrogate, surrogate.sample(250, audit=0, random_seed=seed)


STUDIES = {"storm": Storm(), "combustion": Combustion(), "outbreak": Outbreak()}
