// Shows single tokens, and the text that leads up to one.

/** @import { Row } from "#page/base/format.js" */
/** @import { Report } from "#page/data/report.js" */
/** @import { Context, Vocabulary } from "#page/data/vocabulary.js" */
/** @import { Column } from "#page/tables/columns.js" */
import { el } from "#page/base/dom.js";
import { isMissing, NOT_MEASURED } from "#page/base/format.js";
import { column } from "#page/tables/columns.js";

/** A context has up to this many tokens before its own, as in `words.json`. */
export const CONTEXT_TOKENS = 16;

/**
 * Returns one token in a frame, which shows its spaces.
 * @param {Vocabulary} vocabulary
 * @param {number | null | undefined} id
 */
export function chip(vocabulary, id) {
  return isMissing(id) ? NOT_MEASURED : el("span.chip", { title: `token ${id}` }, vocabulary.name(id));
}

/**
 * Returns some tokens as text, with the last one marked.
 * @param {Vocabulary} vocabulary
 * @param {number[]} ids
 * @param {string} before
 */
export function markedText(vocabulary, ids, before) {
  const texts = vocabulary.texts(ids);
  const last = el("mark", { title: `token ${ids.at(-1)}` }, texts.pop());
  return el("span.context", {}, before, texts.join(""), last);
}

/**
 * Returns the text up to a position, with the token there marked.
 * @param {Vocabulary} vocabulary
 * @param {Context | undefined} context
 * @param {number} position
 */
export function contextView(vocabulary, context, position) {
  if (!context) return el("span.muted", {}, "text not included");
  return markedText(vocabulary, context.tokens.slice(0, position - context.start + 1), context.start > 0 ? "…" : "");
}

/**
 * @param {Vocabulary} vocabulary
 * @param {string} title
 * @param {string} field
 * @returns {Column}
 */
export function tokenColumn(vocabulary, title, field) {
  const text = (/** @type {Row} */ row) => (isMissing(row[field]) ? null : vocabulary.text(row[field]));
  return { title, value: text, show: (row) => chip(vocabulary, row[field]) };
}

/**
 * @param {Report} report
 * @returns {Column}
 */
export function itemColumn(report) {
  const idView = (/** @type {string | null} */ id) => id !== null && el("span.item-id", {}, ` ${id}`);
  return column("Item", "item", (item) => [item, idView(report.ownId(item))]);
}
