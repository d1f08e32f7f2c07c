import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernel.cli.config import load_config
from rlkernel.errors import UsageError
from rlkernel.problems import ProblemsConfig
from rlkernel.problems.selection import natural_order, select
from rlkernel.types import Record

QUICK = settings(derandomize=True, database=None, deadline=None, max_examples=60)


class Config(Record):
    problems: ProblemsConfig = ProblemsConfig()


def typed(line):
    return load_config(Config, line.split()).problems


@QUICK
@given(st.sets(st.integers(0, 200), min_size=1), st.integers(0, 50), st.data())
def test_a_range_selects_the_numbers_in_it_in_order(numbers, length, data):
    ids = sorted((f"L{level}/{number}_x" for number in numbers for level in (1, 2)), key=natural_order)
    low = data.draw(st.sampled_from(sorted(numbers)))
    assert select(ids, [f"L2/{low}-{low + length}"]) == [f"L2/{n}_x" for n in sorted(numbers) if 0 <= n - low <= length]


@QUICK
@given(st.lists(st.text(), min_size=1, unique=True))
def test_an_id_selects_itself_alone(ids):
    assert select(sorted(ids, key=natural_order), ids[:1]) == ids[:1]


def test_a_mistyped_id_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean 'softmax'"):
        select(["matmul", "softmax"], ["sofmax"])


def test_keys_as_users_type_them():
    config = typed("problems=kernelbench problems.level=1-3 problems.ids=[1,19-25,L2/7]")
    assert (config.name, config.level, config.ids) == ("kernelbench", [1, 2, 3], ["1", "19-25", "L2/7"])
    assert typed("problems.ids=softmax,matmul").ids == ["softmax", "matmul"]
    assert typed("problems=headline").ids == ["headline"]
    assert typed("problems=folder problems.path=2026").path == "2026"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("problems=folder", "needs problems.path"),
        ("problems=hub", "needs problems.path"),
        ("problems=bundled problems.level=1", "problems.level needs problems=kernelbench"),
        ("problems=kernelbench problems.level=5", "levels from 1 to 4"),
        ("problems.ids=[]", "names nothing"),
    ],
)
def test_keys_that_do_not_fit_are_refused(line, cause):
    with pytest.raises(UsageError, match=cause):
        typed(line)
