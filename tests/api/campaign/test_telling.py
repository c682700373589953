"""What a campaign makes of labels, masks, fill values and tells that overlap."""

import numpy as np
import pymc as pm
import pytest

from pymc_gphmc import Campaign, EvaluationError, GPHMCWarning, blackbox, read_store
from pymc_gphmc.api.campaign import telling
from pymc_gphmc.runs.store import schema, store

SOILS, GAUGES = ["silt", "peat"], ["weir", "mill"]


@pytest.fixture(autouse=True)
def in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def river(soils=SOILS, gauges=GAUGES, path="river.db", shape=None):
    with pm.Model(coords={"soil": soils, "gauge": gauges}):
        flow = blackbox(shape=shape or {"flow": 2})(drag=pm.Normal("k", dims="soil"))
        pm.Normal("seen", flow if shape else flow["flow"], observed=[1, 2], dims="gauge")
        return Campaign(store=path)


def scalar(name="a", outputs=("level",), **options):
    with pm.Model():
        results = blackbox(shape=dict.fromkeys(outputs, ()), **options)(pm.Normal(name, 50))
        pm.Normal("seen", results[outputs[0]], observed=1.0)
        return Campaign(store="scalar.db")


def gauged(batch):
    return batch.assign(**{"flow[mill]": batch["drag[peat]"], "flow[weir]": batch["drag[silt]"]})


def test_labels_are_handed_out_if_asked_for_and_pending_follows():
    assert list(river().ask(1)) == list(river().pending) == ["run", "drag[0]", "drag[1]"]
    batch = river().ask(1, labels=True)
    assert list(batch) == list(river().pending) == ["run", "drag[silt]", "drag[peat]"]


@pytest.mark.parametrize("shape", [None, 2], ids=["named", "unnamed"])
def test_a_store_is_read_by_label_and_its_runs_move_to_reordered_coords(shape):
    old = river(shape=shape)
    old.tell(batch := gauged(old.ask(3, labels=True)))
    for change in {"soils": SOILS[::-1]}, {"gauges": ["weir", "ford"]}:
        with pytest.raises(EvaluationError, match=r"other coords: (drag\[silt|\w+\[mill)\] where"):
            river(shape=shape, **change)
    river(SOILS[::-1], GAUGES[::-1], "new.db", shape).tell(read_store("river.db"))
    calls, name = read_store("new.db"), "y" if shape else "flow"
    assert calls["output_position"].sel(output=f"{name}[weir]") == f"{name}[1]"
    for column in calls["inputs"].sel(input="drag[silt]"), calls["outputs"][:, 1]:
        assert column.values.tolist() == batch["drag[silt]"].tolist()


def test_the_inputs_coords_are_fixed_by_the_first_ask_and_the_outputs_by_the_first_result():
    river().ask(1)
    river(gauges=GAUGES[::-1])
    with pytest.raises(EvaluationError, match="other coords"):
        river(soils=SOILS[::-1])


@pytest.mark.parametrize("labels", [False, True])
def test_a_batch_can_be_told_back_whatever_integers_label_it(labels):
    campaign = river(soils=[1, 0])
    batch = campaign.ask(2, labels=labels)
    campaign.tell(batch.assign(weir=1.0, mill=2.0))
    river(soils=[0, 1], path="new.db").tell(read_store("river.db"))
    np.testing.assert_array_equal(read_store("new.db")["inputs"], batch.iloc[:, [2, 1]])


def test_labels_that_equal_their_positions_still_move_with_their_runs():
    campaign = river(soils=[0, 1])
    campaign.tell((batch := campaign.ask(2)).assign(weir=1.0, mill=2.0))
    river(soils=[1, 0], gauges=GAUGES[::-1], path="new.db", shape=2).tell(read_store("river.db"))
    calls = read_store("new.db")
    np.testing.assert_array_equal(calls["inputs"], batch.iloc[:, [2, 1]])
    assert calls["outputs"][0].values.tolist() == [2, 1]


@pytest.mark.parametrize("name", ["run", "seed", "long", "k,v"])
def test_an_input_may_have_any_name(name):
    campaign = scalar(name, stochastic=True)
    batch = campaign.ask(3)
    assert batch.shape == (3, 3)
    assert batch[name].between(40, 60).all()
    batch.assign(level=1.5)[1:].to_csv("runs.csv", index=False)
    campaign.tell("runs.csv")
    assert campaign.pending.iloc[:, 0].tolist() == [0]


def test_a_mask_is_of_the_table_that_it_was_made_from():
    campaign = scalar()
    first, second = (campaign.ask(4).assign(level=[1.0, np.nan, 3.0, 4.0]) for _ in range(2))
    shuffled = second[::-1].reset_index(drop=True)
    campaign.tell(first)
    campaign.tell(shuffled)
    failed = second["level"].isna()
    for runs, expected in [
        (first["level"].isna(), [1]),
        (failed, [5]),
        (shuffled["level"].isna(), [5]),
        (second.set_index("run")["level"].isna(), [5]),
        (second[failed], [5]),
        (second["level"] > 9, []),
    ]:
        campaign.retry(runs)
        assert campaign.pending["run"].tolist() == expected
        campaign.tell(first)
        campaign.tell(shuffled)
    for runs in failed.to_numpy(), True:
        with pytest.raises(ValueError, match="not clear which table"):
            campaign.retry(runs)
    assert campaign.pending.empty


def test_pending_runs_are_given_up_by_a_mask():
    campaign = scalar()
    campaign.tell(campaign.ask(5).assign(level=1.0)[:2])
    campaign.give_up(campaign.pending["run"] > 3)
    campaign.give_up([False, True, False])
    assert campaign.pending["run"].tolist() == [2]


@pytest.mark.filterwarnings("ignore:The output 9999 is taken")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("levels", "n_failed"),
    [([999.9, 998.2, 1001.0], 0), ([9999.0, 1.5, 2.5], 1), ([-9999.0, 1.5, 2.5], 1)],
)
def test_a_fill_value_is_judged_against_all_runs_whichever_came_first(levels, n_failed, order):
    campaign = scalar(outputs=["level", "speed"])
    batch = campaign.ask(3).assign(level=levels, speed=0.5)
    for row in [0, 1, 2][::order]:
        campaign.tell(batch[row : row + 1])
    calls = read_store("scalar.db")
    assert (calls["failure"] != "").sum() == n_failed
    assert (calls["phase"] == "given").sum() == 3


def test_a_number_that_was_taken_for_a_fill_value_is_named_and_can_be_told_again():
    campaign = scalar()
    batch = campaign.ask(3).assign(level=[2.5, 999.9, 870.0])
    with pytest.warns(GPHMCWarning, match="999.9 is taken for a missing value"):
        campaign.tell(batch[:2])
    campaign.tell(batch[1:])
    assert read_store("scalar.db")["outputs"][-2:, 0].values.tolist() == [999.9, 870]


def test_a_table_with_no_rows_changes_nothing():
    campaign = river(shape=2)
    empty = campaign.ask(2).assign(early=1.0, late=2.0)[:0]
    empty.to_csv("runs.csv", index=False)
    for source in empty, "runs.csv", (np.zeros((0, 2)), np.zeros((0, 2))):
        campaign.tell(source)
    assert len(campaign.pending) == 2


def overtaken(monkeypatch, other_tell):
    """Let another tell finish after the next one has read its table."""

    def reading(*args, **options):
        monkeypatch.setattr(telling, "read_table", read_table)
        table = read_table(*args, **options)
        other_tell()
        return table

    read_table = telling.read_table
    monkeypatch.setattr(telling, "read_table", reading)


def test_a_failure_does_not_replace_a_result_that_has_just_come(monkeypatch):
    batch = (campaign := scalar()).ask(3)
    campaign.tell(batch[:1].assign(level=1.0))
    overtaken(monkeypatch, lambda: scalar().tell(batch.assign(level=1.0)))
    campaign.tell(batch.assign(level=np.nan))
    assert read_store("scalar.db")["failure"].values.tolist() == [""] * 3


def test_two_first_tables_agree_on_their_columns(monkeypatch):
    batch = (campaign := river(shape=2)).ask(2).assign(early=1.0, late=2.0)
    overtaken(monkeypatch, lambda: river(shape=2).tell(batch[:1]))
    campaign.tell(batch.iloc[1:, ::-1])
    assert read_store("river.db")["outputs"].values.tolist() == [[1, 2], [1, 2]]


def test_a_tell_reads_no_more_of_a_large_store_than_of_a_small_one(monkeypatch):
    batch = (campaign := scalar()).ask(600).assign(level=1.5)
    decoded, counts = [], []
    monkeypatch.setattr(store, "decode", lambda row: decoded.append(1) or schema.decode(row))
    for n_told in 200, 590:
        campaign.tell(batch[:n_told])
        decoded.clear()
        campaign.tell(batch[n_told : n_told + 1])
        counts.append(len(decoded))
    assert counts[0] == counts[1] > 0
