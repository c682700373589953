"""Models of the kinds that PyMC users write, and where each should be cut."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
import scipy.sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import wrap_py
from pytensor.graph import Apply, Op

from pymc_gphmc import blackbox
from tests.support import Opaque

Y = np.array([0.3, 1.1, -0.4])


class Specimen(NamedTuple):
    """`build(count)` adds variables to the enclosing model, and may return what to emulate."""

    build: Callable
    subject: str
    n_inputs: int
    n_outputs: int


ZOO: dict[str, Specimen] = {}


def specimen(subject, n_inputs, n_outputs):
    def register(build):
        ZOO[build.__name__] = Specimen(build, subject, n_inputs, n_outputs)
        return build

    return register


def predict(x):
    x = np.ravel(x)
    return np.array([np.sin(x).sum(), x[0] * x[-1], np.tanh(x[0])])


def observe(count, x):
    predicted = Opaque(count(predict), (3,))(x)
    pm.Normal("y", predicted, 0.5, observed=Y)
    return predicted


class ManyToMany(Op):
    """A scalar, a matrix and a count give a matrix, a scalar and a status."""

    def __init__(self, function):
        self.function = function

    def make_node(self, *args):
        outputs = [pt.dmatrix(), pt.dscalar(), pt.lscalar()]
        return Apply(self, list(map(pt.as_tensor_variable, args)), outputs)

    def perform(self, node, inputs, outputs):
        for cell, result in zip(outputs, self.function(*inputs), strict=True):
            cell[0] = np.asarray(result)


@specimen("the outputs of Opaque", 3, 3)
def simplex(count):
    observe(count, pm.Dirichlet("w", [2.0, 3.0, 4.0]))


@specimen("the outputs of Opaque", 3, 3)
def ordered(count):
    transform = pm.distributions.transforms.ordered
    observe(count, pm.Normal("x", [-1, 0, 1], transform=transform))


@specimen("the outputs of Opaque", 3, 3)
def zero_sum(count):
    observe(count, pm.ZeroSumNormal("x", shape=3))


@specimen("the outputs of Opaque", 2, 3)
def lkj_noise(count):
    chol, _, _ = pm.LKJCholeskyCov("chol", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    pm.MvNormal("y", predicted, chol=chol, observed=[Y, -Y])


@specimen("the outputs of Opaque", 2, 3)
def lkj_correlation(count):
    correlation = pm.LKJCorr("correlation", n=3, eta=2)
    pm.Potential("penalty", -(correlation**2).sum())
    observe(count, pm.Normal("x", shape=2))


@specimen("the outputs of Opaque", 2, 3)
def bounded(count):
    upper = pm.TruncatedNormal("upper", 2, 1, lower=0)
    observe(count, pt.stack([upper, pm.Uniform("x", 0, upper)]))


@specimen("the outputs of Opaque", 2, 3)
def dims_and_data(count):
    pm.modelcontext(None).add_coords({"parameter": ["a", "b"], "day": [1, 2, 3]})
    x = pm.Normal("x", dims="parameter")
    predicted = Opaque(count(predict), (3,))(x * pm.Data("gain", [1.0, 2.0], dims="parameter"))
    pm.Normal("y", predicted, observed=pm.Data("seen", Y, dims="day"), dims="day")


@specimen("the outputs of Opaque", 2, 3)
def named_dimensions(count):
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"parameter": ["a", "b"], "day": [1, 2, 3]})
    x = pmd.Normal("x", 0, pmd.HalfNormal("scale"), dims="parameter")
    predicted = pmd.as_xtensor(Opaque(count(predict), (3,))(x.values), dims=("day",))
    pmd.Normal("y", predicted, 1, observed=pmd.Data("seen", Y, dims=("day",)))


@specimen("the outputs of Opaque", 2, 3)
def missing_data(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    with pytest.warns(pm.exceptions.ImputationWarning):
        pm.Normal("y", predicted, observed=np.ma.masked_array(Y, [0, 1, 0]))


@specimen("the outputs of Opaque", 2, 3)
def discrete_beside(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    sigma = pt.constant([0.5, 1.0, 2.0])[pm.Categorical("k", [0.2, 0.3, 0.5])]
    pm.Normal("y", predicted, sigma, observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def mixture_noise(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    pm.NormalMixture("y", pm.Dirichlet("w", [2, 2]), predicted[:, None], [0.3, 3.0], observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def gaussian_process_noise(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    kernel = pm.gp.cov.ExpQuad(1, pm.LogNormal("length"))
    pm.MvNormal("y", predicted, kernel(Y[:, None]) + np.eye(3), observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def scan_afterwards(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    smoothed = pytensor.scan(
        lambda new, old, rho: new + rho * old,
        sequences=predicted,
        outputs_info=pt.zeros((), "float64"),
        non_sequences=pm.Beta("rho", 2, 2),
        return_updates=False,
    )
    pm.Normal("y", smoothed, observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def sparse_afterwards(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    blur = pytensor.shared(scipy.sparse.csr_matrix(np.tri(3)))
    pm.Normal("y", pytensor.sparse.structured_dot(blur, predicted[:, None])[:, 0], observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def ragged_afterwards(count):
    predicted = observe(count, pm.Normal("x", shape=2))
    pm.Potential("penalty", -predicted[predicted > 0].sum())


@specimen("the outputs of Opaque", 2, 3)
def prior_from_simulator(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    pm.Normal("y", pm.Normal("latent", predicted), observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def wide_field(count):
    observe(count, np.linspace(0, 1, 100).reshape(50, 2) @ pm.Normal("x", shape=2))


@specimen("the outputs of Opaque", 2, 3)
def large_hierarchy(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    offsets = pm.Normal("offsets", 0, pm.HalfNormal("scale"), shape=(10, 3))
    pm.Normal("y", predicted + offsets, observed=np.tile(Y, (10, 1)))


@specimen("the outputs of FromFunctionOp", 2, 3)
def wrapped_function(count):
    op = wrap_py([pt.dvector], [pt.dvector])(count(predict))
    pm.Normal("y", op(pm.Normal("x", shape=2)), observed=Y)


@specimen("the outputs of ManyToMany", 5, 6)
def several_inputs_and_outputs(count):
    op = ManyToMany(count(lambda a, b, n: (np.sin(a * b), a + n * b.sum(), n)))
    field, total, status = op(pm.HalfNormal("a"), pm.Normal("b", shape=(2, 2)), 3)
    pm.Normal("y", field, observed=np.eye(2))
    pm.Normal("total", total, status, observed=1.0)


@specimen("the outputs of Opaque", 2, 3)
def constant_inputs(count):
    op = Opaque(count(lambda x, times, gain: gain * predict(x) * times), (3,))
    pm.Normal("y", op(pm.Normal("x", shape=2), np.arange(3.0), pm.Data("gain", 2.0)), observed=Y)


@specimen("the outputs of Opaque", 2, 3)
def op_of_constants(count):
    offset = blackbox(np.cos, shape=2)(pm.Data("angles", [0.1, 0.2]))
    observe(count, pm.Normal("x", offset) + offset)


@specimen("the outputs of Opaque", 3, 4)
def several_ops(count):
    observe(count, pm.Normal("x", shape=2))
    pm.Normal("other", Opaque(np.cos)(pm.Normal("a")), observed=0.5)


@specimen("the outputs of Opaque", 3, 3)
def chained_ops(count):
    hidden = Opaque(np.cos, (2,))(pm.Normal("x", shape=2))
    observe(count, hidden * pm.HalfNormal("gain"))


@specimen("the outputs of Opaque", 2, 3)
def one_op_built_twice(count):
    op, x = Opaque(count(predict), (3,)), pm.Normal("x", shape=2)
    pm.Normal("y", op(x), pt.exp(op(x)), observed=Y)


@specimen("the outputs of counted", 4, 6)
def vectorised_op(count):
    op = pt.vectorize(blackbox(count(predict), shape=3), "(n)->(m)")
    pm.Normal("y", op(pm.Normal("x", shape=(2, 2))), observed=[Y, Y])


@specimen("the outputs of DifferentialEquation", 2, 3)
def differential_equation(count):
    ode = pm.ode.DifferentialEquation(
        lambda y, t, p: -p[0] * y[0], times=[0.5, 1.0, 2.0], n_states=1, n_theta=1
    )
    solution = ode(y0=[pm.Normal("start")], theta=[pm.HalfNormal("rate")])
    pm.Normal("y", solution[:, 0], observed=Y)


@specimen("the outputs of Opaque", 2, 1)
def inside_custom_dist(count):
    op = Opaque(count(lambda x, y: -np.sum((predict(x) - y) ** 2)))
    x = pm.Normal("x", shape=2)
    pm.CustomDist("y", x[0], x[1], logp=lambda y, *x: op(pt.stack(x), y), observed=Y[0])


@specimen("the outputs of Opaque", 2, 1)
def inside_potential(count):
    op = Opaque(count(lambda x: -np.sum((predict(x) - Y) ** 2)))
    pm.Potential("loglik", op(pm.Flat("x", shape=2)))


@specimen("the log-likelihood, as an opaque Op runs inside a scan", 2, 1)
def inside_scan(count):
    op = Opaque(count(np.sin))
    path = pytensor.scan(op, sequences=pm.Normal("x", shape=2), return_updates=False)
    pm.Normal("y", path, observed=Y[:2])


@specimen("the log-likelihood, as an opaque Op runs inside a scan or another inner graph", 2, 1)
def inside_op_from_graph(count):
    inner = pt.dvector()
    op = OpFromGraph([inner], [2 * Opaque(count(predict), (3,))(inner)])
    pm.Normal("y", op(pm.Normal("x", shape=2)), observed=Y)


@specimen("the log-likelihood, as the rest of the model has no gradient", 3, 1)
def no_gradient_afterwards(count):
    predicted = observe(count, pm.Normal("x", shape=2))
    pm.Potential("bessel", pt.ive(pm.HalfNormal("order"), 1 + predicted**2).sum())


@specimen("the log-likelihood, as the model holds no opaque Op", 3, 1)
def no_opaque_op(count):
    x = pm.Normal("x", shape=2)
    pm.Normal("y", x[0] + x[1] * np.arange(3), pm.HalfNormal("sigma"), observed=Y)


@specimen("the log-likelihood", 3, 1)
def chosen_loglik(count):
    predicted = Opaque(count(predict), (3,))(pm.Normal("x", shape=2))
    pm.Normal("y", predicted, pm.HalfNormal("sigma"), observed=Y)
    return "loglik"


@specimen("the chosen tensor", 2, 2)
def chosen_tensor(count):
    summary = pt.cumsum(Opaque(count(predict), (3,))(pm.Normal("x", shape=2)))[1:]
    pm.Normal("y", summary, pm.HalfNormal("sigma"), observed=Y[:2])
    return summary


@specimen("the chosen tensor", 1, 3)
def chosen_scan_by_name(count):
    path = pytensor.scan(
        lambda old, rate: rate * pt.cos(old),
        outputs_info=pt.zeros((), "float64"),
        non_sequences=pm.Normal("rate"),
        n_steps=3,
        return_updates=False,
    )
    pm.Normal("y", pm.Deterministic("path", path), pm.HalfNormal("sigma"), observed=Y)
    return "path"
