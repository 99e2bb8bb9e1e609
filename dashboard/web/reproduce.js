// The command behind each point and row, and the panel that shows it.

import { element, paragraph } from "dom.js";
import { commitTitle } from "names.js";

const panel = document.getElementById("reproduce");

const quote = (word) => (/^[\w./:=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const atCommit = (run, command) =>
  (run.sha ? `git checkout ${run.sha.slice(0, 12)} && ` : "") + command;

export function benchCommand(run, cases, backend, harness) {
  if (run.executable) {
    const names = cases.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
    const filter = quote(`--benchmark_filter=^(${names.join("|")})(/|$)`);
    return atCommit(run, `${quote(`./${run.executable}`)} ${filter}`);
  }
  if (harness === "sweep") {
    const [, kind, seed] = cases[0].split("/");
    const indices = cases.map((name) => name.split("/")[3]);
    const words = [kind, "--seed", seed, "--only", ...indices].map(quote).join(" ");
    return atCommit(run, `ci/test && PYTHONPATH=build/full/python:bench python -m sweep ${words}`);
  }
  if (harness === "script") {
    const script = quote(`bench/${cases[0].split("/")[0]}.py`);
    return atCommit(run, `ci/test && PYTHONPATH=build/full/python:bench python ${script}`);
  }
  const words = ["--suites", ...cases, "--backend", backend, "--harness", harness];
  return atCommit(run, `ci/bench ${words.map(quote).join(" ")}`);
}

/** Lists what changed between two runs' commits, and starts a search for the one that did it. */
export function bisectCommand(before, after, ...measurement) {
  const [old, now] = [before, after].map((run) => run.sha.slice(0, 12));
  const step = benchCommand({ ...after, sha: "" }, ...measurement);
  return `git diff --stat ${old} ${now} && git bisect start ${now} ${old} && ${step}`;
}

export const ladderCommand = (run) =>
  atCommit(
    run,
    "ci/test && PYTHONPATH=build/full/python python bench/profile_ladder.py --json ladder.json",
  );

export const figuresCommand = (run) =>
  atCommit(run, "ci/test && python -m dashboard.figures --build build/full");

export function hideCommand() {
  panel.hidden = true;
}

/** Shows a source: {title, run, command}. */
export function showCommand({ title, run, command }) {
  const code = element("code", {}, command);
  const copy = () => {
    getSelection().selectAllChildren(code);
    navigator.clipboard?.writeText(command).catch(() => {}); // The selection is the fallback.
  };
  const setting = [run.device, run.driver && `driver ${run.driver}`, run.compiler].filter(Boolean);
  panel.replaceChildren(
    element("b", {}, title),
    paragraph(`${commitTitle(run)} ${run.subject} · ${setting.join(", ")}`),
    code,
    element("button", { click: copy }, "Copy"),
    element("button", { click: hideCommand }, "Close"),
  );
  panel.hidden = false;
}
