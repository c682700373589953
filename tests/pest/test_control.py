"""Both versions of a control file give the same case, and a fault is refused at its line."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_gphmc.pest.assumptions import Assumptions
from pymc_gphmc.pest.control import Case
from tests.outside import CONTROL, write_case

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

A, B = "A none relative 0 -24 24 g 1 0 1", "b none relative 0 -24 24 g 1 0 1"
LOG_B = B, "b log factor 10 0.1 1000 g 1 0 1"
HEADER = "PARNME,partrans,parchglim,parval1,parlbnd,parubnd,pargp,scale,offset,dercom,partied\n"
EXTERNAL = {
    "case.pst": """pcf version=2
* control data keyword
pestmode estimation # a comment
* parameter data external
"my parameters.csv"
* observation data external
.\\o.txt sep=w missing_values=-9999
* model command line
solve
* model input external
in.csv
* model output external
out.csv
* prior information external
pi.csv
""",
    "my parameters.csv": f"\ufeff{HEADER}a,none,r,0,-24,24,g,1,0,1,\nb,log,f,1,.1,10,g,,,1,\n",
    "o.txt": "obsnme obgnme obsval weight standard_deviation\n"
    "y1 g 0.4 1 -9999\ny2 g 1 2 3\ny3 g 1 4 -9999\n",
    "in.csv": "pest_file,model_file\nin.tpl,in.txt\n",
    "out.csv": "model_file,pest_file\nsub\\out.txt,out.ins\n",
    "pi.csv": "pilbl,equation,weight,obgnme\np,1.0 * a - 2*log(B) = 3,5,regul\n",
}


def prior_information(text):
    return "++par", f"* prior information\n{text}\n++par"


parameters = st.tuples(
    st.sampled_from(["none", "log", "fixed", "tied"]),
    st.floats(1, 9),
    st.floats(0.1, 0.9),
    st.floats(1.1, 30),
    st.sampled_from([1.0, -2.5, 1e-3]),
    st.sampled_from([0.0, 7.0]),
)


@seeded
@given(st.lists(parameters, max_size=5), st.booleans(), st.floats(0, 1), st.integers(9, 22))
def test_the_program_gets_pests_numbers_within_their_bounds(folder, rows, is_new, share, width):
    rows = [("log", 2.0, 0.01, 100.0, 1.0, 0.0), *rows]
    cells = [
        [f"p{i}", kind, "f", x, low * x, high * x, "g", scale, offset, 1, "P0" * (kind == "tied")]
        for i, (kind, x, low, high, scale, offset) in enumerate(rows)
    ]
    files = {"in.tpl": "ptf ~\n" + "".join(f"~{row[0]:{width - 2}}~\n" for row in cells)}
    if is_new:
        files["my parameters.csv"] = HEADER + "\n".join(",".join(map(str, row)) for row in cells)
        case = Case(write_case(folder, files=EXTERNAL | files | {"pi.csv": ""}, newline="\r\n"))
    else:
        lines = [" ".join(map(str, row[:-1])) for row in cells]
        lines += [f"{row[0]} {row[-1]}" for row in cells if row[-1]]
        counts = "2 4 1 0 1", f"{len(rows)} 4 1 0 1"
        case = Case(write_case(folder, (f"{A}\n{B}", "\n".join(lines)), counts, files=files))
    point = case.parameters.lower * (1 - share) + case.parameters.upper * share
    adjustable = iter(point)
    spelt = case.spelt(point)
    for name, kind, _, initial, lower, upper, _, scale, offset, *_ in cells:
        value = {"fixed": initial, "tied": initial * 10 ** point[0] / 2}.get(kind)
        if value is None:
            value = 10 ** next(adjustable) if kind == "log" else next(adjustable)
        assert float(spelt[name]) == pytest.approx(value * scale + offset, rel=2e-3)
        least, most = sorted([lower * scale + offset, upper * scale + offset])
        assert least <= float(spelt[name]) <= most


def test_initial_values_are_written_as_they_were_given(tmp_path):
    case = Case(write_case(tmp_path, (B, "b log factor 157.5 0.1 1000 g -1 0 1")))
    assert case.spelt(case.parameters.initial * (1 + 4e-16)) == {"a": "0.0", "b": "-157.5"}


def test_external_tables(tmp_path):
    case = Case(write_case(tmp_path, files=EXTERNAL))
    assert [each.name for each in case.parameters.adjustable] == ["a", "b"]
    assert case.instructions[0][1] == "sub/out.txt"
    [(factors, value, weight)] = case.equations
    assert (factors.tolist(), value, weight) == ([1, -2], 3, 5)
    assumed = Assumptions(case, None, is_by_group=False)
    assert assumed.noise_sd.tolist() == [1, 3, 0.25]
    assert assumed.covariance.tolist() == [12**2, 0.5**2]


def test_prior_information_over_several_lines(tmp_path):
    text = "p1 -1.5D0 * a\n& + 2 * log(b) = -3 0.5 pi\np2 1 * a = 1 0 pi"
    [(factors, value, weight)] = Case(
        write_case(tmp_path, LOG_B, prior_information(text))
    ).equations
    assert (factors.tolist(), value, weight) == ([-1.5, 2], -3, 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("pcf", "pst"), "line 1: .*'pcf'"),
        (("estimation", "pareto"), "line 3: the mode pareto"),
        (("2 4 1 0 1", "2 4 1 3 1"), "line 4: NPRIOR is 3"),
        ((B, "b log factor 1 0 2 g"), "line 10: .*lower bound must be above 0"),
        ((B, "b none factor 3 0 2 g"), "line 10: .*outside its bounds"),
        ((B, "b none factor 1 1 1 g"), "line 10: .*no room"),
        ((B, "b none factor one 0 2 g"), "line 10: PARVAL1 is 'one'"),
        ((B, "b tied factor 1 0 2 g"), "line 10: .*tied to nothing"),
        ((B, A), "line 10: .*second time"),
        (("0.4 1 near", "0.4 1 less_than"), "line 15: .*group less_than means an inequality"),
        (("0.4 1 near", "0.4 -1 near"), "line 15: the weight is negative"),
        (("groups\nnear", "groups\nnear noise.cov"), "line 12: a covariance file"),
        (("++par_sigma_range(16)", "++obscov(o.cov)"), "line 24: the option obscov"),
        (("++par_sigma_range(16)", "++parcov = p.cov"), "line 24: an option must have the form"),
        (("in.tpl in.txt", "in.tpl ..\\in.txt"), "line 21: .*outside"),
        (("in.tpl in.txt", "on.tpl in.txt"), "line 21: the file 'on.tpl' cannot be read"),
        (("  b  ", "  c  "), r"in\.tpl, line 2: 'c' is not a parameter"),
        (("  b  ", "  a  "), "line 10: the parameter b is in no template"),
        (("~           b           ~", "~b~"), r"in\.tpl, line 2: .*3 characters"),
        (("!again!", "!dum!"), "line 17: the observation again is in no instruction"),
        (("!again!", "!again! !z!"), r"more\.ins, line 2: z is not an observation"),
        (prior_information("p 1 * log(a) = 1 1 g"), "line 25: write log"),
        (prior_information("p 1 * c = 1 1 g"), "line 25: c is not an adjustable"),
        (prior_information("p a + b = 1 1 g"), "line 25: the equation must have the form"),
    ],
)
def test_a_fault_is_refused_at_its_line(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        Case(write_case(tmp_path, change))


def test_coarse_rounding_is_mentioned_even_in_a_wide_space(tmp_path):
    assert "Rounding" not in str(Assumptions(Case(write_case(tmp_path)), None, is_by_group=False))
    case = Case(
        write_case(tmp_path, (B, "b none r 0 -9 9 g 1 1e7"), ("           b           ", "b      "))
    )
    assert "few digits of b." in str(Assumptions(case, None, is_by_group=False))


COVARIANCE = "3 3 1\n4 0 1\n0 9 0\n1 0\n2\n* row and column names\nB\nother\na\n"


def test_a_covariance_goes_by_name(tmp_path):
    option = "++par_sigma_range(16)", "++parcov(p.cov)"
    case = Case(write_case(tmp_path, option, files={"p.cov": COVARIANCE}))
    frame = pd.DataFrame([[1, 4], [2, 1]], ["B", "A"], ["a", "b"])
    for parcov in None, "p.cov", tmp_path / "p.cov", frame:
        assert Assumptions(case, parcov, is_by_group=False).covariance.tolist() == [[2, 1], [1, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("START STANDARD_DEVIATION\n", r"line 1: .*\.unc"),
        (COVARIANCE.replace("\na\n", "\nc\n"), "lacks the adjustable parameters a"),
        (COVARIANCE.replace("\n2\n", "\n"), "8 elements"),
        (COVARIANCE.replace("\n2\n", "\n0.1\n"), "positive definite"),
    ],
)
def test_a_bad_covariance_is_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        Assumptions(Case(write_case(tmp_path, files={"p.cov": text})), "p.cov", is_by_group=False)


@settings(seeded, max_examples=200)
@given(st.data())
def test_a_damaged_case_is_read_or_refused_with_a_line(folder, damaged, is_located, data):
    classic = {"case.pst": CONTROL.replace(*prior_information("p 1 * a + 2 * b = 1 1 g"))}
    files = data.draw(st.sampled_from([classic, EXTERNAL]))
    name = data.draw(st.sampled_from(sorted(files)))
    try:
        case = Case(write_case(folder, files=files | {name: data.draw(damaged(files[name]))}))
        assumed = Assumptions(case, None, is_by_group=False)
    except ValueError as error:
        assert is_located(error), error  # noqa: PT017
    else:
        assert np.all(case.parameters.lower < case.parameters.upper)
        assert np.all(np.r_[assumed.noise_sd, assumed.covariance] > 0)
