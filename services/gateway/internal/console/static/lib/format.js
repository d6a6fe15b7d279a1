// Sizes and times, for people.

const units = ["B", "KiB", "MiB", "GiB", "TiB"];

/** @param {number | string} count */
export function bytes(count) {
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, Number(count))) / 10));
  return `${+(Number(count) / 1024 ** power).toFixed(1)} ${units[power]}`;
}

/** @param {number} count */
export const mib = (count) => bytes(count * 2 ** 20);

/** @param {string | null} time */
export function age(time) {
  if (!time) return "";
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60000);
  if (minutes < 60) return minutes < 1 ? "just now" : `${minutes} min ago`;
  return minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`;
}

/** Names what a sandbox asked for, from an entry of its log or an approval. @param {any} asked */
export function request({ method, protocol, host, port, path }) {
  return `${method || protocol} ${host}${[0, 80, 443].includes(port) ? "" : `:${port}`}${path}`;
}
