// Draws the view that the URL names.

import { drawCharts, releaseCharts } from "charts.js";
import { index } from "data.js";
import { element, notice } from "dom.js";
import { plural } from "format.js";
import { hideCommand } from "reproduce.js";
import { link, State } from "state.js";
import accuracy from "views/accuracy.js";
import build from "views/build.js";
import compare from "views/compare.js";
import coverage from "views/coverage.js";
import history from "views/history.js";
import ladder from "views/ladder.js";
import memory from "views/memory.js";
import overview from "views/overview.js";
import roofline from "views/roofline.js";
import runs from "views/runs.js";
import summary from "views/summary.js";

const VIEWS = {
  summary,
  overview,
  history,
  compare,
  roofline,
  accuracy,
  memory,
  ladder,
  build,
  coverage,
  runs,
};
const main = document.querySelector("main");
let newest;

function tab(view, { view: current, device }) {
  const href = link({ view });
  const click = (event) => {
    if (!device || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // The device follows the reader to any view that has it.
    window.history.pushState({ followed: true }, "", link({ view, device }));
    draw();
  };
  const title = view[0].toUpperCase() + view.slice(1);
  return element("a", { href, click, "aria-current": view === current ? "page" : null }, title);
}

function refusals(view) {
  if (view === "runs" || index.refused.length === 0) return null;
  const why = element("a", { href: link({ view: "runs" }) }, "See why");
  return notice(`${plural(index.refused.length, "file")} could not be read. `, why);
}

async function draw() {
  const state = new State();
  newest = state;
  const names = Object.keys(VIEWS);
  const view = state.view(names);
  main.setAttribute("aria-busy", "true");
  let content;
  try {
    content = await VIEWS[view](state);
  } catch (error) {
    console.error(error);
    content = notice(`This view cannot be drawn: ${error.message}`);
  }
  if (state !== newest) return;

  const focused = document.activeElement?.name;
  const controls = state.controls();
  // The defaults go into the URL too, so that a link keeps its meaning as runs are added.
  window.history.replaceState(null, "", state.with({}));
  document.querySelector("nav").replaceChildren(...names.map((name) => tab(name, state.chosen)));
  hideCommand();
  releaseCharts(main);
  main.replaceChildren(element("div", {}, refusals(view), controls, content));
  if (focused) main.querySelector(`select[name="${focused}"]`)?.focus();
  drawCharts(main);
  main.setAttribute("aria-busy", "false");
}

addEventListener("hashchange", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
