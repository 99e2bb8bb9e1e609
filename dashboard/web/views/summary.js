// Whether to use Tilewise on one device: its speed over the best peer's, in each kind of work.

import { barAxis, bars, chart, grid } from "charts.js";
import { devicesOf } from "data.js";
import { cards, element, heading, paragraph } from "dom.js";
import * as format from "format.js";
import { latest, NO_RUNS, shapeTitle, sourceOf, toneOf } from "latest.js";
import { geometricMean, groupBy, preferring, unique } from "lists.js";
import { BACKENDS, commitTitle, contenderTitle, PALETTE } from "names.js";
import { ALL, link } from "state.js";
import { table } from "table.js";

const KINDS = new Map([
  ["Prefill", ["forward", "models", "sweep_prefill", "sweep_mixed"]],
  ["Training, forward", ["sweep_forward"]],
  ["Training, backward", ["backward", "sweep_backward"]],
  ["Decoding", ["decode", "sweep_decode"]],
  ["Speculative decoding", ["decode_tokens", "sweep_speculative"]],
  ["Masks", ["sweep_masks"]],
  ["Latent attention", ["sweep_latent"]],
  ["fp32", ["fp32", "fp32_backward"]],
  ["Whole models", ["sweep_models"]],
  ["CPU, forward", ["cpu"]],
  ["CPU, backward", ["cpu_backward"]],
]);
const EDGES = [0, 0.7, 0.85, 0.95, 1.05, 1.2, 1.5, 2, Infinity];
const MOST_ROWS = 10;

// A sweep's problem starts with the model that it is drawn from, and then its heads.
const modelOf = (row) => row.option?.match(/^(.+?) \d+\/\d+\/\d+/)?.[1];

/** For each case that a peer took: the backend that `auto` would take, over the fastest peer. */
function rated(rows) {
  const byCase = groupBy(
    preferring(BACKENDS, rows, (row) => row.backend),
    (row) => row.name,
  );
  return [...byCase.values()]
    .flatMap(([row]) => {
      const kind = [...KINDS].find(([, suites]) => suites.includes(row.suite))?.[0];
      const [best] = [...row.peers].sort((a, b) => a.median - b.median);
      if (!kind || !best) return [];
      const peer = contenderTitle(best, row.run);
      return [{ ...row, kind, peer, model: modelOf(row), ratio: best.median / row.ours.median }];
    })
    .sort((a, b) => a.ratio - b.ratio);
}

const caseTitle = (row) => (row.ours.harness === "sweep" ? row.option : shapeTitle(row));

function card([kind, rows]) {
  const mean = geometricMean(rows.map((row) => row.ratio));
  const peers = [...groupBy(rows, (row) => row.peer)].sort((a, b) => b[1].length - a[1].length);
  const dates = unique(rows.map((row) => row.run.recorded.slice(0, 10))).sort();
  return {
    value: format.times(mean),
    tone: toneOf(mean),
    label: kind,
    detail:
      `Worst ${format.times(rows[0].ratio)} of ${format.plural(rows.length, "case")}. ` +
      `Best peer${peers.length > 1 ? " most often" : ""}: ${peers[0][0]}. ` +
      `${unique([dates[0], dates.at(-1)]).join(" to ")}.`,
  };
}

function distribution(rows) {
  const titles = EDGES.slice(1).map((high, i) => {
    if (i === 0) return `under ${high}×`;
    return high === Infinity ? `over ${EDGES[i]}×` : `${EDGES[i]} to ${high}×`;
  });
  const points = titles.map((_, y) => {
    const x = rows.filter(({ ratio }) => ratio >= EDGES[y] && ratio < EDGES[y + 1]).length;
    return { x, y, label: String(x) };
  });
  return chart("Cases, by their speed over the best peer's", [bars(points, PALETTE[0])], {
    x: { title: "Cases", ...barAxis(points.map((point) => point.x)) },
    y: { categories: titles },
    height: 290,
  });
}

export default async function summary(state) {
  const devices = devicesOf(latest).filter(
    (device) => rated(latest.filter((row) => row.device === device)).length > 0,
  );
  if (devices.length === 0) return paragraph(NO_RUNS);
  const all = rated(state.filter(latest, "device", "Device", devices));
  const models = unique(all.map((row) => row.model).filter(Boolean)).sort();
  const rows = state.filter(all, "model", "Model", [ALL, ...models]);
  const { device, model } = state.chosen;
  const columns = [
    {
      title: "Ratio",
      value: (row) => row.ratio,
      format: format.times,
      tone: (row) => toneOf(row.ratio),
    },
    {
      title: "Kind",
      value: (row) => row.kind,
      link: ({ backend, pass, suite }) => link({ view: "overview", device, backend, pass, suite }),
    },
    { title: "Case", value: caseTitle, prose: true },
    { title: "Time", unit: "ns", value: (row) => row.ours.median, format: format.duration },
    { title: "Best peer", value: (row) => row.peer },
    { title: "Commit", value: (row) => commitTitle(row.run) },
  ];
  const kinds = preferring(
    [...KINDS.keys()],
    [...groupBy(rows, (row) => row.kind)],
    ([kind]) => kind,
  );
  return [
    heading(`Against the best peer, on ${device}`),
    cards(kinds.map(card)),
    paragraph(
      "Each figure is a geometric mean of our speed over that of the fastest peer in the same " +
        "process, on a rested card. Under 1 is a loss. ",
      element("a", { href: link({ view: "runs" }) }, "Each run's method"),
      " is recorded with it.",
    ),
    grid(distribution(rows)),
    table("Cases, worst first", columns, rows, {
      source: sourceOf,
      most: model === ALL ? MOST_ROWS : Infinity,
    }),
  ];
}
