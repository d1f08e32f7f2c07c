import pytest

from rlkernel.cli.main import main


@pytest.fixture(scope="module")  # no longer: while Playwright runs, no async test can
def browser():
    pytest.importorskip("playwright", reason="needs playwright, from the dev extra")
    from tests.report.html.browser import CHROMIUM, open_browser

    if CHROMIUM is None:
        pytest.skip("needs chromium on PATH")
    with open_browser() as opened:
        yield opened


@pytest.fixture
def open_report(browser):
    """Writes a report and opens it offline. Any error, dialog or request but the file's own fails the test."""
    from tests.report.html.browser import settle

    faults, pages = [], []

    def open_(run_dir, *overrides, fragment="", width=1280, scheme="light"):
        run_dirs = run_dir if isinstance(run_dir, list) else [run_dir]
        assert main(["report", f"run_dir=[{','.join(map(str, run_dirs))}]", *overrides]) == 0
        url = (run_dirs[0] / "report.html").as_uri()
        page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme, offline=True)
        pages.append(page)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url + fragment)
        settle(page)
        return page

    yield open_
    for page in pages:
        page.close()
    assert faults == []
