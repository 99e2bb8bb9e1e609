// Whether to use Tilewise on one device: its speed over the best peer's, in each kind of work.

import { barAxis, bars, chart, grid } from "charts.js";
import { devicesOf, index } from "data.js";
import { cards, element, heading, paragraph } from "dom.js";
import * as format from "format.js";
import { everyLatest, NO_RUNS, shapeTitle, sourceOf, toneOf } from "latest.js";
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
  ["Head size 512", ["wide", "wide_backward"]],
  ["fp32", ["fp32", "fp32_backward"]],
  ["Whole models", ["sweep_models"]],
  ["CPU, forward", ["cpu"]],
  ["CPU, backward", ["cpu_backward"]],
]);
const EDGES = [0, 0.7, 0.85, 0.95, 1.05, 1.2, 1.5, 2, Infinity];
const MOST_ROWS = 10;
const UNLIKE = 1.25;

const isRandom = (row) => /^sweep\/(serving|training)\//.test(row.name);
const isSustained = (row) => row.ours.harness === "sustained";
const meanOf = (rows) => geometricMean(rows.map((row) => row.ratio));

// A random problem starts with its model and then its heads, and a whole step with its model.
const modelOf = (row) =>
  isRandom(row) || row.suite === "sweep_models"
    ? row.option?.match(/^(.+?)(,| \d+\/\d+\/\d+)/)?.[1]
    : undefined;

/** For each case that a peer took: the backend that `auto` would take, over the fastest peer. */
function rated(rows) {
  const byCase = groupBy(
    preferring(BACKENDS, rows, (row) => row.backend),
    (row) => `${row.device} ${row.name}`,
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

/** Few cases are timed under load, so their rested figure is given too. */
function underLoad(rested, sustained) {
  const names = new Set(rested.map((row) => `${row.device} ${row.name}`));
  const loaded = sustained.filter((row) => names.has(`${row.device} ${row.name}`));
  if (loaded.length === 0) return null;
  const same = rested.filter((row) => loaded.some(({ name }) => name === row.name));
  const [now, before] = [loaded, same].map((rows) => format.times(meanOf(rows)));
  return `Sustained ${now}, rested ${before}, over ${format.plural(loaded.length, "case")}`;
}

/** A mean over types can hide that a peer is slow in only one of them. */
function byType(rows) {
  const means = [...groupBy(rows, (row) => row.type)].map(([type, some]) => [type, meanOf(some)]);
  const ratios = means.map(([, mean]) => mean);
  if (Math.max(...ratios) < UNLIKE * Math.min(...ratios)) return null;
  return means.map(([type, mean]) => `${format.times(mean)} in ${type}`).join(", ");
}

function card(kind, rows, sustained, place) {
  const peers = [...groupBy(rows, (row) => row.peer.split(",")[0])].sort(
    (a, b) => b[1].length - a[1].length,
  );
  const dates = unique(rows.map((row) => row.run.recorded.slice(0, 10))).sort();
  return {
    value: format.times(meanOf(rows)),
    tone: toneOf(meanOf(rows)),
    label: kind,
    detail: [
      place,
      byType(rows),
      `Worst ${format.times(rows[0].ratio)} of ${format.plural(rows.length, "case")}`,
      `${peers.length > 1 ? "Mostly against" : "Against"} ${peers[0][0]}`,
      underLoad(rows, sustained),
      unique([dates[0], dates.at(-1)]).join(" to "),
    ],
  };
}

const byKind = (rows) =>
  preferring([...KINDS.keys()], [...groupBy(rows, (row) => row.kind)], ([kind]) => kind);

/** The kinds of work that a device lacks, each on the device that measured it last. */
function elsewhere(all, onDevice, sustained) {
  const absent = all.filter(({ kind }) => !onDevice.some((row) => row.kind === kind));
  const items = byKind(absent).map(([kind, rows]) => {
    const { device } = index.runs.findLast((run) => rows.some((row) => row.run === run));
    const there = rows.filter((row) => row.device === device);
    const href = link({ view: "summary", device });
    return card(kind, there, sustained, element("a", { href }, device));
  });
  return items.length > 0 && [heading("On other devices"), cards(items)];
}

function about() {
  const anchor = (href, text) => element("a", { href }, text);
  const { repository } = index;
  const method = repository && `${repository}/blob/HEAD/docs/performance.md#method`;
  return paragraph(
    "Our speed over that of the fastest peer in the same process, as a geometric mean, on a rested " +
      "device. Under 1 is a loss. See ",
    anchor(method || link({ view: "runs" }), "the method"),
    repository && [" and ", anchor(repository, "the source")],
    ".",
  );
}

function distribution(title, rows) {
  if (rows.length === 0) return null;
  const titles = EDGES.slice(1).map((high, i) => {
    if (i === 0) return `under ${high}×`;
    return high === Infinity ? `over ${EDGES[i]}×` : `${EDGES[i]} to ${high}×`;
  });
  const points = titles.map((_, y) => {
    const x = rows.filter(({ ratio }) => ratio >= EDGES[y] && ratio < EDGES[y + 1]).length;
    return { x, y, label: String(x) };
  });
  return chart(`${title}, by their ratio`, [bars(points, PALETTE[0])], {
    x: { title: "Cases", ...barAxis(points.map((point) => point.x)) },
    y: { categories: titles },
    height: 290,
  });
}

export default async function summary(state) {
  const all = rated(everyLatest.filter((row) => !isSustained(row)));
  const sustained = rated(everyLatest.filter(isSustained));
  if (all.length === 0) return paragraph(NO_RUNS);
  const devices = devicesOf(everyLatest).filter((name) => all.some((row) => row.device === name));
  const onDevice = state.filter(all, "device", "Device", devices);
  const models = unique(onDevice.map((row) => row.model).filter(Boolean)).sort();
  const rows = state.filter(onDevice, "model", "Model", [ALL, ...models]);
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
      link: ({ flops, backend, pass, suite }) =>
        flops && link({ view: "overview", device, backend, pass, suite }),
    },
    { title: "Case", value: shapeTitle, prose: true },
    { title: "Time", unit: "ns", value: (row) => row.ours.median, format: format.duration },
    { title: "Best peer", value: (row) => row.peer },
    { title: "Commit", value: (row) => commitTitle(row.run) },
  ];
  return [
    heading(`Against the best peer, on ${device}`),
    cards(byKind(rows).map((kind) => card(...kind, sustained))),
    about(),
    model === ALL && elsewhere(all, onDevice, sustained),
    heading(`Every case on ${device}`),
    grid([
      distribution("Random problems", rows.filter(isRandom)),
      distribution(
        "Fixed cases",
        rows.filter((row) => !isRandom(row)),
      ),
    ]),
    table("Cases, worst first", columns, rows, {
      source: sourceOf,
      most: model === ALL ? MOST_ROWS : Infinity,
    }),
  ];
}
