import pytest

from rlkernel.types import content_hash


@pytest.mark.parametrize("saved", ["x = 1\ny = 2", "\ufeffx = 1\r\ny = 2\r\n", " \n\t\r\n\nx = 1\ny = 2 \n\n"])
def test_a_source_has_one_hash_however_it_is_saved(saved):
    assert content_hash(saved) == content_hash("x = 1\ny = 2\n")


@pytest.mark.parametrize("broken", [" x = 1", "\n\tx = 1", "\ufeff  x = 1"])
def test_an_indented_first_line_is_another_source(broken):
    assert content_hash(broken) != content_hash("x = 1")
