// The panels of the chosen token and of the chosen expert.

/** @import { Row, Value } from "#page/base/format.js" */
/** @import { Vocabulary } from "#page/data/vocabulary.js" */
/** @import { Dump } from "#page/routes/dump.js" */
/** @import { Column } from "#page/tables/columns.js" */
/** @import { Reader } from "#page/text/reader.js" */
import { factList, note } from "#page/base/blocks.js";
import { button } from "#page/base/controls.js";
import { el } from "#page/base/dom.js";
import { formatCount, formatNumber, formatShare, NOT_MEASURED } from "#page/base/format.js";
import { indices } from "#page/base/numbers.js";
import { column } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";
import { chip } from "#page/text/tokens.js";

const COMMON_TOKENS = 12;

/** @param {Value} value */
function threeDigits(value) {
  return formatNumber(value, 3);
}

/**
 * @param {Dump} dump
 * @param {(cell: number) => void} chooseCell
 * @returns {Column}
 */
function slotsColumn({ topK }, chooseCell) {
  const slotView = (/** @type {Row | null} */ slot) => {
    if (slot === null) return el("span.muted", { title: "empty slot" }, NOT_MEASURED);
    const attributes = { type: "button", "data-cell": slot.cell, click: () => chooseCell(slot.cell) };
    return el("button.slot", attributes, el("b", {}, slot.expert), " ", el("small", {}, threeDigits(slot.weight)));
  };
  const fields = indices(topK).flatMap((rank) => [
    [`Expert ${rank + 1}`, (/** @type {Row} */ { slots }) => slots[rank]?.expert],
    [`Weight ${rank + 1}`, (/** @type {Row} */ { slots }) => slots[rank]?.weight],
  ]);
  // The grid hides the commas, which part the slots in a copy.
  const parted = (/** @type {Row | null} */ slot, /** @type {number} */ rank) => [
    rank > 0 && el("span", { hidden: "" }, ", "),
    slotView(slot),
  ];
  const show = (/** @type {Row} */ { slots }) => el("div.slots", {}, slots.map(parted));
  return { title: "Experts and weights, best first", show, csv: Object.fromEntries(fields) };
}

/**
 * Returns the chosen token's experts in every layer.
 * @param {Dump} dump
 * @param {Reader} reader
 * @param {(cell: number) => void} chooseCell
 */
export function tokenDetail(dump, reader, chooseCell) {
  const token = reader.token.value;
  const { passage, offset } = reader.placeOf(token);
  const columns = [
    column("Layer", "layer"),
    column("Top", "topMargin", threeDigits, "Top margin: the best score's lead over the second"),
    column("Cut", "cutMargin", threeDigits, "Cut margin: the lead of the last expert in over the first one out"),
    slotsColumn(dump, chooseCell),
  ];
  const place = `${reader.passages[passage].title}, position ${offset}.`;
  return [
    el("h3", { "aria-live": "polite" }, "Token ", chip(reader.vocabulary, dump.ids[token])),
    note(`${place} The top and cut margins say how close each router's decision was.`),
    tableView(dump.decisions(token), columns, { pageSize: dump.layers.length }),
  ];
}

/**
 * @param {Dump} dump
 * @param {number[]} tokens
 * @param {Vocabulary} vocabulary
 */
function commonest(dump, tokens, vocabulary) {
  const counts = [...Map.groupBy(tokens, (token) => dump.ids[token])].map(([id, own]) => ({ id, count: own.length }));
  const most = counts.sort((a, b) => b.count - a.count).slice(0, COMMON_TOKENS);
  const chips = most.map(({ id, count }) => el("span", {}, chip(vocabulary, id), ` ×${formatCount(count)}`));
  return [el("h4", {}, "Its commonest tokens in the text"), el("p.commonest", {}, chips)];
}

/**
 * Returns an expert's load, and its tokens in the text that is shown.
 * @param {Dump} dump
 * @param {number | null} cell
 * @param {number[]} tokens
 * @param {Reader | null} reader
 */
export function expertDetail(dump, cell, tokens, reader) {
  if (cell === null)
    return [el("h3", {}, "Expert"), note("Choose an expert on the map to light up its tokens in the text.")];
  const steps = reader &&
    tokens.length > 0 && [
      button("Its previous token", () => reader.stepAmong(tokens, -1)),
      button("Its next token", () => reader.stepAmong(tokens, 1)),
    ];
  return [
    el("div.controls", {}, el("h3", {}, `Expert ${dump.cellName(cell)}`), steps),
    factList("facts", [
      ["Times chosen", formatCount(dump.load[cell])],
      ["Load", formatShare(dump.load[cell] / dump.total)],
      ["An even load", formatShare(dump.topK / dump.experts)],
      ["Tokens lit in the text", formatCount(tokens.length)],
    ]),
    reader && tokens.length > 0 && commonest(dump, tokens, reader.vocabulary),
  ];
}
