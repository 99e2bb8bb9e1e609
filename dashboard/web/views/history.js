// One measurement along the commits, and the steps in its whole suite.

import { band, chart, grid, legend, line } from "charts.js";
import { commitAxis } from "commits.js";
import { devicesOf, index, loadPart } from "data.js";
import { heading, paragraph } from "dom.js";
import * as format from "format.js";
import { NO_RUNS } from "latest.js";
import { preferring, unique } from "lists.js";
import {
  BACKENDS,
  caseTitle,
  commitTitle,
  harnessTitle,
  PALETTE,
  SUITES,
  suiteTitle,
} from "names.js";
import { benchCommand, bisectCommand, diffAddress } from "reproduce.js";
import { ALL, link } from "state.js";
import { table } from "table.js";

const MOST_ROWS = 200;
const MOST_CHANGES = 12;
const UNITS = [
  ["s", 1e9],
  ["ms", 1e6],
  ["µs", 1e3],
  ["ns", 0],
];

function chooseGroup(state) {
  let groups = state.filter(index.histories, "device", "Device", devicesOf(index.histories));
  const values = (name, order) => preferring(order, unique(groups.map((group) => group[name])));
  groups = state.filter(groups, "backend", "Backend", values("backend", BACKENDS));
  groups = state.filter(groups, "suite", "Suite", values("suite", SUITES), { title: suiteTitle });
  const harnesses = values("harness", ["peers"]);
  return state.filter(groups, "harness", "Harness", harnesses, { title: harnessTitle })[0];
}

const seriesTitle = ({ case: name, cases }) =>
  name || `Geometric mean of ${format.plural(cases.length, "case")}`;
const settingTitle = (series) => series.setting || "Driver and compiler not recorded";

function sourceOf(group, series, i) {
  const run = index.runs[series.runs[i]];
  return {
    title: `${commitTitle(run)}: ${format.duration(series.median[i])}, ${seriesTitle(series)}`,
    run,
    command: benchCommand(run, series.cases, group.backend, group.harness),
  };
}

function timeChart(group, shown) {
  const { x, axis } = commitAxis(shown.flatMap((series) => series.runs));
  const [unit, least] = UNITS.find(([, size]) => shown[0].median[0] >= size);
  const scale = (times) => times.map((time) => time / (least || 1));
  const colour = (i) => PALETTE[i % PALETTE.length];
  const traces = shown.flatMap((series, s) => {
    const places = series.runs.map(x);
    const points = scale(series.median).map((y, i) => ({
      x: places[i],
      y,
      source: sourceOf(group, series, i),
    }));
    const size = points.length > 100 ? 3 : 8;
    // A lone run's band is given some width, or it would not show.
    const spread = (values) => (values.length > 1 ? values : [...values, ...values]);
    const across = places.length > 1 ? places : [places[0] - 0.1, places[0] + 0.1];
    return [
      ...band(across, spread(scale(series.low)), spread(scale(series.high)), colour(s)),
      line(points, colour(s), { size, width: size / 4 }),
    ];
  });
  const markers = shown.flatMap((series) =>
    series.steps.map(({ position, ratio }) => ({
      x: x(series.runs[position]),
      text: format.change(100 * (ratio - 1)),
      colour: PALETTE[ratio > 1 ? 4 : 2],
    })),
  );
  // The axis spans at least 20%, so that noise does not look like a cliff.
  const middle = scale(shown[0].median)[0];
  const y = { title: `Time, ${unit}`, include: [0.9 * middle, 1.1 * middle] };
  const entry = (series, s) => [
    `${settingTitle(series)}; ${format.plural(series.cases.length, "case")}`,
    colour(s),
  ];
  return [
    legend(shown.map(entry)),
    grid(
      chart(shown[0].case || "Geometric mean of the suite", traces, {
        x: axis,
        y,
        markers,
        height: 340,
      }),
    ),
  ];
}

function stepTable(state, all) {
  const steps = all
    .flatMap((series) =>
      series.steps.map((step) => ({ ...step, series, at: series.runs[step.position] })),
    )
    .sort((a, b) => b.at - a.at);
  if (steps.length === 0) {
    const rule = `A step needs ${index.shortestLevel} runs on each side; Compare needs only two runs.`;
    return [heading("Steps"), paragraph(`None is detected in this suite. ${rule}`)];
  }
  const pair = ({ series, position, at }) =>
    link({
      view: "compare",
      before: index.runs[series.runs[position - 1]].id,
      after: index.runs[at].id,
    });
  const columns = [
    { title: "Commit", value: ({ at }) => commitTitle(index.runs[at]), link: pair },
    {
      title: "Time",
      unit: "% change",
      value: ({ ratio }) => 100 * (ratio - 1),
      format: format.change,
      tone: ({ ratio }) => (ratio > 1 ? "bad" : "good"),
    },
    {
      title: "Case",
      value: (step) => seriesTitle(step.series),
      link: (step) => state.with({ case: step.series.case || ALL }),
    },
    { title: "Subject", value: ({ at }) => index.runs[at].subject, prose: true },
  ];
  return table("Steps", columns, steps, {
    note: "A commit's link compares it with the run before.",
    most: MOST_ROWS,
  });
}

function changeTable(changes, device) {
  const rows = changes
    .map((row) => ({ ...row, before: index.runs[row.before], after: index.runs[row.after] }))
    .filter((row) => row.after.device === device)
    .sort((a, b) => Number(b.ratio > 1) - Number(a.ratio > 1));
  const columns = [
    {
      title: "Commits",
      value: ({ before, after }) => `${commitTitle(before)}..${commitTitle(after)}`,
      link: ({ before, after }) => link({ view: "compare", before: before.id, after: after.id }),
    },
    {
      title: "Largest change in time",
      unit: "%",
      value: ({ ratio }) => 100 * (ratio - 1),
      format: format.change,
      tone: ({ ratio }) => (ratio > 1 ? "bad" : "good"),
    },
    { title: "Cases", value: (row) => row.cases, format: String },
    { title: "Backend", value: (row) => row.backend },
    { title: "At", value: (row) => caseTitle({ name: row.case, option: row.option }) },
    { title: "Harness", value: (row) => harnessTitle(row.harness) },
    index.repository && {
      title: "Source",
      value: () => "diff",
      link: ({ before, after }) => diffAddress(before, after),
    },
  ].filter(Boolean);
  const source = (row) => ({ title: row.case, run: row.after, command: bisectCommand(row) });
  const note =
    "In any suite on this device, slowdowns first. Each case is set against the last commit that " +
    "measured it. Click a row for the command that bisects it.";
  const options = { note, source, most: MOST_CHANGES };
  return rows.length > 0 && table("Recent changes", columns, rows, options);
}

function pointTable(group, shown) {
  const points = shown
    .flatMap((series) => series.runs.map((at, i) => ({ series, i, at, run: index.runs[at] })))
    .sort((a, b) => b.at - a.at);
  const time = (title, name) => ({
    title,
    unit: "ns",
    value: (p) => p.series[name][p.i],
    format: format.duration,
  });
  const columns = [
    { title: "Commit", value: ({ run }) => commitTitle(run) },
    time("Median", "median"),
    time("Lower quartile", "low"),
    time("Upper quartile", "high"),
    { title: "Subject", value: ({ run }) => run.subject, prose: true },
    { title: "Setting", value: ({ series }) => settingTitle(series) },
  ];
  const source = ({ series, i }) => sourceOf(group, series, i);
  return table("Runs, newest first", columns, points, { source, most: MOST_ROWS });
}

export default async function history(state) {
  if (index.histories.length === 0) return paragraph(NO_RUNS);
  const group = chooseGroup(state);
  const all = await loadPart(group.part);
  const name = state.choose("case", "Case", unique(all.map((series) => series.case || ALL)));
  const shown = all.filter((series) => (series.case || ALL) === name);
  return [
    heading("Time by commit"),
    paragraph(
      "Lower is faster. The band holds the middle half of the repetitions. " +
        "A new driver, compiler or set of cases starts a new line.",
    ),
    timeChart(group, shown),
    changeTable(await loadPart(index.changes), group.device),
    stepTable(state, all),
    pointTable(group, shown),
  ];
}
