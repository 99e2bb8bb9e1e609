// The command behind each point and row, and the panel that shows it.

import { index } from "data.js";
import { element, paragraph } from "dom.js";
import { commitTitle } from "names.js";

const panel = document.getElementById("reproduce");

const quote = (word) => (/^[\w./:=-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const atCommit = (run, command) =>
  (run.sha ? `git checkout ${run.sha.slice(0, 12)} && ` : "") + command;

const IN_BENCH = "ci/test && PYTHONPATH=build/full/python:bench python";

/** Measures some cases. With an `output`, it writes their run file there. */
function measuring(cases, backend, harness, output) {
  const [script, kind, seed] = cases[0].split("/");
  const indices = cases.map((name) => name.split("/")[3]);
  const program = new Map([
    ["sweep", ["-m", "sweep", kind, "--seed", seed, "--only", ...indices]],
    ["script", [`bench/${script}.py`]],
  ]).get(harness);
  if (!program) {
    const words = ["--suites", ...cases, "--backend", backend, "--harness", harness];
    return `ci/bench ${words.map(quote).join(" ")}${output ? ` --output ${output}` : ""}`;
  }
  const record =
    " --json build/cases.json && python -m dashboard.record --build build/full --suites " +
    `--sweep build/cases.json --output ${output}`;
  return `${IN_BENCH} ${program.map(quote).join(" ")}${output ? record : ""}`;
}

export function benchCommand(run, cases, backend, harness) {
  if (!run.executable) return atCommit(run, measuring(cases, backend, harness));
  const names = cases.map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const filter = quote(`--benchmark_filter=^(${names.join("|")})(/|$)`);
  return atCommit(run, `${quote(`./${run.executable}`)} ${filter}`);
}

/** Measures a case at the earlier commit, and then has git find the commit that changed it. */
export function bisectCommand({ before, after, case: name, backend, harness, ratio }) {
  const files = ["build/before.json", "build/step.json"];
  const [first, step] = files.map((f) => `rm -f ${f} && ${measuring([name], backend, harness, f)}`);
  // The comparison fails if its second run is the slower, and git skips a commit at status 125.
  const judge = `python -m dashboard.compare ${(ratio > 1 ? files : files.toReversed()).join(" ")}`;
  const start = `git bisect start ${after.sha.slice(0, 12)} ${before.sha.slice(0, 12)}`;
  const search = `git bisect run sh -c ${quote(`${step} || exit 125; ${judge}`)}`;
  return atCommit(before, `${first} && ${start} && ${search}`);
}

/** The address of what changed between two runs' commits, if the source is on the web. */
export const diffAddress = (before, after) =>
  index.repository && before.sha && after.sha
    ? `${index.repository}/compare/${before.sha}...${after.sha}`
    : null;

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
