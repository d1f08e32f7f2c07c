import inspect

import pytest
from pydantic import ValidationError
from torch.utils import cpp_extension

from rlkernel.grading.build.intercept import intercept
from rlkernel.grading.build.types import BuildSpec


@pytest.mark.parametrize("name", ["load_inline", "load"])
def test_signatures_are_pytorchs(monkeypatch, name):
    def parameters():
        return [(p.name, p.default) for p in inspect.signature(getattr(cpp_extension, name)).parameters.values()]

    stock = parameters()
    for replaced in ("load_inline", "load"):
        monkeypatch.setattr(cpp_extension, replaced, getattr(cpp_extension, replaced))
    intercept(print)
    assert getattr(cpp_extension, name).__module__ == intercept.__module__
    assert parameters() == stock


@pytest.mark.parametrize(
    "options",
    [
        {"functions": ["f", "g"], "cuda_sources": "int b;"},
        {"functions": {"f": "doc"}, "with_pytorch_error_handling": False, "cuda_sources": ["int b;", "int c;"]},
        {"no_implicit_headers": True},
    ],
)
def test_sources_are_those_that_pytorch_writes(specify, monkeypatch, tmp_path, options):
    spec = specify("int a;", **options)
    monkeypatch.setattr(cpp_extension, "_jit_compile", lambda *args, **kwargs: None)
    cpp_extension.load_inline("example", "int a;", build_directory=str(tmp_path), **options)
    assert spec.sources == {file.name: file.read_text() for file in tmp_path.iterdir()}


def test_flags_are_split_as_by_a_shell(specify):
    spec = specify("", extra_cflags=["", "-O3 -march=native", "-DTEXT='a b'"], extra_ldflags=[""])
    assert (spec.cflags, spec.ldflags) == (("-O3", "-march=native", "-DTEXT=a b"), ())


def test_a_spec_does_not_depend_on_the_scratch_folder(specify, tmp_path, monkeypatch):
    digests = set()
    for folder in (tmp_path / "one", tmp_path / "two"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        (folder / "mine.h").write_text("int a;")
        for options in ({"extra_include_paths": [str(folder)]}, {"extra_cflags": ["-I", str(folder)]}):
            spec = specify("#include <mine.h>", **options)
            assert spec.headers == {"mine.h": "int a;"}
            digests.add(spec.digest)
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"functions": ("f",)}, ValueError),
        ({"cuda_sources": ("int b;",)}, TypeError),
        ({"name": "my-kernel"}, ValueError),
        ({"build_directory": "/no/such/folder"}, FileNotFoundError),
        ({"extra_flags": []}, TypeError),
    ],
)
def test_refuses_what_pytorch_refuses(specify, options, error):
    with pytest.raises(error):
        specify("int a;", **options)


@pytest.mark.parametrize("name", ["../a.cpp", "/a.cpp", "a/../../b.h", "-o.cpp", ".slim0/a.h", "a.cpp\n", ""])
def test_file_names_stay_inside_the_build_folder(name):
    with pytest.raises(ValidationError):
        BuildSpec(sources={name: ""})
