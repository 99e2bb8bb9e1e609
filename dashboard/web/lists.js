export const unique = (items) => [...new Set(items)];

export function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** Sorts by a list of preferences. Anything that is not on the list comes last. */
export function preferring(order, items, keyOf = (item) => item) {
  const rank = (item) => order.indexOf(keyOf(item)) + 1 || order.length + 1;
  return [...items].sort((a, b) => rank(a) - rank(b));
}

export const geometricMean = (values) =>
  Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
