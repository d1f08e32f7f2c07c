from hypothesis import given, settings
from hypothesis import strategies as st

from rlkernel.grading.build.diagnostics import describe, parse_errors, spill_notes

FILES = {"cuda.cu": "one\n  two();\nthree", "main.cpp": "first\nsecond"}


def described(output):
    return describe(parse_errors(output, FILES), output, FILES)


def test_nvcc_errors_come_with_their_lines_and_without_warnings():
    output = (
        'cuda.cu(1): warning #177-D: variable "error" was declared but never referenced\n  one\n  ^\n\n'
        'cuda.cu(2): error: identifier "two" is undefined\n    printf("error: ");\n    ^\n\n'
        '1 error detected in the compilation of "cuda.cu".\n'
    )
    assert described(output) == 'cuda.cu:2: error: identifier "two" is undefined\n    two();'


def test_an_error_inside_a_header_is_shown_where_the_kernel_caused_it():
    output = (
        "In file included from main.cpp:1:\n/home/me/include/a.h: In instantiation of 'void f()':\n"
        "main.cpp:2:5:   required from here\n"
        "/home/me/include/a.h:9:3: error: no \u2018at::slim::Tensor\u2019 in /home/me/include/b.h\n    9 | f();\n"
    )
    assert described(output) == "main.cpp:2: error: no 'at::Tensor' in b.h\n    second"


def test_the_assembler_and_the_linker():
    assembler = "ptxas error   : Entry function '_Z1fv' uses too much shared data (0x10000 bytes, 0xc000 max)\n"
    assert described(assembler).startswith("error: Entry function '_Z1fv' uses too much shared data")
    linker = (
        "/usr/bin/ld: .1.o: in function `f()':\n"
        "cuda.cpp:(.text+0x0): multiple definition of `f()'; .0.o:main.cpp:(.text+0x0): first defined here\n"
        "collect2: error: ld returned 1 exit status\n"
    )
    assert described(linker) == "error: multiple definition of `f()'"


def test_only_kernels_that_spill_get_a_note():
    entry = "ptxas info    : Function properties for {}\n"
    entry += "    8 bytes stack frame, {} bytes spill stores, 4 bytes spill loads\n"
    output = entry.format("_Z4tidyPf", 0) + entry.format("_ZN2ns5hoardILi4EEEvPf", 96)
    assert spill_notes(output) == ("hoard spills registers: 96 bytes of stores and 4 bytes of loads.",)


PIECES = st.sampled_from(
    ["cuda.cu(2)", "main.cpp:0:1", ": error: ", ": note: ", "\n", "x" * 3000, "/a/b/", " ", "9" * 20]
)


@settings(derandomize=True, deadline=None)
@given(st.lists(PIECES | st.text(max_size=5), max_size=60))
def test_any_output_gives_a_short_description(pieces):
    assert 0 < len(described("".join(pieces))) < 2000
