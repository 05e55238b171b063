// Chooses the ranges and the ticks of axes.

/** @import { ScaleOptions } from "@observablehq/plot" */
/** @import { Value } from "#page/base/format.js" */
import { isFiniteNumber } from "#page/base/format.js";
import { indices, quantile } from "#page/base/numbers.js";

/** A value that is this many interquartile ranges above the upper quartile does not stretch a scale. */
const OUTLIER_FENCE = 3;
/** Such values do count if together they would stretch the scale by no more than this factor. */
const BEARABLE_STRETCH = 3;

/**
 * Returns the absolute values of the finite numbers other than 0, in ascending order.
 * @param {Value[]} values
 */
export function sizesOf(values) {
  return Float64Array.from(values.filter(isFiniteNumber), Math.abs)
    .filter((size) => size > 0)
    .sort();
}

/**
 * Rounds up to two significant digits.
 * @param {number} size
 */
export function roundUp(size) {
  const unit = 10 ** (Math.floor(Math.log10(size)) - 1);
  return Number(((Math.floor(size / unit) + 1) * unit).toPrecision(2));
}

/**
 * Returns the range that a scale should cover, which leaves out outliers.
 * @param {Float64Array} sorted
 * @param {boolean} byLogarithm
 */
export function usualRange(sorted, byLogarithm) {
  const places = byLogarithm ? sorted.map(Math.log) : sorted;
  const [lower, upper] = [quantile(places, 0.25), quantile(places, 0.75)];
  const reach = upper > lower ? OUTLIER_FENCE * (upper - lower) : Infinity;
  const first = places.findIndex((place) => place >= lower - reach / 2);
  const usual = sorted[places.findLastIndex((place) => place <= upper + reach)];
  const largest = sorted[sorted.length - 1];
  return [sorted[first], largest > BEARABLE_STRETCH * usual ? roundUp(usual) : largest];
}

/**
 * Returns at most `most` round values from `low` to `high`, evenly spaced on a logarithmic axis.
 * @param {number} low
 * @param {number} high
 * @param {number} most
 */
export function logTicks(low, high, most) {
  const first = Math.floor(Math.log10(low));
  const decades = indices(Math.ceil(Math.log10(high)) - first + 1).map((index) => first + index);
  const within = (/** @type {number[]} */ digits) =>
    decades
      .flatMap((decade) => digits.map((digit) => Number(`${digit}e${decade}`)))
      .filter((tick) => tick >= low && tick <= high);
  const [units, tenths] = [indices(9).map((index) => 1 + index), indices(90).map((index) => (10 + index) / 10)];
  const ticks = [[1], [1, 3], [1, 2, 5], units, tenths].map(within).find(({ length }) => length >= 3);
  return ticks?.filter((_, index) => index % Math.ceil(ticks.length / most) === 0) ?? [low, high];
}

/**
 * Returns a logarithmic axis around these positive values.
 * @param {number[]} values
 * @param {number} mostTicks
 * @returns {ScaleOptions}
 */
export function logAxis(values, mostTicks) {
  const sorted = Float64Array.from(values).sort();
  const [low, high] = [sorted[0] / 1.3, sorted[sorted.length - 1] * 1.3];
  return { type: "log", domain: [low, high], ticks: logTicks(low, high, mostTicks) };
}

/**
 * Returns an axis that is linear near zero and logarithmic beyond.
 * @param {Float64Array} sizes
 * @param {number} limit
 * @param {number} ticksEachSide
 * @returns {ScaleOptions}
 */
export function signedAxis(sizes, limit, ticksEachSide) {
  const constant = sizes.length > 0 ? quantile(sizes, 0.5) : 1;
  const ticks = logTicks(Math.min(2 * constant, limit), limit, ticksEachSide).slice(-ticksEachSide);
  const distinct = [...new Set(ticks)];
  return { type: "symlog", constant, ticks: [...distinct.map((tick) => -tick).reverse(), 0, ...distinct] };
}

/**
 * Returns every first, second or fourth index, and so on, so that each label has `room` where a step takes `size`.
 * @param {number} count
 * @param {number} size
 * @param {number} room
 */
export function spacedTicks(count, size, room) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
  return indices(count).filter((index) => index % step === 0);
}
