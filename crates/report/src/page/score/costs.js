// What a score's tokens cost, as `scored_text.rs` packs them, and how a cost tints its token.

/** @import { Row, Value } from "#page/base/format.js" */
/** @import { StoredPacked } from "#page/data/packed.js" */
import { formatChange, formatNumber, formatTick, isFiniteNumber, isMissing } from "#page/base/format.js";
import { indices, partitionPoint, startsOf } from "#page/base/numbers.js";
import { swatch } from "#page/charts/legend.js";
import { roundUp } from "#page/charts/scales.js";
import { Packed } from "#page/data/packed.js";

/**
 * Consecutive tokens of one pass.
 * @typedef {object} Stretch
 * @property {number} item
 * @property {Row | null} choice A row of the table `choices`
 * @property {number} position The position that predicts the first of the tokens
 * @property {number[]} ids
 * @property {boolean} begins_pass
 * @property {string | null} lead The text before the pass's first scored token
 */
/** @typedef {{total: number, shown: number, ranked: number, stretches: Stretch[], tokens: StoredPacked}} StoredText */
/** @typedef {{field: string, name: string, meaning: string, format: (value: Value) => string}} Cost */

/** @type {Cost[]} */
export const COSTS = [
  { field: "delta_nll", name: "ΔNLL", meaning: "its NLL less that of the untouched model", format: formatChange },
  { field: "kl", name: "KL", meaning: "how far the whole prediction of it moved", format: formatNumber },
  { field: "nll", name: "NLL", meaning: "how surprised the model was by it", format: formatNumber },
];

/**
 * Returns a row for each token, with its figures, its stretch and its offset there.
 * @param {StoredText} text
 * @returns {Promise<Row[]>}
 */
export async function scoredTokens({ stretches, tokens }) {
  const [table, starts] = [await Packed.open(tokens), startsOf(stretches.map(({ ids }) => ids))];
  return indices(table.length).map((index) => {
    const [row, at] = [table.row(index), partitionPoint(starts.length, (own) => starts[own] <= index) - 1];
    const [stretch, offset] = [stretches[at], index - starts[at]];
    const change = isMissing(row.untouched_nll) ? null : row.nll - row.untouched_nll;
    const place = { index, stretch, offset, item: stretch.item, position: stretch.position + offset };
    return Object.assign(row, place, { id: stretch.ids[offset], delta_nll: change });
  });
}

/**
 * Returns the tints of some costs. The square root lets small costs show beside a few huge ones.
 * @param {number[]} costs
 */
export function tinting(costs) {
  const finite = costs.filter(isFiniteNumber);
  const largest = finite.reduce((most, cost) => Math.max(most, Math.abs(cost)), 0);
  const limit = largest > 0 ? roundUp(largest) : 1;
  const tintOf = (/** @type {number} */ cost) => {
    if (!isFiniteNumber(cost)) return "var(--broken)";
    return `rgb(var(${cost < 0 ? "--cool" : "--warm"}) / ${Math.sqrt(Math.abs(cost) / limit).toFixed(3)})`;
  };
  const gains = finite.some((cost) => cost < -limit / 100) ? [-1, -0.1] : [];
  const steps = [...gains, 0, 0.01, 0.1, 0.5, 1].map((share) => share * limit);
  const legend = steps.map((cost) => swatch(tintOf(cost), formatTick(cost)));
  return {
    tintOf,
    legend: finite.length < costs.length ? [...legend, swatch(tintOf(NaN), "NaN or infinite")] : legend,
  };
}
