// Shows what the address names, and draws again only the parts that changed.

const view = document.getElementById("view");
const drawer = document.getElementById("attempt");
const shown = { run: null, problem: null, tree: null };

function showRun(run) {
  Object.assign(shown, { run, problem: null, tree: null });
  const tab = (other, ...label) => h("a", { href: address(other), "aria-current": other === run && "page" }, label);
  const tabs = [tab(undefined, "Side by side"), report.runs.map((other) => tab(other, swatch(other.colour), other.name))];
  replace(document.getElementById("tabs"), report.runs.length > 1 && tabs);
  replace(view, run ? runView(run) : comparisonView(), h("footer", note(`Written ${report.written_at} by rlkernel.`)));
  scrollTo(0, 0);
}

async function showProblem(run, problem, link, scroll) {
  const tree = await loadTree(problem);
  Object.assign(shown, { problem, tree });
  for (const row of view.querySelectorAll("tr[data-problem]")) row.ariaCurrent = row.dataset.problem === problem.hash;
  const element = replace(document.getElementById("problem"), problemView(run, problem, tree, link));
  if (scroll) element.scrollIntoView();
}

function showAttempt(attempt, link) {
  if (!attempt) return drawer.close();
  replace(drawer, h("article", button(".quiet.close", () => drawer.close(), "Close"), attemptView(attempt, link)));
  drawer.showModal();
  drawer.scrollTo(0, 0);
}

async function show() {
  view.ariaBusy = true;
  const { run, problem: named, attemptId } = currentPlace();
  if (run !== shown.run) showRun(run);
  const problem = named ?? shown.problem ?? run?.problems.find((one) => one.best) ?? run?.problems[0];
  const link = (attempt) => address(run, problem, attempt.id);
  if (problem && problem !== shown.problem) await showProblem(run, problem, link, Boolean(named));
  showAttempt(shown.tree?.attempts.get(attemptId), link);
  view.ariaBusy = false;
}

// One at a time, so that a tree that unpacks slowly cannot land on a later page.
let showing = Promise.resolve();
function follow() {
  showing = showing.then(show).catch((error) => {
    shown.run = null;
    replace(view, notice(`This report cannot be drawn: ${error}. It needs a browser from 2024 or later.`));
    reportError(error);
  });
}

addEventListener("hashchange", follow);
drawer.addEventListener("click", (event) => event.target === drawer && drawer.close());
drawer.addEventListener("close", () => {
  if (!drawer.open && currentPlace().attemptId) location.replace(address(shown.run, shown.problem));
});
document.getElementById("theme").addEventListener("click", () => {
  const { style } = document.documentElement;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
follow();
