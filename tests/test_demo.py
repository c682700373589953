"""The demo, on the default backend, against quadrature."""

import pytest

from pymc_gphmc import demo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("compiled")]

QUADRATURE = {"beta": (1.735, 0.053), "gamma": (0.542, 0.045), "inverse_alpha": (0.137, 0.075)}


def test_the_demo_prints_the_posterior_and_its_true_cost(monkeypatch, counter, capsys, caplog):
    monkeypatch.setattr(demo, "infected", counter.counting(demo.infected))
    demo.main()
    header, *rows, calls, efficiency = capsys.readouterr().out.splitlines()[-6:]
    for name, *cells in map(str.split, rows):
        summary = dict(zip(header.split(), map(float, cells), strict=True))
        for key, truth in zip(("mean", "sd"), QUADRATURE[name], strict=True):
            # Both figures, and the standard error, are rounded to 0.001.
            assert summary[key] == pytest.approx(truth, abs=4 * summary[f"mcse_{key}"] + 0.003)
    assert int(calls.split()[0]) == len(counter)
    assert float(efficiency.split()[-1]) > 0.5
    assert "emulates the outputs of counted (2 inputs)" in caplog.text
