// Makes a chart into a file that stands alone, with its title, its legend and its notes.

import { svg, visible } from "#page/base/dom.js";
import { download } from "#page/base/download.js";
import { FONT_SIZE, textWidth, variable } from "#page/charts/style.js";

/**
 * @typedef {object} Drawing
 * @property {string} title Says what is drawn, and for which of the reader's choices
 * @property {Element} picture
 * @property {Element[]} [legend]
 * @property {string[]} [notes]
 * @property {() => void} [onShown] Runs if the drawing goes on the page rather than into a file
 */

const MARGIN = 16;
const GAP = 8;
const TITLE_SIZE = 14;
const PNG_SCALE = 3;

/** @param {Element} element */
function sizeOf(element) {
  return { width: Number(element.getAttribute("width")), height: Number(element.getAttribute("height")) };
}

/**
 * Breaks a text into lines that fit a width.
 * @param {string} text
 * @param {number} size
 * @param {number} width
 */
function wrapped(text, size, width) {
  const lines = [""];
  for (const word of visible(text).match(/\S{1,40}\s*/gu) ?? []) {
    if (textWidth(lines.at(-1) + word, size) > width) lines.push("");
    lines[lines.length - 1] += word;
  }
  return lines;
}

/**
 * Moves an SVG element's content into a group, because some editors misplace one SVG element within another.
 * @param {Element} element
 * @param {number} x
 * @param {number} y
 */
function placed(element, x, y) {
  const inherited = { fill: element.getAttribute("fill"), "text-anchor": element.getAttribute("text-anchor") };
  const content = [...element.children].filter(({ localName }) => localName !== "style");
  return svg("g", { ...inherited, transform: `translate(${x},${y})` }, content);
}

/**
 * Writes out the colours that refer to the page's style sheet, which a file does not have.
 * @param {Element} root
 */
function resolveColours(root) {
  const resolved = new Map([["currentColor", variable("--muted")]]);
  for (const element of root.querySelectorAll("[fill], [stroke]")) {
    for (const attribute of ["fill", "stroke"]) {
      const colour = element.getAttribute(attribute) ?? "";
      if (colour.startsWith("var(") && !resolved.has(colour)) resolved.set(colour, variable(colour.slice(4, -1)));
      if (resolved.has(colour)) element.setAttribute(attribute, String(resolved.get(colour)));
    }
  }
}

/**
 * Lays a drawing out as one SVG document, in the colours that are in force.
 * @param {Drawing} drawing
 */
export function standalone({ title, picture, legend = [], notes = [] }) {
  const width = Math.max(...[picture, ...legend].map((part) => sizeOf(part).width));
  /** @type {Element[]} */
  const parts = [];
  let top = MARGIN;
  const addText = (/** @type {string} */ text, /** @type {number} */ size, /** @type {string} */ fill) => {
    for (const line of wrapped(text, size, width)) {
      parts.push(svg("text", { x: MARGIN, y: top + size, "font-size": size, fill }, line));
      top += 1.4 * size;
    }
    top += GAP;
  };
  addText(title, TITLE_SIZE, "var(--ink)");

  let [left, lineHeight] = [0, 0];
  for (const entry of legend) {
    const size = sizeOf(entry);
    if (left + size.width > width) [left, top, lineHeight] = [0, top + lineHeight + GAP, 0];
    lineHeight = Math.max(lineHeight, size.height);
    parts.push(placed(entry, MARGIN + left, top + (lineHeight - size.height) / 2));
    left += size.width + 2 * GAP;
  }
  top += lineHeight + GAP;
  parts.push(placed(picture, MARGIN, top));
  top += sizeOf(picture).height + GAP;
  for (const text of notes) addText(text, FONT_SIZE, "var(--muted)");

  const size = { width: Math.ceil(width + 2 * MARGIN), height: Math.ceil(top + GAP) };
  const font = { "font-family": variable("--sans"), "font-size": FONT_SIZE };
  const background = svg("rect", { ...size, fill: "var(--surface)" });
  const root = svg("svg", { ...size, ...font, viewBox: `0 0 ${size.width} ${size.height}` }, background, parts);
  resolveColours(root);
  return { title, ...size, markup: new XMLSerializer().serializeToString(root) };
}

/** @param {ReturnType<typeof standalone>} file */
export function saveSvg({ title, markup }) {
  download(new Blob([markup], { type: "image/svg+xml" }), title, "svg");
}

/** @param {ReturnType<typeof standalone>} file */
export async function savePng({ title, markup, width, height }) {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(markup)}`;
  await image.decode();
  const canvas = new OffscreenCanvas(PNG_SCALE * width, PNG_SCALE * height);
  canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
  download(await canvas.convertToBlob(), title, "png");
}
