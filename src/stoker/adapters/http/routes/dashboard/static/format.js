export const words = (name) => name.toLowerCase().replaceAll("_", " ");

export function number(value) {
  if (value >= 10000) return `${Number((value / 1000).toPrecision(3))}k`;
  return String(value >= 100 ? Math.round(value) : Number(value.toPrecision(value < 1 ? 2 : 3)));
}

export const duration = (seconds) => (seconds >= 1 ? `${number(seconds)} s` : `${number(seconds * 1000)} ms`);

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function clock(at, withSeconds = true) {
  return new Date(at * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);
}

export function moment(at) {
  const [date, today] = [new Date(at * 1000), new Date()];
  if (date.toDateString() === today.toDateString()) return clock(at);
  return `${date.toLocaleDateString([], { month: "short", day: "numeric" })} ${clock(at)}`;
}

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Never rounds a few up to all, or down to none. */
export function percent(part, whole) {
  const share = (100 * part) / whole;
  return `${share > 99 && part < whole ? ">99" : share > 0 && share < 0.1 ? "<0.1" : number(share < 10 ? share : Math.round(share))} %`;
}
