// The entries of a legend. Each is an SVG element of its own, so that the page and a saved chart can share them.

import { svg } from "#page/base/dom.js";
import { CHART_STYLE, FONT_SIZE, textWidth } from "#page/charts/style.js";

const SQUARE = { x: 0.5, y: 1.5, width: 13, height: 13, stroke: "var(--line)" };

/** These dots show on a cell of any colour. */
export const DOTS = {
  amber: { fill: "#f5a623", stroke: "#1b2330" },
  white: { fill: "#ffffff", stroke: "#1b2330" },
};

let hatchings = 0;

/**
 * Returns a hatched rectangle, which stands for what was not measured.
 * @param {{x: number, y: number, width: number, height: number}} box
 */
export function hatching(box) {
  const id = `hatching-${hatchings++}`;
  const tile = { id, width: 4, height: 4, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" };
  const pattern = svg("pattern", tile, svg("rect", { width: 1, height: 4, fill: "var(--hatch)" }));
  return svg("g", {}, pattern, svg("rect", { ...box, fill: `url(#${id})` }));
}

/**
 * @param {SVGElement} sample
 * @param {string} meaning
 */
function entry(sample, meaning) {
  const label = svg("text", { x: 20, y: 12, fill: "currentColor" }, meaning);
  const size = { width: 20 + textWidth(meaning), height: 16 };
  const element = svg("svg", { ...size, "font-size": FONT_SIZE }, sample, label);
  Object.assign(element.style, CHART_STYLE);
  return element;
}

/**
 * @param {string | null} colour Null is hatched
 * @param {string} meaning
 */
export function swatch(colour, meaning) {
  return entry(colour === null ? hatching(SQUARE) : svg("rect", { ...SQUARE, fill: colour }), meaning);
}

/**
 * @param {keyof typeof DOTS} look
 * @param {string} meaning
 */
export function dotSwatch(look, meaning) {
  return entry(svg("circle", { cx: 7, cy: 8, r: 3, ...DOTS[look] }), meaning);
}
