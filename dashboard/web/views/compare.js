// Any two runs, with what changed in each kernel between their commits.

import { compare } from "comparison.js";
import { index, loadPart, runById } from "data.js";
import { cards, notice, paragraph } from "dom.js";
import * as format from "format.js";
import { preferring } from "lists.js";
import { commitTitle, harnessTitle } from "names.js";
import { benchCommand } from "reproduce.js";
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

function chooseRuns(state, runs) {
  const title = (id) => {
    const run = runById.get(id);
    return `${commitTitle(run)} · ${run.device} · ${run.backends.join(" ")} · ${run.recorded}`;
  };
  const alike = (run) => runById.get(run.baseline);
  const ids = runs.map((run) => run.id);
  const initial = preferring(["cuda", "hip"], runs, (run) => run.kind).find(alike) ?? runs[0];
  const after = runById.get(state.choose("after", "After", ids, { title, initial: initial.id }));
  const earlier = alike(after) ?? runs.find((run) => run !== after);
  return [
    runById.get(state.choose("before", "Before", ids, { title, initial: earlier.id })),
    after,
  ];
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
  const runs = index.runs.filter((run) => run.cases > 0).reverse();
  if (runs.length < 2) return paragraph("Comparing needs two runs. ci/bench records one.");
  const [before, after] = chooseRuns(state, runs);
  const [old, now, oldKernels, newKernels] = await Promise.all([
    loadPart(before.id),
    loadPart(after.id),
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
  if (rows.length === 0) return [caveats, notice("These two runs have no measurement in common.")];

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
    { title: "Case", value: (row) => row.name },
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
  const note =
    "A change counts when it is beyond the noise, both by the clock and relative to the peers.";
  const title = `${commitTitle(after)} against ${commitTitle(before)}`;
  return [caveats, cards(tally), table(title, columns, rows, { note, source })];
}
