// Any two commits, with what changed in each kernel between them.

import { compare, ownResults } from "comparison.js";
import { index, loadPart, runById } from "data.js";
import { cards, element, notice, paragraph } from "dom.js";
import * as format from "format.js";
import { groupBy, preferring } from "lists.js";
import { caseTitle, commitTitle, harnessTitle } from "names.js";
import { benchCommand, diffAddress } from "reproduce.js";
import { table } from "table.js";

const TONES = {
  failed: "bad",
  slower: "bad",
  faster: "good",
  inconclusive: "quiet",
  unchanged: "quiet",
};
const RESOURCES = {
  registers: "registers",
  spill_bytes: "spilled bytes",
  shared_bytes: "shared bytes",
};

/** Runs of one commit in one setting count as one. A run with edits, or no commit, stands alone. */
const commitOf = (run) =>
  run.sha && !run.modified ? [run.sha, run.device, run.driver, run.compiler].join() : run.id;

/** The runs before and after. `commits` has each commit's runs, and all go newest first. */
function chooseCommits(state, commits) {
  const runsOf = (id) => commits.get(commitOf(runById.get(id)));
  const title = (id) => {
    const [run] = runsOf(id);
    return `${commitTitle(run)} · ${run.device} · ${run.compiler} · ${run.recorded.slice(0, 10)}`;
  };
  // A link may name any of a commit's runs.
  const choose = (name, label, initial) => {
    const idOf = (runs) => (runs.find((run) => run.id === state.asked(name)) ?? runs[0]).id;
    const ids = [...commits.values()].map(idOf);
    return runsOf(state.choose(name, label, ids, { title, initial: idOf(initial) }));
  };
  const size = (runs) => runs.reduce((sum, run) => sum + run.cases, 0);
  const baselineOf = (runs) =>
    runs
      .toSorted((a, b) => b.cases - a.cases)
      .map((run) => run.baseline && runsOf(run.baseline))
      .find((earlier) => earlier && earlier !== runs);
  const all = preferring(["cuda", "hip"], [...commits.values()], ([run]) => run.kind);
  const [newest] = all.find(baselineOf) ?? all[0];
  const [initial] = all
    .filter(([run]) => run.sha === newest.sha && run.device === newest.device)
    .sort((a, b) => size(b) - size(a));
  const after = choose("after", "After", initial);
  return [choose("before", "Before", baselineOf(after) ?? all.find((x) => x !== after)), after];
}

/** A later run's measurement replaces an earlier one's. */
async function joined(runs) {
  const parts = await Promise.all(runs.toReversed().map((run) => loadPart(run.id)));
  return { cases: parts.flatMap((part) => part.cases) };
}

async function kernelsAt(run) {
  const build = index.runs.findLast((other) => other.figures && other.sha === run.sha);
  return build ? (await loadPart(build.id)).figures.kernels : [];
}

// The row already gives the backend, the pass and the type.
const variant = (kernel) => kernel.replace(/^[^_]+_(for|back)ward_(b?f16_)?/, "");

function reasons(row, oldKernels, newKernels) {
  const { before, after } = row;
  const found = [row.note];
  if (before.kernel && after.kernel && before.kernel !== after.kernel) {
    found.push(`kernel ${variant(before.kernel)} → ${variant(after.kernel)}`);
  }
  for (const now of newKernels.filter(({ kernel }) => kernel === after.kernel)) {
    const was = oldKernels.find(
      (k) => k.kernel === before.kernel && k.architecture === now.architecture,
    );
    for (const [name, title] of Object.entries(was ? RESOURCES : {})) {
      if (was[name] !== now[name] && was[name] != null && now[name] != null) {
        found.push(`${title} ${was[name]} → ${now[name]} on ${now.architecture}`);
      }
    }
  }
  return found.filter(Boolean).join("; ");
}

export default async function compareView(state) {
  const commits = groupBy(index.runs.filter((run) => run.cases > 0).reverse(), commitOf);
  if (commits.size < 2) return paragraph("Comparing needs runs of two commits. See ci/bench.");
  const chosen = chooseCommits(state, commits);
  const [[before], [after]] = chosen;
  const [old, now, oldKernels, newKernels] = await Promise.all([
    ...chosen.map(joined),
    kernelsAt(before),
    kernelsAt(after),
  ]);
  const rows = preferring(Object.keys(TONES), compare(old, now), (row) => row.verdict);
  const caveats = ["device", "driver", "compiler"]
    .filter((name) => before[name] !== after[name])
    .map((name) =>
      notice(
        `The ${name} differs: ${before[name] || "none"} before, ${after[name] || "none"} after.`,
      ),
    );
  if (rows.length === 0)
    return [caveats, notice("These two commits have no measurement in common.")];

  const tally = Object.entries(TONES)
    .map(([label, tone]) => ({
      label,
      tone,
      count: rows.filter((row) => row.verdict === label).length,
    }))
    .filter(({ label, count }) => count > 0 || label !== "failed")
    .map(({ label, tone, count }) => ({
      label,
      tone: count ? tone : "quiet",
      value: String(count),
    }));
  const inPercent = (ratio) => ratio && 100 * (ratio - 1);
  const tone = (row) => TONES[row.verdict];
  const columns = [
    { title: "Verdict", value: (row) => row.verdict, tone },
    {
      title: "Time",
      unit: "% change",
      value: (row) => inPercent(row.ratio),
      format: format.change,
      tone,
    },
    { title: "Noise", unit: "%", value: (row) => inPercent(row.noise), format: format.percent },
    { title: "Case", value: caseTitle },
    { title: "Backend", value: (row) => row.after.contender },
    { title: "Before", unit: "ns", value: (row) => row.before.median, format: format.duration },
    { title: "After", unit: "ns", value: (row) => row.after.median, format: format.duration },
    { title: "Harness", value: (row) => harnessTitle(row.after.harness) },
    { title: "Why", value: (row) => reasons(row, oldKernels, newKernels), prose: true },
  ];
  const source = ({ name, after: { contender, harness } }) => ({
    title: name,
    run: after,
    command: benchCommand(after, [name], contender, harness),
  });
  const href = diffAddress(before, after);
  const note = [
    `${rows.length} of the later commit's ${ownResults(now).size} measurements are in both. `,
    "A change counts when it is beyond the noise, both by the clock and relative to the peers. ",
    href && element("a", { href }, "See the diff"),
  ];
  const title = `${commitTitle(after)} against ${commitTitle(before)}`;
  return [caveats, cards(tally), table(title, columns, rows, { note, source })];
}
