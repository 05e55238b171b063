// Colours the figures of a map.

/** @import { ScaleOptions } from "@observablehq/plot" */
/** @import { Value } from "#page/base/format.js" */
import { formatTick, isFiniteNumber, isMissing } from "#page/base/format.js";
import { swatch } from "#page/charts/legend.js";
import { logTicks, signedAxis, sizesOf, usualRange } from "#page/charts/scales.js";
import { CHART_STYLE, variable } from "#page/charts/style.js";
import * as Plot from "#page/vendor/library.js";

/**
 * @typedef {object} Colouring
 * @property {(string | null)[]} colours Null leaves a cell hatched
 * @property {Element[]} legend
 */
/** @typedef {"log" | "linear" | "signed" | "centred"} ScaleKind */

const RAMP = { width: 280, height: 46, marginLeft: 12, marginRight: 12, style: CHART_STYLE };

/**
 * @param {ScaleKind} kind
 * @param {Float64Array} sizes
 * @param {number} low
 * @param {number} high
 * @returns {ScaleOptions}
 */
function scaleOf(kind, sizes, low, high) {
  const [sequential, diverging] = ["--sequential", "--diverging"].map((name) => variable(name).split(/\s+/));
  switch (kind) {
    case "log":
      return { type: "log", domain: [low, high], range: sequential, ticks: logTicks(low, high, 5) };
    case "linear":
      return { type: "linear", domain: [0, high], range: sequential, ticks: 4 };
    case "centred":
      return { type: "linear", domain: [-high, high], range: diverging, ticks: 4 };
    case "signed":
      return { ...signedAxis(sizes, high, 2), domain: [-high, high], range: diverging };
  }
}

/**
 * Outliers, zeros, and values that are missing or not finite each get a colour of their own.
 * @param {Value[]} values
 * @param {object} options
 * @param {ScaleKind} options.kind
 * @param {string} options.title
 * @param {string} options.missing What a hatched cell means
 * @param {(value: number) => string} [options.format]
 * @param {boolean} [options.isFenced] Whether outliers are kept off the scale
 * @returns {Colouring}
 */
export function figureColouring(values, { kind, title, missing, format = formatTick, isFenced = true }) {
  const sizes = sizesOf(values);
  const range = isFenced ? usualRange(sizes, kind !== "linear") : [sizes[0], sizes[sizes.length - 1]];
  const high = range[1] ?? 1;
  const { ticks, ...shape } = scaleOf(kind, sizes, range[0] < high ? range[0] : high / 10, high);
  /** @type {ScaleOptions} */
  const color = { ...shape, clamp: true, interpolate: "lab" };
  const scale = Plot.scale({ color });

  /** @type {{colour: string | null, meaning: string, holds: (value: Value) => boolean}[]} */
  const exceptions = [
    { colour: null, meaning: missing, holds: isMissing },
    { colour: "var(--broken)", meaning: "NaN or infinite", holds: (value) => !isFiniteNumber(value) },
    { colour: "var(--outlier)", meaning: `outlier, over ${format(high)}`, holds: (value) => Number(value) > high },
    { colour: "var(--low)", meaning: `outlier, under ${format(-high)}`, holds: (value) => Number(value) < -high },
    { colour: "var(--zero)", meaning: "exactly 0", holds: (value) => kind === "log" && value === 0 },
  ];
  const found = values.map((value) => exceptions.find(({ holds }) => holds(value)));
  const tickFormat = (/** @type {number} */ tick) => format(Number(tick.toPrecision(3)));
  const ramps = found.includes(undefined) ? [Plot.legend({ color, label: title, ticks, tickFormat, ...RAMP })] : [];
  const met = exceptions.filter((exception) => found.includes(exception));
  return {
    colours: found.map((exception, index) => (exception ? exception.colour : scale.apply(values[index]))),
    legend: [...ramps, ...met.map(({ colour, meaning }) => swatch(colour, meaning))],
  };
}
