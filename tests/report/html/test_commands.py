"""The report of what `collect` and `evaluate` really write, with a scripted model and a scripted grader."""

# ruff: noqa: RUF001 (the page has real multiplication signs)

import json

import pytest

from rlkernel.cli.main import main
from tests.fake_openai import FakeOpenAI
from tests.scripted import ScriptedGrader, by_content, kernel, problem


@pytest.fixture(scope="module", autouse=True)  # before Playwright, beside which no event loop can start
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    for name, outcomes in {"a": [3, "wrong"], "b": [0.5, 1.2]}.items():
        (folder / "problems").mkdir(exist_ok=True)
        (folder / f"problems/{name}.py").write_text(problem(name).source)
        (folder / "kernels" / name).mkdir(parents=True)
        for outcome in outcomes:
            (folder / f"kernels/{name}/{outcome}.py").write_text(kernel(outcome))
    with FakeOpenAI(lambda request: by_content(request["messages"])) as model, ScriptedGrader().served() as url:
        shared = ["problems=folder", f"problems.path={folder / 'problems'}", f"grader.url={url}"]
        policy = ["policy=openai", f"policy.base_url={model.url}", "policy.model=scripted", *model.price_overrides]
        search = ["search.rounds=3", "search.ideas=2", "search.variants=2"]
        assert main(["collect", f"run_dir={folder / 'search'}", *shared, *policy, *search]) == 0
        assert main(["evaluate", f"run_dir={folder / 'written'}", *shared, f"kernels={folder / 'kernels'}"]) == 0
    return folder


def test_a_collection_agrees_with_its_status(open_report, folder, capsys):
    assert main(["status", f"run_dir={folder / 'search'}", "output=json"]) == 0
    status = json.loads(capsys.readouterr().out)
    page = open_report(folder / "search")
    *_, attempts, cost = page.locator(".tile .value").all_text_contents()
    assert int(attempts) == status["attempts"] == 24
    assert float(cost.removeprefix("$")) == pytest.approx(status["cost_usd"], rel=0.05)
    assert page.locator(".tree .chip").count() == 12
    assert page.locator(".chip.winning").last.get_attribute("data-id") == status["problems"][0]["best"]["id"]


def test_an_evaluation_agrees_with_its_metrics_beside_a_search(open_report, folder):
    fast_1 = json.loads((folder / "written/metrics.json").read_text())["overall"]["ours"]["fast_1"]
    assert fast_1["value"] == 0.5
    page = open_report([folder / "written", folder / "search"])
    cells = page.locator("#metrics tr", has=page.get_by_text("fast_1", exact=True)).locator("td")
    assert cells.nth(1).text_content() == f"50%{fast_1['low']:.0%} to {fast_1['high']:.0%}"
    assert cells.nth(2).text_content().startswith("100%")
    assert "search: Each problem counts once" in page.inner_text("#scores")
    page.get_by_role("button", name="KernelBench's check", exact=True).click()
    assert cells.nth(1).text_content().startswith("0%")  # the scripted grader never passes it
    page.click("#problems a:text('3.00×')")
    page.click("#problem .lead a")
    assert page.text_content("dialog .code pre") == kernel(3)


def test_a_check_that_a_run_lacks_is_not_measured(open_report, folder, old_example):
    page = open_report([old_example, folder / "written"])
    correct = page.locator("#metrics tr", has=page.get_by_text("correct", exact=True)).locator("td b")
    page.get_by_role("button", name="KernelBench's check", exact=True).click()
    assert correct.all_text_contents() == ["86%", "0%"]
    page.get_by_role("button", name="KernelBench's check at 1e-2").click()
    assert correct.all_text_contents() == ["0%"] and "Not measured: example" in page.inner_text("#scores")
