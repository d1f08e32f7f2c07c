import codecs

import pytest

from rlkernel.errors import UsageError
from rlkernel.grading.config import MAX_SOURCE_BYTES
from rlkernel.problems import ProblemsConfig, load_problems, read_source

SOURCE = 'class Model:\n    """Größe"""\n'


def load(root, files=(), name="folder", **keys):
    for path, text in dict(files).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text, encoding="utf-8")
    return load_problems(ProblemsConfig(name=name, path=str(root), **keys), "cpp")


def ids(problems):
    return [problem.id for problem in problems]


@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, prefix, newline):
    (tmp_path / "p.py").write_bytes(prefix + SOURCE.replace("\n", newline).encode())
    assert read_source(tmp_path / "p.py") == SOURCE


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (SOURCE.encode("utf-16"), "not UTF-8"), (b"#" * (MAX_SOURCE_BYTES + 1), "over the limit")],
    ids=["missing", "utf-16", "huge"],
)
def test_an_unreadable_file_is_named(tmp_path, data, cause):
    if data:
        (tmp_path / "p.py").write_bytes(data)
    with pytest.raises(UsageError, match=rf"p\.py.*{cause}"):
        read_source(tmp_path / "p.py")


def test_a_folder_gives_its_problems_in_natural_order(tmp_path, caplog):
    problems = dict.fromkeys(["10_b.py", "2_a.PY", "more/c.py"], SOURCE) | {"broken.py": "class (:"}
    others = {"util.py": "x = 1", "solution.py": "class ModelNew: ...", "__init__.py": "", "notes.txt": SOURCE}
    hidden = dict.fromkeys(["._2_a.py", ".ipynb_checkpoints/d.py", "env/lib/e.py", "env/pyvenv.cfg"], SOURCE)
    assert ids(load(tmp_path, problems | others | hidden)) == ["2_a", "10_b", "broken", "more/c"]
    assert sorted(record.args[0] for record in caplog.records) == ["solution.py", "util.py"]
    assert ids(load(tmp_path, ids=[10, "MORE/c.py"])) == ["10_b", "more/c"]
    assert ids(load(tmp_path, limit=1)) == ids(load(tmp_path / "2_a.PY")) == ["2_a"]


def test_a_problem_is_never_executed(tmp_path):
    assert ids(load(tmp_path, {"p.py": SOURCE + "raise SystemExit"})) == ["p"]


def test_a_folder_without_problems_is_refused(tmp_path):
    with pytest.raises(UsageError, match="has no problems"):
        load(tmp_path, {"util.py": "x = 1"})
    with pytest.raises(UsageError, match="there is no folder"):
        load(tmp_path / "absent")


@pytest.fixture
def repository(tmp_path):
    names = ["level1/2_Two", "level1/10_Ten", "level1/19_ReLU", "level2/2_Fused", "level1/helper", "changelog/1_x"]
    load(tmp_path, {f"KernelBench/{name}.py": f"{SOURCE}# {name}" for name in names})
    return tmp_path


@pytest.mark.parametrize(
    ("folder", "keys", "expected"),
    [
        ("", {}, ["L1/2_Two", "L1/10_Ten", "L1/19_ReLU"]),
        ("KernelBench", {"level": "1-2", "ids": 2}, ["L1/2_Two", "L2/2_Fused"]),
        ("KernelBench/level2", {}, ["L2/2_Fused"]),
        ("", {"ids": ["l2/2", "5-15"]}, ["L1/10_Ten", "L2/2_Fused"]),
        ("", {"ids": "19_relu.py"}, ["L1/19_ReLU"]),
    ],
)
def test_a_copy_of_kernelbench_by_level_and_id(repository, folder, keys, expected):
    problems = load(repository / folder, name="kernelbench", **keys)
    assert ids(problems) == expected
    assert all(problem.source.endswith(f"# level{problem.level}{problem.id[2:]}") for problem in problems)
    assert all(str(repository) not in problem.origin for problem in problems)


@pytest.mark.parametrize(
    ("folder", "keys", "cause"),
    [
        ("", {"level": 3}, "has no level 3"),
        ("", {"ids": 11}, "no problem 'L1/11'"),
        ("", {"revision": "main"}, "revision is for the Hub"),
        ("KernelBench/changelog", {}, "not a copy of KernelBench"),
    ],
)
def test_kernelbench_errors(repository, folder, keys, cause):
    with pytest.raises(UsageError, match=cause):
        load(repository / folder, name="kernelbench", **keys)
