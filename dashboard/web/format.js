// Numbers as people read them.

/** Three significant digits, or every digit of a larger whole number. */
export const digits = (value) => (value >= 99.95 ? value.toFixed(0) : value.toPrecision(3));

function scaled(value, step, units) {
  let power = 0;
  while (power < units.length - 1 && value >= step ** (power + 1)) power += 1;
  const amount = value / step ** power;
  return `${Number.isInteger(amount) ? amount : digits(amount)} ${units[power]}`.trim();
}

export const duration = (nanoseconds) => scaled(nanoseconds, 1000, ["ns", "µs", "ms", "s"]);
export const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
export const count = (value) => scaled(value, 1000, ["", "k", "M", "G", "T"]);
export const times = (ratio) => `${ratio >= 10 ? digits(ratio) : ratio.toFixed(2)}×`;
export const percent = (value) => `${value.toFixed(1)}%`;
export const change = (value) => `${value > 0 ? "+" : ""}${percent(value)}`;
export const error = (value) => (value === 0 ? "0" : value.toExponential(1));
export const length = (value) =>
  value >= 1024 && value % 1024 === 0 ? `${value / 1024}k` : `${value}`;
export const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
