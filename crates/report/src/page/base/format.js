// Writes figures as text. What was not measured is a dash, never 0.

/**
 * A value of a table. In JSON, non-finite numbers and integers beyond 2^53 are strings.
 * @typedef {undefined | null | boolean | number | string | Values} Value
 */
/** @typedef {Value[]} Values */
/**
 * A row of one of the job's own tables, or a part of its summary. The manual lists their fields.
 * @typedef {Record<string, any>} Row
 */

export const NOT_MEASURED = "–";
const LISTED_VALUES = 12;
const GROUPED = new Intl.NumberFormat("en-US");

/**
 * @param {unknown} value
 * @returns {value is null | undefined}
 */
export function isMissing(value) {
  return value === null || value === undefined;
}

/**
 * @param {unknown} value
 * @returns {value is number}
 */
export function isFiniteNumber(value) {
  return Number.isFinite(value);
}

/**
 * Writes an integer exactly, and any other number to a few significant digits.
 * @param {Value} value
 */
export function formatNumber(value, digits = 4) {
  if (isMissing(value)) return NOT_MEASURED;
  if (!isFiniteNumber(value) || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e7) return value.toExponential(digits - 1).replace("e+", "e");
  return size >= 10 ** (digits - 1) ? value.toFixed(0) : value.toPrecision(digits);
}

/**
 * Writes a change with its sign.
 * @param {Value} value
 */
export function formatChange(value) {
  return (Number(value) > 0 ? "+" : "") + formatNumber(value);
}

/** @param {Value} value A count, or the estimate of one */
export function formatCount(value) {
  return Number.isInteger(value) ? GROUPED.format(Number(value)) : formatNumber(value);
}

/**
 * Writes a share so that only none is 0%, and only all is 100%.
 * @param {Value} share
 */
export function formatShare(share) {
  if (!isFiniteNumber(share)) return formatNumber(share);
  if (share === 0 || share === 1) return `${100 * share}%`;
  if (Math.abs(share) < 0.001) return `${formatNumber(100 * share, 2)}%`;
  return share < 1 && share > 0.999 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

/**
 * Writes the interval of a field, whose ends are in the fields FIELD_low and FIELD_high.
 * @param {Row} row
 * @param {string} field
 * @param {(end: Value) => string} format
 */
export function formatInterval(row, field, format = (end) => formatNumber(end, 3)) {
  const ends = [row[`${field}_low`], row[`${field}_high`]];
  return ends.some(isMissing) ? NOT_MEASURED : ends.map(format).join(" to ");
}

/**
 * Marks a figure if it is an estimate.
 * @param {string} figure
 * @param {boolean} isEstimate
 */
export function marked(figure, isEstimate) {
  return isEstimate && figure !== NOT_MEASURED ? `≈ ${figure}` : figure;
}

/**
 * Writes a round number for an axis.
 * @param {number} value
 */
export function formatTick(value) {
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e5);
  return isPlain ? String(Number(value.toPrecision(6))) : value.toExponential(1).replace(".0", "").replace("e+", "e");
}

/** @param {number} share */
export function formatShareTick(share) {
  return `${formatTick(100 * share)}%`;
}

/**
 * Writes any value of a table whose meaning is not known.
 * @param {Value} value
 * @returns {string}
 */
export function formatValue(value) {
  if (Array.isArray(value)) {
    const listed = value.slice(0, LISTED_VALUES).map((entry) => formatValue(entry));
    return `[${listed.join(", ")}${value.length > LISTED_VALUES ? ", …" : ""}]`;
  }
  return isMissing(value) || typeof value === "number" ? formatNumber(value) : formatName(value);
}

/**
 * Writes an id or a label's value, which is never rounded.
 * @param {unknown} value
 */
export function formatName(value) {
  if (isMissing(value)) return NOT_MEASURED;
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/** @param {Row} group */
export function formatGroup({ label, value }) {
  return isMissing(value) ? `without ${formatName(label)}` : `${formatName(label)} = ${formatName(value)}`;
}

/** @param {Row} cell */
export function formatCell({ layer, expert }) {
  return `${layer}:${expert}`;
}

/** @param {Row} spot */
export function formatStage({ layer, stage }) {
  return isMissing(layer) ? String(stage) : `layer ${layer} ${stage}`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
}
