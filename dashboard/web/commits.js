// An axis of commits, for the views that go by commit.

import { ticks } from "charts.js";
import { index } from "data.js";
import { unique } from "lists.js";

const MOST_TICKS = innerWidth < 600 ? 3 : 4;

/** For runs given by their positions in the index: `x(position)`, and the axis. */
export function commitAxis(positions) {
  const commit = (position) =>
    index.runs[position].sha.slice(0, 7) || index.runs[position].recorded;
  const commits = unique([...positions].sort((a, b) => a - b).map(commit));
  const places = new Map(commits.map((name, place) => [name, place]));
  const stride = Math.ceil(commits.length / MOST_TICKS);
  const shown = [...commits.keys()].filter((place) => (commits.length - 1 - place) % stride === 0);
  return {
    x: (position) => places.get(commit(position)),
    axis: {
      ...ticks(shown, (place) => commits[place]),
      title: "Commit, oldest first",
      range: [-0.5, commits.length - 0.5],
    },
  };
}
