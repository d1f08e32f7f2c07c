// Scores with the fast_p curve, and several runs side by side.

const CURVE_LIMITS = [2, 4, 10];

const setting = (run) => `${run.station?.hardware ?? "no card yet"}: ${rulesText(run.rules)}`;
const comparable = (a, b) => setting(a) === setting(b) && a.station?.grader_version === b.station?.grader_version;
const runLabel = (run) => [swatch(run.colour), run.name];

/** The part of a curve up to `max`. */
const curveTo = (curve, max) => curve.filter(([p]) => p <= max);

function curvePanel(runs) {
  const fastest = most(runs.map((run) => run.scores.curve.at(-1)[0]));
  const limits = [...CURVE_LIMITS.filter((limit) => limit < fastest), Math.max(2, 1.04 * fastest)];
  const [plot, choices] = [h("div"), h("div.more")];
  const draw = (max) => {
    const xAxis = { max, tick: (p) => `${p}×`, title: "p, the speedup to beat" };
    const marks = (x, y) => [
      svg("line.level", { x1: x(1), x2: x(1), y1: y(0), y2: y(1) }),
      runs.map(({ name, colour, scores }) =>
        svg("path.line", { d: steps(curveTo(scores.curve, max), max, x, y), style: { color: colour } }, svg("title", name)),
      ),
    ];
    replace(plot, chart("The fast_p curve", xAxis, { max: 1, tick: percent }, marks));
    const choice = (limit) => button(".quiet", () => draw(limit), { "aria-pressed": `${limit === max}` }, limit < fastest ? `to ${limit}×` : "all");
    replace(choices, limits.length > 1 && limits.map(choice));
  };
  draw(limits[Math.min(1, limits.length - 1)]);
  return panel("The fast_p curve", plot, runs.length > 1 && legend(runs.map((run) => [run.name, run.colour])), choices);
}

function estimate(name, found) {
  const format = name === "geomean_speedup" ? times : percent;
  return [format(found?.value), found?.low != null && h("small", `${format(found.low)} to ${format(found.high)}`)];
}

/** A row is `[title, cell(run)]`. */
function byRun(runs, rows, classes) {
  const columns = runs.map((run) => ({ title: runLabel(run), classes, cell: ([, cell]) => cell(run) }));
  return table([{ title: "", classes: ".label", cell: ([title]) => title }, ...columns], rows, { pageSize: 40 });
}

function scoresSection(runs) {
  if (!runs.some((run) => run.problems.length)) return null;
  const names = new Set(runs.flatMap((run) => Object.keys(run.scores.metrics)));
  const title = (name) => (name === "geomean_speedup" ? "speedup, geometric mean" : name);
  const rows = [...names].map((name) => [title(name), (run) => estimate(name, run.scores.metrics[name])]);
  const bases = Map.groupBy(runs, (run) => run.scores.basis);
  return section(
    "scores",
    "Scores",
    h("div.pair", curvePanel(runs), h("div.panel", byRun(runs, rows, ".number"))),
    note(
      "fast_p is the share of problems with a correct kernel over p times as fast as the baseline, and failures count against it. ",
      [...bases].map(([basis, some]) => `It counts ${basis}${bases.size > 1 ? ` for ${some.map((run) => run.name).join(", ")}` : ""}. `),
    ),
  );
}

function comparisonView() {
  const { runs } = report;
  const problems = [...new Map(runs.flatMap((run) => [...run.byHash])).values()];
  const shared = problems.filter(({ hash }) => runs.every((run) => run.byHash.has(hash))).length;
  const facts = [
    ["Model", (run) => modelNames(run) || "–"],
    ["Graded on", setting],
    ["Problems with a working kernel", (run) => `${count(solvedCount(run))} of ${count(run.problems.length)}`],
    ["Attempts", (run) => count(gradedCount(run))],
    ["Cost", (run) => cost(run.spent)],
  ];
  const bestColumn = (run) => ({
    title: runLabel(run),
    classes: ".number",
    sort: ({ hash }) => run.byHash.get(hash)?.best ?? 0,
    cell: ({ hash }) => {
      const problem = run.byHash.get(hash);
      if (!problem) return h("span.note", "not tried");
      const leads = problem.best === most(runs.map((other) => other.byHash.get(hash)?.best ?? 0));
      return h(leads ? "a.leads" : "a", { href: address(run, problem) }, problem.best ? times(problem.best) : "none");
    },
  });
  const columns = [{ title: "Problem", classes: ".name", cell: (problem) => problem.id }, ...runs.map(bestColumn)];
  return [
    h("h1", "Side by side"),
    runs.some((run) => !comparable(run, runs[0])) &&
      notice("These were graded under different rules, on different cards or by different graders, so their speedups do not compare."),
    shared < problems.length &&
      notice(`They share only ${count(shared)} of ${plural(problems.length, "problem")}, and each is scored on its own.`),
    runs.map((run) => caveats(run).length > 0 && notice(h("b", run.name), ". ", caveats(run).join(" "))),
    h("div.panel", { id: "facts" }, byRun(runs, facts, ".prose")),
    scoresSection(runs),
    section("problems", "Best speedup by problem", h("div.panel", table(columns, problems, { pageSize: 25, search: (p) => p.id }))),
  ];
}
