import pytest

from rlkernel.grading.build.vocabulary import read_vocabulary

HEADER = r"""# 1 "header.h"
#define MACRO(argument) { unbalanced (
extern "C" { int in_c(int parameter); typedef void (*callback)(int); }
enum Colour { red };
enum class Scoped { blue };
namespace outer::inner { int hidden; const char* text = "}"; char quote = '"'; auto raw = R"x(})" )x"; }
namespace { int anonymous; }
template <typename T> T generic(enum Colour colour) { int local; }
using outer::inner::text;
"""


def test_only_global_names_are_unqualified():
    vocabulary = read_vocabulary(HEADER)
    assert {
        "MACRO",
        "in_c",
        "callback",
        "red",
        "Scoped",
        "outer",
        "anonymous",
        "generic",
        "text",
    } <= vocabulary.unqualified
    assert {
        "argument",
        "parameter",
        "blue",
        "inner",
        "hidden",
        "T",
        "local",
    } <= vocabulary.words - vocabulary.unqualified


@pytest.mark.parametrize("ending", ["using namespace outer;", "}", "struct Open {"])
def test_gives_up_when_it_cannot_tell(ending):
    assert read_vocabulary(HEADER + ending) is None
