"""A number fills its space with as many digits as fit, and all else is left as it is."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_gphmc.pest.templates import Space, Template, narrowest_spaces
from pymc_gphmc.pest.text import Line, number

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
floats = st.floats(-1e200, 1e200, allow_subnormal=False)


def space(width):
    return Space("k", width, Line("k.tpl", 2, ""))


def template(folder, text):
    (folder / "k.tpl").write_text(text, "utf-8")
    return Template(folder / "k.tpl")


@seeded
@given(floats, st.integers(8, 30))
def test_a_number_fits_has_a_point_and_is_no_worse_than_pythons(value, width):
    text = space(width).spell(value)
    assert len(text) <= width
    assert "." in text
    rivals = [f"{value:#.{n}{form}}" for n in range(18) for form in "ef"]
    errors = [abs(float(rival) - value) for rival in rivals if len(rival) <= width]
    assert abs(number(text) - value) <= min(errors) * (1 + 1e-9) + 2e-16 * abs(value)
    assert width < 25 or float(text) == value


@seeded
@given(st.floats(1, 50), st.floats(0.2, 5), st.sampled_from([0, 1e-9, 0.5, 1]), st.integers(4, 9))
def test_rounding_never_leaves_the_bounds(lower, extent, share, width):
    upper = lower + extent
    value = min(lower + share * extent, upper)
    assert lower <= float(space(width).spell(value, lower, upper)) <= upper


@pytest.mark.parametrize(
    ("value", "width", "text"),
    [
        (0.123456, 4, ".123"),
        (-0.5, 3, "-.5"),
        (1.25e-12, 7, "1.2e-12"),
        (12345.6, 6, "12346."),
        (7, 3, "7"),
    ],
)
def test_every_character_is_used(value, width, text):
    assert space(width).spell(value) == text


@pytest.mark.parametrize("value", [1e-12, -123456.0, float("inf"), float("nan")])
def test_a_number_that_cannot_fit_is_refused(value):
    with pytest.raises(ValueError, match=r"k\.tpl, line 2: .* 4 characters"):
        space(4).spell(value)


@seeded
@given(st.lists(st.tuples(st.text("ab 1.,\n\tµ", max_size=6), st.integers(6, 20)), min_size=1))
def test_the_text_around_the_spaces_keeps_its_place(folder, parts):
    body = "".join(f"{text}${'K'.center(width - 2)}$" for text, width in parts)
    parsed = template(folder, f"ptf $\n{body}")
    narrowest = narrowest_spaces([parsed])["k"]
    assert narrowest.width == min(width for _, width in parts)
    spelt = narrowest.spell(1 / 3)
    assert parsed.filled({"k": spelt}) == "".join(t + spelt.rjust(width) for t, width in parts)


@seeded
@given(st.data())
def test_a_damaged_template_is_read_or_refused_with_its_line(folder, damaged, is_located, data):
    text = data.draw(damaged("ptf ~\nk = ~ k   ~~  r  ~\n\n~k        ~ end\n"))
    try:
        parsed = template(folder, text)
    except ValueError as error:
        assert is_located(error)  # noqa: PT017
    else:
        filled = parsed.filled(dict.fromkeys(narrowest_spaces([parsed]), "1."))
        assert len(filled) == len(text.partition("\n")[2])
