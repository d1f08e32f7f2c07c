import ast
import random
import re
import textwrap
from itertools import islice

import pytest

from rlkernel.problems import ProblemsConfig, load_problems
from rlkernel.problems.generator import generate
from rlkernel.problems.structure import fingerprint


def problem(forward, init="pass", arguments="x", before=""):
    return (
        f"import torch\nimport torch.nn as nn\nimport torch.nn.functional as F\n{before}\n"
        f"class Model(nn.Module):\n    def __init__(self, n):\n{textwrap.indent(init, ' ' * 8)}\n"
        f"    def forward(self, {arguments}):\n{textwrap.indent(forward, ' ' * 8)}\n"
    )


LINEAR = "self.fc = nn.Linear(n, n)"
ORIGINAL = problem("x = self.fc(x)\nx = torch.relu(x)\nreturn x * 2", LINEAR)
BLOCK = """class Block(nn.Module):
    def __init__(self, n):
        self.inner = nn.Linear(n, n)
    def forward(self, t):
        return self.inner(t).relu()"""


@pytest.mark.parametrize(
    "copy",
    [
        problem("'''Words.'''\nreturn 0.5 * F.relu(self.dense(v))  # more", "self.dense = nn.Linear(8, 3)", "v"),
        problem(
            "return self.net(x).mul(self.k)", "self.k = n\nself.net = nn.Sequential(nn.Linear(n, n), nn.ReLU(True))"
        ),
        problem("y = self.fc(x)\ny.relu_()\ny *= 3\nreturn y.contiguous()", LINEAR),
        problem("unused = x.sum()\nrows, _ = x.shape\nreturn self.fc(x).relu() * rows", LINEAR),
        problem("return F.linear(x, self.w).relu() * 2", "self.w = nn.Parameter(torch.randn(n, n))"),
        problem(
            "return finish(self.fc(x))", LINEAR, before="from torch import relu as r\ndef finish(t): return r(t) * 2"
        ),
        problem("return self.block(x) * 2", "self.block = Block(n)", before=BLOCK),
        problem("for f in self.fs:\n    x = f(x)\nreturn x * 2", "self.fs = [nn.Linear(n, n), nn.ReLU()]"),
        "\ufeff" + ORIGINAL.replace("\n", "\r\n\r\n"),
    ],
)
def test_another_spelling_is_the_same_problem(copy):
    assert fingerprint(copy) == fingerprint(ORIGINAL)


def test_other_operators_order_or_wiring_make_another_problem():
    forwards = [
        *("self.fc(x).relu() * 2", "self.fc(x).tanh() * 2", "self.fc(x.relu()) * 2", "self.fc(x).relu() * x"),
        *("self.fc(x).relu() - 2", "2 - self.fc(x).relu()", "self.fc(x).relu()", "(self.fc(x).relu(), x)"),
    ]
    assert len({fingerprint(problem(f"return {forward}", LINEAR)) for forward in forwards}) == len(forwards)


def test_fingerprints_are_frozen():
    assert fingerprint(ORIGINAL) == "2265d8397c3bb4f1"


@pytest.mark.parametrize("seed", range(3))
def test_renaming_and_resizing_change_nothing(seed):
    draw = random.Random(seed)
    for original in [*load_problems(ProblemsConfig(), "cuda"), *islice(generate("cuda", "train", seed), 40)]:
        tree = ast.parse(original.source)
        own = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
        own |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in own:
                node.id += "_renamed"
            elif isinstance(node, ast.arg):
                node.arg += "_renamed"
            elif isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value:
                node.value *= draw.randint(2, 9)
        copy = re.sub(r"self_renamed\.(\w+)", r"self_renamed.my_\1", ast.unparse(tree))
        assert fingerprint(copy) == fingerprint(original.source), original.id


def test_a_problem_is_never_run(tmp_path):
    fingerprint(f"open({str(tmp_path / 'ran')!r}, 'w')\n{ORIGINAL}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "source",
    [
        "",
        "class Model(:",
        "\0\ud800",
        "x = " + "-" * 100_000 + "1",
        problem("return self.forward(x)"),
        problem("a = [x]\na.append(a)\nreturn a"),
        problem("a = [x, x]\n" + "a = [a, a]\n" * 60 + "return a"),
    ],
    ids=lambda source: str(len(source)),
)
def test_what_cannot_be_followed_matches_only_itself(source):
    assert re.fullmatch("[0-9a-f]{16}", fingerprint(source))
    assert fingerprint(source) != fingerprint(source + "\n# another")


def test_damaged_sources_never_raise():
    draw = random.Random(0)
    sources = [problem.source for problem in load_problems(ProblemsConfig(), "cpp")]
    for _ in range(500):
        pieces = re.split(r"(\w+)", draw.choice(sources))
        for _ in range(4):
            pieces[draw.randrange(1, len(pieces), 2)] = draw.choice(pieces[1::2])
        assert len(fingerprint("".join(pieces))) == 16
