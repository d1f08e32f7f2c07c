import pytest

from rlkernel.data.journal import read_journal
from rlkernel.errors import UsageError
from rlkernel.grading.config import GRADER_VERSION
from rlkernel.grading.languages import LANGUAGES
from rlkernel.search.config import SearchConfig
from rlkernel.search.prompts import Prompter, Target, one_shot_messages, templates_digest
from rlkernel.search.replies import extract_kernel
from rlkernel.types import Rules, SizeRange, Status, Vetting
from tests.scripted import ScriptedGrader, ScriptedPolicy, rows_of, search

ADD = """
import torch

class Model(torch.nn.Module):
    def forward(self, a, b):
        return a + b

def get_inputs():
    return [torch.randn(256, 1024), torch.randn(256, 1024)]

def get_init_inputs():
    return []
"""


def system(hardware="Some Card", architecture=None, threads=1, **rules):
    return Prompter().one_shot(ADD, Target(Rules(**rules), hardware, architecture, threads))[0]["content"]


@pytest.mark.parametrize("backend", ["cuda", "triton", "cpp"])
@pytest.mark.parametrize("precision", ["fp32", "relaxed", "fp16", "bf16"])
def test_a_prompt_states_the_hardware_and_the_track(backend, precision):
    text = system(backend=backend, precision=precision)
    assert "Some Card" in text and f"`{precision}`" in text
    assert ("load_inline" in text) == (backend != "triton")


def test_a_prompt_states_the_rules_in_force():
    assert "CUTLASS" in system(libraries=False) and "CUTLASS" not in system()
    assert "rejected" in system() and "rejected" not in system(require_kernel=False)
    assert "sm_90a" in system(architecture="sm_90") and "sm_90a" not in system(architecture="sm_80")
    assert "4 threads" in system(backend="cpp", threads=4)
    assert "torch.compile" in system(baseline="compile")


def vetted(rules=Rules(), **facts):  # noqa: B008
    vetting = Vetting(hardware="Some Card", precision=rules.precision, grader_version=GRADER_VERSION, **facts)
    return Prompter().one_shot(ADD, Target.vetted_as(rules, vetting))[0]["content"]


def test_a_prompt_fits_the_problem_and_names_no_allowance():
    plain, writing = vetted(uses_tf32=False), vetted(uses_tf32=True, writes=["cache"], mode="eval", remembers=True)
    assert "does not use TF32" in plain and "Do not change the inputs" in plain and "training mode" in plain
    assert all(words in writing for words in ("PyTorch uses TF32", "writes to `cache`", "eval mode", "keeps state"))
    assert "1e-" not in plain + writing and "Do not change the inputs" not in writing


def test_a_prompt_shows_the_workloads_and_how_to_give_gradients():
    ranges = {"n": SizeRange(least=8, greatest=64, multiple_of=8), "h": SizeRange(least=2, greatest=4, listed=[2, 4])}
    text = vetted(Rules(backward=True), workloads=[{"n": 8, "h": 2}, {"n": 64, "h": 4}], size_ranges=ranges)
    assert "`n` from 8 to 64 in multiples of 8, `h` in [2, 4]" in text and "(n=8, h=2), (n=64, h=4)" in text
    assert "torch.autograd.Function" in text and "torch.autograd.Function" not in vetted()


def test_a_problem_cannot_close_its_fence():
    user = Prompter().one_shot('"""\n```\n"""', Target(Rules()))[1]["content"]
    assert '````python\n"""\n```\n"""\n````' in user


@pytest.mark.parametrize("brief", [False, True])
async def test_the_one_shot_prompt_is_the_one_that_sampling_uses(tmp_path, brief):
    await search(tmp_path, ScriptedPolicy(), ScriptedGrader(), name="best_of_n", rounds=1, brief=brief)
    row = rows_of(tmp_path)[0]
    with read_journal(tmp_path) as journal:
        assert one_shot_messages(journal, row.problem_hash) == row.messages


@pytest.mark.parametrize("name", ["kernel.jinja", "parts/task.jinja", "advice.md", "grader_1/system.jinja"])
def test_the_digest_of_templates_follows_every_file_that_shapes_a_prompt(name, tmp_path):
    texts = {"kernel.jinja": '{% include "parts/task.jinja" %}\n', "parts/task.jinja": '{% include "advice.md" %}'}
    for path, text in (texts | {"advice.md": "Tile.", "grader_1/system.jinja": "Be brief."}).items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    before, text = templates_digest(tmp_path), (tmp_path / name).read_text()

    (tmp_path / "notes.txt").write_text("No template includes this.")
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert templates_digest(tmp_path) == before
    (tmp_path / name).write_text(text + " Or not.")
    assert templates_digest(tmp_path) != before


def test_a_missing_folder_does_not_pass_for_our_own_templates(tmp_path):
    with pytest.raises(UsageError, match="is not a folder"):
        templates_digest(tmp_path / "promts")


def test_the_users_templates_replace_ours_by_name(tmp_path):
    (tmp_path / "system.jinja").write_bytes("\ufeffBe quick\r\non {{ target.hardware }}.\r\n".encode())
    first, second = Prompter(SearchConfig(templates=tmp_path)).one_shot(ADD, Target(Rules(), "X"))
    assert first["content"] == "Be quick\non X." and ADD.strip() in second["content"]
    (tmp_path / "system.jinja").write_text("{{ hardwere }}")
    with pytest.raises(UsageError, match="hardwere"):
        Prompter(SearchConfig(templates=tmp_path)).one_shot(ADD, Target(Rules()))


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.gpu] if one.gpu else []) for name, one in LANGUAGES.items()]
)
async def test_the_example_obeys_the_strictest_rules(grader, backend):
    if LANGUAGES[backend].is_extra and not LANGUAGES[backend].is_installed():
        pytest.skip(f"needs {backend}")
    rules = Rules(backend=backend, libraries=False)
    example = extract_kernel(Prompter().one_shot(ADD, Target(rules))[1]["content"])
    verdict = await grader.grade(ADD, example, rules)
    assert verdict.status is Status.OK, verdict.feedback
