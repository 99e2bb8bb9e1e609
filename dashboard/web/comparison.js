// Two runs, row by row. This is the rule of comparison.py, and a test holds the two together.

import { index } from "data.js";
import { geometricMean } from "lists.js";

export function ownResults(run) {
  const entries = run.cases.flatMap((entry) =>
    entry.results
      .filter((result) => !result.peer && (result.median || result.failure))
      .map((result) => ({ entry, result })),
  );
  const key = ({ entry, result }) => JSON.stringify([entry.name, result.contender, result.harness]);
  return new Map(entries.map((item) => [key(item), item]));
}

function threshold(before, after) {
  const [fast, slow] = before.median <= after.median ? [before, after] : [after, before];
  return Math.max(1 + index.smallestChange, ((fast.high / fast.median) * slow.median) / slow.low);
}

function drift(old, now) {
  const peers = ({ entry }) =>
    entry.results.filter((x) => index.outsidePeers.includes(x.contender) && x.median);
  const ratios = peers(now).flatMap((after) =>
    peers(old)
      .filter((before) => before.contender === after.contender)
      .map((before) => after.median / before.median),
  );
  return ratios.length ? geometricMean(ratios) : 1;
}

function judge(old, now) {
  const [before, after] = [old.result, now.result];
  if (!before.median)
    return { verdict: "inconclusive", note: `it failed before: ${before.failure}` };
  if (!after.median) return { verdict: "failed", note: after.failure };
  const noise = threshold(before, after);
  const ratio = after.median / before.median;
  const besidePeers = ratio / drift(old, now);
  const row = { verdict: "inconclusive", ratio, noise };
  if (Math.min(before.repetitions, after.repetitions) < index.fewestRepetitions) {
    return { ...row, note: "too few repetitions to know the noise" };
  }
  if (Math.min(ratio, besidePeers) > noise) return { ...row, verdict: "slower" };
  if (Math.max(ratio, besidePeers) < 1 / noise) return { ...row, verdict: "faster" };
  const change = Math.max(ratio, 1 / ratio);
  if (change > noise) return { ...row, note: "the peers moved with it" };
  return change <= 1 + index.smallestChange ? { ...row, verdict: "unchanged" } : row;
}

export function compare(before, after) {
  const earlier = ownResults(before);
  return [...ownResults(after)]
    .filter(([key]) => earlier.has(key))
    .map(([key, now]) => ({
      name: now.entry.name,
      option: now.entry.option,
      before: earlier.get(key).result,
      after: now.result,
      ...judge(earlier.get(key), now),
    }));
}
