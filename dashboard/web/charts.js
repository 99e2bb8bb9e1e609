// Charts, drawn by Plotly once they are on the page. This is the only module that knows Plotly.

import { element } from "dom.js";
import { showCommand } from "reproduce.js";

const pending = new WeakMap();

// Plotly reads a few HTML tags in every label.
const plain = (text) =>
  String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const themed = (name) => getComputedStyle(document.body).getPropertyValue(name);

/** A point is {x, y, source}, where the source is what reproduce.js shows. It may have a label. */
const pointData = (points) => ({
  x: points.map((point) => point.x),
  y: points.map((point) => point.y),
  hovertext: points.map((point) => plain(point.source.title)),
  hoverinfo: "text",
  meta: { sources: (i) => points[i].source },
});

export const line = (points, colour, { width = 2, joined = true, size = 7 } = {}) => ({
  ...pointData(points),
  mode: joined ? "lines+markers" : "markers",
  line: { color: colour, width },
  marker: { color: colour, size },
});

/** Horizontal bars, with y as the position on an axis from `categories`. */
export const bars = (points, colour) => ({
  ...pointData(points),
  type: "bar",
  orientation: "h",
  marker: { color: colour },
  text: points.map((point) => plain(point.label ?? "")),
  textposition: "outside",
  constraintext: "none",
  cliponaxis: false,
});

export const guide = (x, y, colour = themed("--quiet")) => ({
  x,
  y,
  mode: "lines",
  hoverinfo: "skip",
  line: { color: colour, width: 1.5, dash: "dash" },
});

export const band = (x, low, high, colour) => ({
  x: [...x, ...[...x].reverse()],
  y: [...low, ...[...high].reverse()],
  mode: "none",
  fill: "toself",
  fillcolor: `${colour}33`,
  hoverinfo: "skip",
});

/** A vertical rule with a label. On a logarithmic axis, say so. */
export const marker = (x, text, colour, { log = false } = {}) => ({
  shape: {
    type: "line",
    x0: x,
    x1: x,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: colour, dash: "dot" },
  },
  annotation: {
    x: log ? Math.log10(x) : x,
    y: 1,
    yref: "paper",
    xanchor: "right",
    text: plain(text),
    showarrow: false,
    font: { color: colour },
  },
});

export const ticks = (values, title) => ({
  tickvals: values,
  ticktext: values.map((value) => plain(title(value))),
});

export const categories = (titles) => ({
  ...ticks([...titles.keys()], (i) => titles[i]),
  range: [titles.length - 0.5, -0.5],
  showgrid: false,
  ticklabelstandoff: 6,
});

/** An axis from zero, with room for the label beyond the longest bar. */
export const barAxis = (values) => ({ range: [0, 1.3 * Math.max(...values, 1e-30)] });

export function chart(
  title,
  traces,
  { x = {}, y = {}, height = 240, markers = [], stack = false },
) {
  const plot = element("div", { class: "plot", role: "img", "aria-label": title });
  plot.style.height = `${height}px`;
  const axis = ({ title: text, ...rest }) => ({
    title: { text, standoff: 6 },
    gridcolor: themed("--rule"),
    zeroline: false,
    automargin: true,
    fixedrange: true,
    ...rest,
  });
  const layout = {
    xaxis: axis(x),
    yaxis: axis(y),
    height,
    margin: { l: 58, r: 18, t: 10, b: x.title ? 44 : 10 },
    font: { color: themed("--quiet"), family: "system-ui, sans-serif" },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "closest",
    barmode: stack ? "stack" : "group",
    shapes: markers.map((item) => item.shape),
    annotations: markers.map((item) => item.annotation),
  };
  pending.set(plot, { traces, layout });
  return element("figure", {}, element("figcaption", {}, title), plot);
}

export const grid = (charts) => element("div", { class: "charts" }, charts);

/** Entries are [title, colour]. */
export function legend(entries) {
  const entry = ([title, colour]) =>
    element("span", {}, element("i", { style: `background: ${colour}` }), title);
  return element("div", { class: "legend" }, entries.map(entry));
}

export async function drawCharts(root) {
  for (const plot of root.querySelectorAll(".plot")) {
    await new Promise((resolve) => setTimeout(resolve)); // The page paints between charts.
    if (!plot.isConnected) return;
    const { traces, layout } = pending.get(plot);
    await Plotly.newPlot(plot, traces, layout, { displayModeBar: false, responsive: true });
    plot.on("plotly_click", ({ points: [point] }) =>
      showCommand(traces[point.curveNumber].meta.sources(point.pointNumber)),
    );
  }
}

export function releaseCharts(root) {
  for (const plot of root.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
}
