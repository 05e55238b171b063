// Writes figures as text. What was not measured is a dash, never 0.

/**
 * A value of a table. Non-finite numbers, and integers beyond 2^53, are strings.
 * @typedef {null | boolean | number | string | Value[]} Value
 */

const NOT_MEASURED = "–";
const NON_FINITE = new Set(["NaN", "Infinity", "-Infinity"]);
const LISTED_VALUES = 12;
const GROUPED = new Intl.NumberFormat("en-US");

/** @param {Value | undefined} value */
function isMissing(value) {
  return value === null || value === undefined;
}

/**
 * A figure as a number, which may be non-finite.
 * @param {Value | undefined} value
 * @returns {number | null}
 */
function numberOf(value) {
  return isMissing(value) ? null : Number(value);
}

/** Integers exactly, and others to a few significant digits. @param {Value | undefined} value */
function formatNumber(value, digits = 4) {
  if (isMissing(value)) return NOT_MEASURED;
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e7) return value.toExponential(digits - 1).replace("e+", "e");
  return size >= 10 ** (digits - 1) ? value.toFixed(0) : value.toPrecision(digits);
}

/** A change, with its sign. @param {Value | undefined} value */
function formatChange(value) {
  return (numberOf(value) > 0 ? "+" : "") + formatNumber(value);
}

/** @param {Value | undefined} value A count, or the estimate of one */
function formatCount(value) {
  return Number.isInteger(value) ? GROUPED.format(value) : formatNumber(value);
}

/** Only none is 0%, and only all is 100%. @param {Value | undefined} share */
function formatShare(share) {
  if (typeof share !== "number" || !Number.isFinite(share)) return formatNumber(share);
  if (share === 0 || share === 1) return `${100 * share}%`;
  if (Math.abs(share) < 0.001) return `${formatNumber(100 * share, 2)}%`;
  return share < 1 && share > 0.999 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

/** @param {Record<string, Value>} figures */
function formatInterval({ delta_nll_low: low, delta_nll_high: high }) {
  return isMissing(low) || isMissing(high) ? NOT_MEASURED : `${formatNumber(low, 3)} to ${formatNumber(high, 3)}`;
}

/** A round number on an axis. @param {number} value */
function formatTick(value) {
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e5);
  return isPlain ? String(Number(value.toPrecision(6))) : value.toExponential(1).replace(".0", "").replace("e+", "e");
}

/**
 * Any value, in a table whose meaning is not known.
 * @param {Value | undefined} value
 * @returns {string}
 */
function formatValue(value) {
  if (Array.isArray(value)) {
    const listed = value.slice(0, LISTED_VALUES).map((entry) => formatValue(entry));
    return `[${listed.join(", ")}${value.length > LISTED_VALUES ? ", …" : ""}]`;
  }
  return isMissing(value) || typeof value === "number" ? formatNumber(value) : formatName(value);
}

/** An id or a label's value, which is never rounded. @param {unknown} value */
function formatName(value) {
  if (isMissing(value)) return NOT_MEASURED;
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/**
 * An item that was given no id has its number as one.
 * @param {number} item
 * @param {Value | undefined} id
 */
function hasOwnId(item, id) {
  return !isMissing(id) && formatName(id) !== String(item);
}

/** @param {{label: Value, value: Value}} group */
function formatGroup({ label, value }) {
  return isMissing(value) ? `without ${formatName(label)}` : `${formatName(label)} = ${formatName(value)}`;
}

/** @param {{layer: number, expert: number}} cell */
function formatCell({ layer, expert }) {
  return `${layer}:${expert}`;
}

/** @param {{layer: number | null, stage: string}} spot */
function formatStage({ layer, stage }) {
  return isMissing(layer) ? stage : `layer ${layer} ${stage}`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
function counted(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}
