"""Instructions find each number wherever it was put, and otherwise say where they stopped."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_gphmc.pest.instructions import Instructions, observation_names

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def read(folder, instructions, output, first="pif ~\n", **options):
    (folder / "o.ins").write_text(first + instructions, "utf-8")
    (folder / "o.txt").write_bytes(output.encode("latin-1"))
    file = Instructions(folder / "o.ins", **options)
    return dict(zip(observation_names([file]), file.read(folder / "o.txt"), strict=True))


@pytest.mark.parametrize(
    ("instructions", "output", "values"),
    [
        ("L2 !A! !dum! !b!", "x\r\n1.5D+02 word 0.4403-116\r\n", {"a": 150, "b": 0.4403e-116}),
        ("l1 [a]1:3 [b]4:7", "1.5-2.5", {"a": 1.5, "b": -2.5}),
        ("l1 (a)5:5 !b!", "1 23456 7", {"a": 23456, "b": 7}),
        ("l1 w w !a!", " one 2", {"a": 2}),
        ("l1 w !a! w !b!", "one,2,3", {"a": 2, "b": 3}),
        ("l1 t2 !a!", "12 34", {"a": 34}),
        ("l1 t4 !a!", "12 34", {"a": 34}),
        ("~T~ ~=~ !a! ~%~", "T is\n\xb5\x0c= 1\nT = 5%", {"a": 5}),
        ("l2 [a]4:5", "1%\r2%\n\xc2\xb5 123", {"a": 12}),
        ("~µ~ !a!", "\xc2\xb5 1", {"a": 1}),
        ("~T~\n~T~ !a!", "T 1 T 2\nT 3", {"a": 3}),
        ("l1 !a! ~-~ !b!", "-1-2", {"a": -1, "b": 2}),
        ("l1 !a!\n& !b!", "1 2", {"a": 1, "b": 2}),
        ("l1 ~,~ !dum! ~,~ !a!", "0,,2", {"a": 2}),
    ],
)
def test_each_kind_of_item(folder, instructions, output, values):
    assert read(folder, instructions, output) == values


def test_further_delimiters(folder):
    assert read(folder, "l1 !a! !b!", "1;2", delimiters=";") == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("instructions", "output", "message"),
    [
        ("l1 !a!", "*****", r"line 2: a is '\*+', and not a number, at line 1 of o.txt"),
        ("l1 !a!", "1_000", "not a number"),
        ("l1 [a]5:9", "1", "not a number"),
        ("l1 ~,~ !a! ~,~", "0,,2,3", "field of a is empty"),
        ("l1 ~,~ !a!", "0,,2", "field of a is empty"),
        ("l1\nl1 !a!", "1\n", "line 3: the file ends too soon"),
        ("l1 !a! ~x~", "1\nx", "'x' is missing"),
        ("~x~ !a!", "1", "'x' reached the end of o.txt"),
        ("!a!", "1", "must begin with a marker"),
        ("l1 ~x !a!", "1", "no partner"),
        ("l0", "1", "must begin at 1"),
        ("l1 !a! !A!", "1 2", "a is read a second time"),
        ("l1 a", "1", "'a' is not an instruction"),
    ],
)
def test_a_fault_is_named(folder, instructions, output, message):
    with pytest.raises(ValueError, match=message):
        read(folder, instructions, output)


fields = st.tuples(
    st.floats(-1e30, 1e30),
    st.sampled_from(["free", "fixed", "semi-fixed", "marker", "blanks", "tab"]),
    st.integers(1, 4),
)


@seeded
@given(st.lists(st.tuples(st.integers(1, 3), st.lists(fields, min_size=1, max_size=5)), max_size=5))
def test_numbers_are_read_back_from_any_layout(folder, lines):
    expected, instructions, output = {}, "", ""
    for n_down, row in lines:
        text = ""
        instructions += f"l{n_down}"
        for value, kind, gap in row:
            name = f"o{len(expected)}"
            expected[name] = value
            text += " " * gap + {"marker": "h=", "blanks": "h ", "tab": "h "}.get(kind, "")
            first = len(text) + 1
            text += repr(value).replace("e", "D")
            instructions += {
                "free": f" !{name}!",
                "fixed": f" [{name}]{first}:{len(text)}",
                "semi-fixed": f" ({name}){first + 1}:{first + 1}",
                "marker": f" ~=~ !{name}!",
                "blanks": f" w w !{name}!",
                "tab": f" t{first - 1} !{name}!",
            }[kind]
        instructions += "\n"
        output += "9 9\n" * (n_down - 1) + text + "\n"
    assert read(folder, instructions, output) == expected


@seeded
@given(st.data())
def test_damaged_files_are_read_or_refused_with_a_line(folder, damaged, is_located, data):
    texts = [
        "pif ~\n~T~ ~=~ !a! ~%~\nl1 w [b]3:5 (c)7:8\n& t9 !dum! !d!\n",
        "T = 5%\nx 1.5 22  y 3\n",
    ]
    which = data.draw(st.integers(0, 1))
    texts[which] = data.draw(damaged(texts[which]))
    try:
        values = read(folder, *texts, first="")
    except ValueError as error:
        assert is_located(error)  # noqa: PT017
    else:
        assert all(isinstance(value, float) for value in values.values())
