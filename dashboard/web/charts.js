// Charts, drawn by Chart.js once they are on the page. Only this module knows Chart.js.

import { element } from "dom.js";
import { showCommand } from "reproduce.js";

const pending = new WeakMap();
const themed = (name) => getComputedStyle(document.body).getPropertyValue(name);

/** A point is {x, y, source}, where the source is what reproduce.js shows. */
export const line = (points, colour, { width = 2, joined = true, size = 7 } = {}) => ({
  data: points,
  showLine: joined,
  borderColor: colour,
  backgroundColor: joined ? colour : `${colour}b0`,
  borderWidth: width,
  pointBorderWidth: 0,
  pointRadius: size / 2,
  pointHitRadius: 8,
  clip: false,
});

/** Horizontal bars. A point's y is its place among the axis's categories, and it has a label. */
export const bars = (points, colour) => ({
  type: "bar",
  // Chart.js places a bar by its index, so the gaps need fillers.
  data: Array.from(
    { length: (points.at(-1)?.y ?? -1) + 1 },
    (_, y) => points.find((point) => point.y === y) ?? { x: null, y },
  ),
  backgroundColor: colour,
  categoryPercentage: 0.82,
  barPercentage: 0.95,
});

const outline = (x, y) => ({
  data: x.map((value, i) => ({ x: value, y: y[i] })),
  showLine: true,
  pointRadius: 0,
  pointHoverRadius: 0,
  pointHitRadius: 0,
  order: 1,
});

export const guide = (x, y) => ({
  ...outline(x, y),
  borderColor: themed("--quiet"),
  borderWidth: 1.5,
  borderDash: [6, 5],
});

export const band = (x, low, high, colour) => [
  { ...outline(x, low), borderWidth: 0 },
  { ...outline(x, high), borderWidth: 0, fill: "-1", backgroundColor: `${colour}33` },
];

/** Ticks at these values only, named by `label(value)`. */
export const ticks = (values, label) => ({ values, label });

/** An axis from zero, with room for the label beyond the longest bar. */
export const barAxis = (values) => ({ range: [0, 1.35 * Math.max(...values, 1e-30)] });

function scale({ title, log, range, include, categories, hidden, values, label }) {
  const color = themed("--quiet");
  const options = {
    type: categories ? "category" : log ? "logarithmic" : "linear",
    display: !hidden,
    labels: categories,
    min: range?.[0],
    max: range?.[1],
    suggestedMin: include?.[0],
    suggestedMax: include?.[1],
    title: { display: Boolean(title), text: title, color, padding: 2 },
    grid: { display: !categories, color: themed("--rule"), borderColor: themed("--rule") },
    ticks: { color, maxRotation: 0, includeBounds: false, autoSkip: !categories },
  };
  if (label) options.ticks.callback = (value) => label(value);
  if (!values && !categories) options.ticks.maxTicksLimit = 7;
  if (values) {
    options.afterBuildTicks = (axis) => {
      axis.ticks = values.filter((v) => v >= axis.min && v <= axis.max).map((value) => ({ value }));
    };
  }
  if (log && !range) {
    options.bounds = "data";
    options.afterDataLimits = (axis) => {
      axis.min /= 1.15;
      axis.max *= 1.15;
    };
  }
  return options;
}

/** Writes each bar's label, and draws the markers: vertical rules, each {x, text, colour}. */
const annotations = (markers) => ({
  id: "annotations",
  afterDatasetsDraw(drawn) {
    const { ctx: pen, chartArea: area } = drawn;
    pen.save();
    Object.assign(pen, { font: `12px ${Chart.defaults.font.family}`, textBaseline: "middle" });
    pen.fillStyle = themed("--text");
    for (const [set, { data }] of drawn.data.datasets.entries()) {
      for (const [i, { x, y }] of drawn.getDatasetMeta(set).data.entries()) {
        if (data[i].label) pen.fillText(data[i].label, x + 4, y + 1);
      }
    }
    pen.setLineDash([3, 3]);
    for (const { x, text, colour } of markers) {
      const at = drawn.scales.x.getPixelForValue(x);
      Object.assign(pen, { fillStyle: colour, strokeStyle: colour, textAlign: "right" });
      pen.stroke(new Path2D(`M${at} ${area.top}V${area.bottom}`));
      pen.fillText(text, at - 4, area.bottom - 10);
    }
    pen.restore();
  },
});

/**
 * An axis may have: title; log; range, or include for a least range; categories; hidden;
 * label(value); and values, from `ticks`. Earlier series are drawn over later ones.
 */
export function chart(title, series, { x = {}, y = {}, height = 240, markers = [] }) {
  const canvas = element("canvas", { role: "img", "aria-label": title });
  const sourceAt = (set, i) => series[set].data[i].source;
  const options = {
    animation: false,
    maintainAspectRatio: false,
    indexAxis: y.categories ? "y" : "x",
    scales: { x: scale(x), y: scale(y) },
    interaction: { mode: "nearest", intersect: true },
    layout: { padding: { top: 8, right: 16, bottom: 6, left: 8 } },
    onClick(_, hits) {
      const source = hits.map((hit) => sourceAt(hit.datasetIndex, hit.index)).find(Boolean);
      if (source) showCommand(source);
    },
    plugins: {
      legend: { display: false },
      tooltip: {
        filter: (item) => item.raw.source,
        callbacks: { title: () => "", label: (item) => item.raw.source.title.split(", ") },
      },
    },
  };
  const type = y.categories ? "bar" : "scatter";
  pending.set(canvas, {
    type,
    data: { datasets: series },
    options,
    plugins: [annotations(markers)],
  });
  const plot = element("div", { class: "plot", style: `height: ${height}px` }, canvas);
  return element("figure", {}, element("figcaption", {}, title), plot);
}

export const grid = (charts) => element("div", { class: "charts" }, charts);

/** Entries are [title, colour]. */
export function legend(entries) {
  const entry = ([title, colour]) =>
    element("span", {}, element("i", { style: `background: ${colour}` }), title);
  return element("div", { class: "legend" }, entries.map(entry));
}

export function drawCharts(root) {
  Chart.defaults.font.family = getComputedStyle(root).fontFamily;
  for (const canvas of root.querySelectorAll("canvas")) new Chart(canvas, pending.get(canvas));
}

export function releaseCharts(root) {
  for (const canvas of root.querySelectorAll("canvas")) Chart.getChart(canvas)?.destroy();
}
