"""A saved surrogate comes back whole, and only for the model that it was made for."""

import json
from io import BytesIO
from pathlib import Path

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, Surrogate
from pymc_gphmc.state import surrogate_file
from tests.linear import DATA, assert_right, linear_model, predict, traced_model
from tests.support import audited, free_draws, sample

VERSION_1 = Path(__file__).with_name("surrogate_v1.npz")
"""`explore(linear_model(fragile), max_calls=60)` as format 1 holds it. Never write it again."""


def fragile(x):
    return predict(x) if x[0] < 3.5 else 1 / 0


def test_a_loaded_surrogate_gives_the_same_draws(linear, counter):
    loaded = Surrogate.load(linear.path, traced_model(counter.counting(predict)))
    assert len(counter) == 0
    assert repr(loaded) == repr(linear.surrogate)
    np.testing.assert_array_equal(free_draws(loaded), free_draws(linear.surrogate))


@pytest.mark.filterwarnings("ignore:.*calls failed")
def test_format_1_opens_whole():
    with linear_model(fragile):
        surrogate = Surrogate.load(VERSION_1)
        assert surrogate.n_calls == 49
        assert [call.inputs[0] > 3.5 for call in surrogate.failures] == [True]
        assert_right(sample(GPHMC(surrogate=surrogate), 150))
        assert surrogate.refine(10, progressbar=False).error < 0.1


@pytest.mark.parametrize("change", [{"prior": 2.0}, {"noise": 0.5}, {"data": -DATA}], ids=min)
def test_another_density_is_refused(linear, counter, change):
    with traced_model(counter.counting(predict), **change):
        for use in lambda: Surrogate.load(linear.path), lambda: GPHMC(surrogate=linear.surrogate):
            with pytest.raises(ValueError, match=r"does not fit.*priors, noise model or data"):
                use()


def test_other_variables_are_refused(linear):
    with traced_model():
        pm.Normal("extra")
        with pytest.raises(ValueError, match=r"does not fit.*extra"):
            Surrogate.load(linear.path)


def test_a_changed_simulator_is_refused_after_a_second_try(linear, counter):
    changed = traced_model(counter.counting(lambda x: predict(x) + 0.01))
    with changed, pytest.raises(ValueError, match="no longer gives the answers"):
        GPHMC(surrogate=Surrogate.load(linear.path))
    assert len(counter) == 2


def test_the_home_folder_is_expanded(linear, tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    linear.surrogate.save("~/home.npz")
    assert [file.name for file in tmp_path.iterdir()] == ["home.npz"]
    assert repr(Surrogate.load("~/home.npz", linear.model)) == repr(linear.surrogate)


def test_a_failed_save_leaves_nothing(linear, tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises((IsADirectoryError, PermissionError)):
        linear.surrogate.save(tmp_path / "folder")
    assert [file.name for file in tmp_path.iterdir()] == ["folder"]


def test_a_flipped_byte_is_refused_or_harmless(linear):
    content = linear.path.read_bytes()
    whole, messages = surrogate_file.read(linear.path), []
    for place in [*range(0, len(content), len(content) // 40), *range(-150, 60, 3)]:
        damaged = bytearray(content)
        damaged[place] ^= 0x55
        try:
            np.testing.assert_equal(surrogate_file.parse(BytesIO(damaged), "file"), whole)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 40
    assert all("is damaged" in message for message in messages)


@pytest.mark.parametrize("key", ["model", "runs", "modes"])
def test_a_missing_key_is_damage(linear, tmp_path, key):
    document = surrogate_file.read(linear.path)
    del document[key]
    surrogate_file.write(document, tmp_path / "short")
    with pytest.raises(ValueError, match=f"damaged.*{key}"):
        Surrogate.load(tmp_path / "short", linear.model)


def test_a_damaged_or_newer_file_is_refused(linear, tmp_path):
    path = tmp_path / "surrogate.npz"
    path.write_bytes(linear.path.read_bytes()[:2000])
    with pytest.raises(ValueError, match="damaged"):
        Surrogate.load(path, linear.model)
    with np.load(linear.path, allow_pickle=False) as file:
        document = json.loads(file["document"].item())
    np.savez(path, document=np.bytes_(json.dumps({"format": document["format"], "version": 8})))
    with pytest.raises(ValueError, match=r"version 8.*Upgrade"):
        Surrogate.load(path, linear.model)


def test_a_file_of_version_3_opens(linear, tmp_path):
    document = surrogate_file.read(linear.path) | {"version": 3}
    for key in "anchors", "probes", "blocks", "is_tested", "beta", "fitted_beta":
        del document[key]
    for each in document["rounds"]:
        del each["leads"]
    for each in document["emulator"]["experts"]:
        each["ceiling"] = {"height": each["ceiling"]}
    surrogate_file.write(document, tmp_path / "old.npz")
    loaded = Surrogate.load(tmp_path / "old.npz", linear.model)
    assert repr(loaded) == repr(linear.surrogate)
    assert loaded.refine(20, progressbar=False).n_calls <= linear.surrogate.n_calls + 20


def test_a_file_keeps_its_audit_which_gives_the_evidence_for_one_call(linear, tmp_path):
    audit = audited(linear.surrogate, 20)
    linear.surrogate.save(tmp_path / "audited.npz")
    linear.counter.reset()
    loaded = Surrogate.load(tmp_path / "audited.npz", linear.model)
    np.testing.assert_equal(loaded.last_audit.attrs(), audit.attrs())
    assert loaded.log_evidence(random_seed=1) == linear.surrogate.log_evidence(random_seed=1)
    assert len(linear.counter) == 1  # To check that the simulator is the one that was audited.
