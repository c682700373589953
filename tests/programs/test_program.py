"""An outside program, described by its command and files, is a blackbox like any other."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pymc as pm
import pytest

from pymc_gphmc import GPHMC, EvaluationError, GPHMCWarning, explore, program, read_store, report
from pymc_gphmc.common.errors import LostCalls, StoreError
from pymc_gphmc.execution.evaluator import Evaluator
from pymc_gphmc.model.factorisation import Factorisation
from tests.linear import assert_right, predict
from tests.marks import posix
from tests.outside import Solver
from tests.support import ROOT, SEED, calls_made, sample

pytestmark = posix


@pytest.fixture
def solver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Solver(tmp_path)


def runs(model, *points, **options):
    evaluator = Evaluator(Factorisation(model).simulator, has_worked=True, **options)
    return evaluator.evaluate(np.array(points, float), "search")


def rendered(folder, template, **values):
    """The input file that a template gives."""
    (folder / "t").write_bytes(template)
    texts = []
    read = lambda run: texts.append((run / "a; rm x" / "in").read_bytes()) or 0  # noqa: E731
    program(["true"], folder=folder, templates={"t": "a; rm x/in"}, read=read)(**values).eval()
    return texts[0]


def test_exact_draws_from_a_program_that_fails_far_away(solver):
    solver.rewrite('if above $a 4; then echo "diverged" >&2; exit 3; fi')
    with solver.model(keep=2):
        step = GPHMC(workers=4, rng=SEED, progressbar=False)
    trace = sample(step, 200)
    assert_right(trace)
    assert calls_made(step, trace) == len(solver.begun())
    kept = [*Path("failed-runs").glob("solve-*/*/in.txt")]
    assert len(kept) == 2 < len(step.surrogate.failures)
    assert all(np.loadtxt(path)[0] > 4 for path in kept)
    failures = report(trace, step.surrogate).facts["Failures"]
    assert "exit status 3: diverged" in failures
    assert f"2 folders kept in {kept[0].parents[1].absolute()}" in failures
    assert sorted(path.name for path in solver.folder.iterdir()) == ["in.j2", "solve"]


@pytest.mark.parametrize(
    "template",
    ["{{ k }}", "{{ k.ravel() | join(' ') }}", "{% for row in k %}{{ row }} {% endfor %}"],
)
def test_jinja_writes_every_digit_of_every_number(solver, template):
    k = np.random.default_rng(0).lognormal(0, 20, (3, 500))
    assert [*map(float, rendered(solver.folder, template.encode(), k=k).split())] == [*k.flat]


def test_both_kinds_of_template_as_windows_saves_them(solver):
    jinja = b"\xef\xbb\xbf\xb5 {{ n }}\r\n{{ k[1] }}\r\n"
    assert rendered(solver.folder, jinja, n=3, k=[0, 1 / 3]) == b"\xb5 3\n0.3333333333333333\n"
    pest = b"\xef\xbb\xbfptf ~\r\n\xb5 ~N~\r\n~k[1] ~\r\n"
    assert rendered(solver.folder, pest, n=3, k=[0, 1 / 3]) == b"\xb5   3\n.333333\n"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ k }}\n{{ kk }}", "t, line 2: 'kk' is undefined"),
        ("{{ k[5] }}", "t, line 1: .*no element 5"),
        ("ptf ~\n~k[0]  ~\n~k[2]  ~", r"t, line 3: 'k\[2\]' is undefined"),
        ("k", "No template uses the argument k"),
        ("\n{{ k", "t, line 2: unexpected end"),
    ],
)
def test_a_wrong_template_is_an_error_and_no_failed_call(solver, template, message):
    with pytest.raises((EvaluationError, ValueError), match=message):
        rendered(solver.folder, template.encode(), k=[1.0, 2.0])


def test_a_function_writes_and_the_command_stays_text(solver):
    (victim := Path("x").absolute()).touch()
    words = f"a; rm {victim}", "$HOME", "*"
    echo = program(
        ["sh", "-c", 'cat in; printf "%s\\n" "$@"', "sh", *words],
        write=lambda run, value: (run / "in").write_text(f"{value}\n"),
        read=lambda run: (run / "gphmc.stdout").read_text().splitlines() == ["2.5", *words],
    )
    assert echo(2.5).eval() == 1
    assert victim.exists()


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (None, {"h1": 2, "flow": 4, "h2": -1}),
        (3, {"": [2, 4, -1]}),
        ({"H": 2, "flow": ()}, {"H": [2, -1], "flow": 4}),
    ],
)
def test_instruction_files_give_results_of_any_shape(solver, shape, expected):
    (solver.folder / "o.ins").write_text("pif ~\nl1 !H1!\nl1 !flow!\nl1 !h2!\n")
    results = solver.blackbox(read={"o.ins": "out.txt"}, shape=shape)(x=[1.0, 2.0])
    results = results if isinstance(results, dict) else {"": results}
    assert {key: value.eval().tolist() for key, value in results.items()} == expected
    with pytest.raises(ValueError, match=r"read 2 observations whose names begin with 'h'"):
        solver.blackbox(read={"o.ins": "out.txt"}, shape={"h": 3})


@pytest.mark.parametrize("is_function", [True, False])
def test_an_old_output_is_never_read(solver, is_function):
    solver.rewrite("if above $a 0; then echo done > listing; exit 0; fi")
    (solver.folder / "out.txt").write_text("7\n7\n7\n")
    (solver.folder / "o.ins").write_text("pif ~\nl1 !a!\nl1 !b!\nl1 !c!\n")
    model = solver.model(**{} if is_function else {"read": {"o.ins": "out.txt"}})
    first, good, last = runs(model, [1, 1], [-1, 1], [2, 1])
    assert first.failure.startswith("no usable output")
    assert last.failure.startswith("no usable output")
    assert good.outputs.tolist() == predict(good.inputs).tolist()


def test_an_output_that_was_appended_to_an_old_one_is_not_read(solver):
    solver.rewrite("echo more >> listing; printf '1\\n2\\n3\\n' >> out.txt; exit")
    (solver.folder / "listing").write_text("old\n")
    options = {"read": lambda run: np.loadtxt(run / "out.txt", max_rows=3)}
    assert runs(solver.model(**options), [0, 0])[0].outputs.tolist() == [1, 2, 3]
    (solver.folder / "out.txt").write_text("7\n7\n7\n")
    assert "out.txt may hold old output" in runs(solver.model(**options), [0, 0])[0].failure


def test_a_reader_gets_an_input_file_with_a_warning_unless_that_is_linked(solver):
    (solver.folder / "datum").write_text("10")
    read = lambda run: np.loadtxt(run / "out.txt") + np.loadtxt(run / "datum")  # noqa: E731
    with pytest.warns(GPHMCWarning, match="did not write.*datum"):
        [copied] = runs(solver.model(read=read), [0, 0])
    [linked] = runs(solver.model(read=read, link="dat*"), [0, 0])
    assert copied.outputs.tolist() == linked.outputs.tolist() == [10, 10, 10]


def test_large_files_are_linked_and_must_not_be_written(solver):
    (solver.folder / "grids").mkdir()
    (solver.folder / "grids" / "big").write_text("")
    solver.rewrite("test -L grids/big -a ! -L solve || exit 1; above $a 0 && echo >> grids/big")
    assert not runs(solver.model(link=["grids"]), [0, 0])[0].failure
    with pytest.raises(EvaluationError, match="big has changed, and all runs share it"):
        runs(solver.model(link=["grids"]), [1, 0])
    with pytest.raises(ValueError, match="matches no input file"):
        solver.model(link=["*.hds"])


@pytest.mark.slow
def test_a_model_folder_that_holds_our_own_files_is_copied_without_them(solver, monkeypatch):
    monkeypatch.chdir(solver.folder)
    solver.rewrite("test ! -e failed-runs -a ! -e run.db || exit 2; if above $a 4; then exit 1; fi")
    for seed in 1, 2:
        surrogate = explore(solver.model(), store="run.db", rng=seed, progressbar=False)
        assert {run.failure[:13] for run in surrogate.failures} == {"exit status 1"}


def test_a_kill_is_made_again_and_is_never_a_failure(solver, tmp_path):
    solver.rewrite(f"if above $a 0 || mkdir '{tmp_path}/once' 2>/dev/null; then kill -9 $$; fi")
    assert not runs(solver.model(), [0, 0])[0].failure
    with pytest.raises(LostCalls, match="lost 3 times"):
        runs(solver.model(), [1, 0], workers=2)
    assert len(solver.begun()) == 2 + 3


def has_ended(pid_file):
    deadline = time.monotonic() + 20
    while time.monotonic() < deadline:
        try:
            if psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_a_timeout_is_a_failure_that_ends_the_programs_children(solver, tmp_path):
    solver.rewrite(f"sleep 600 & echo $! > '{tmp_path}/pid'; wait")
    assert runs(solver.model(timeout=1), [0, 0])[0].failure.startswith("timeout after 1 s")
    assert has_ended(tmp_path / "pid")


@pytest.mark.slow
def test_a_program_dies_with_the_script_that_started_it(solver, tmp_path):
    source = f"""if True:
        from tests.outside import Solver
        before = "sleep 600 & echo $! > '{tmp_path}/pid'; kill -9 $PPID; wait"
        Solver({str(tmp_path)!r}, before).blackbox()(x=[0.0, 0.0]).eval()
    """
    assert subprocess.run([sys.executable, "-c", source], cwd=ROOT).returncode == -9
    assert has_ended(tmp_path / "pid")


@pytest.mark.parametrize("workers", [None, 8])
def test_a_wrong_set_up_stops_with_its_cause_and_stores_nothing(solver, workers):
    solver.rewrite("echo 'no licence'; exit 1")
    with pytest.raises(EvaluationError, match=r"(?s)first 3 calls of solve failed.*no licence"):
        explore(solver.model(), workers=workers, store="run.db", progressbar=False)
    assert (len(solver.begun()), read_store("run.db").sizes["call"]) == (3, 0)
    for command in ["no-such-solver"], ["sh", "-c", "no-such-solver"]:
        with pytest.raises(EvaluationError, match=r"cannot be run.*no-such-solver"):
            explore(solver.model(command=command), workers=workers, progressbar=False)


def test_a_store_notices_an_edit_to_the_programs_files_that_spares_most_runs(solver):
    explore(solver.model(), store="run.db", progressbar=False)
    solver.rewrite("if above $a 4; then echo 4 $b > in.txt; fi")
    with pytest.raises(StoreError, match="has changed"):
        explore(solver.model(), store="run.db", progressbar=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "solve in.txt"}, "must be a list"),
        ({"write": print}, "either templates= or write="),
        ({"templates": {"in.j2": "../in.txt"}}, "within the run's folder"),
        ({"templates": {"on.j2": "in.txt"}}, "does not exist"),
        ({"templates": {"in.j2": "SOLVE"}}, "has solve, but the file SOLVE"),
        ({"read": "out.ins"}, "read must be a dict"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_a_bad_description_is_refused(solver, options, message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        solver.blackbox(**options)


def test_templates_need_their_arguments_by_name(solver):
    with pm.Model(), pytest.raises(TypeError, match="by keyword"):
        solver.blackbox()(pm.Normal("x", shape=2))
