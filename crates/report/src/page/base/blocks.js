// The sections, notes and lists of facts that every job's page is built from.

/** @import { Content } from "#page/base/dom.js" */
import { el } from "#page/base/dom.js";

/** @typedef {[name: string, value: Content, detail?: Content] | false} Fact */

/**
 * @param {string} id
 * @param {string} title
 * @param {...Content} content
 */
export function section(id, title, ...content) {
  return el("section", { id }, el("h2", { tabindex: -1 }, title), content);
}

/**
 * Returns a titled part of a section.
 * @param {string} name The panel's class
 * @param {Content} title
 * @param {...Content} content
 */
export function panel(name, title, ...content) {
  return el(`div.panel.${name}`, {}, el("h3", {}, title), content);
}

/** @param {...Content} content */
export function note(...content) {
  return el("p.note", {}, content);
}

/**
 * Returns a note on something that is left out, or that could mislead.
 * @param {...Content} content
 */
export function caution(...content) {
  return el("p.caution", {}, content);
}

/** @param {Content[]} entries */
export function list(entries) {
  const items = entries.map((entry) => el("li", {}, entry));
  return el("ul", {}, items);
}

/**
 * @param {string} title
 * @param {string[]} entries
 */
export function cautionList(title, entries) {
  return entries.length > 0 && el("div.caution", {}, title, list(entries));
}

/**
 * @param {Content} text
 * @param {"good" | "bad" | "plain"} tone
 */
export function badge(text, tone) {
  return el(`span.badge.${tone}`, {}, text);
}

/**
 * @param {"tiles" | "facts"} look Tiles are large and side by side, and facts take a line each
 * @param {Fact[]} facts
 */
export function factList(look, facts) {
  const entries = facts
    .filter((fact) => fact !== false)
    .map(([name, value, detail]) =>
      el("div", {}, el("dt", {}, name), el("dd", {}, value), detail && el("dd.detail", {}, detail)),
    );
  return el(`dl.${look}`, {}, entries);
}
