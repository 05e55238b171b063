// Builds elements. All text reaches the page as text nodes through here, so none of it can become markup.

/** @typedef {Node | string | number | null | undefined | false | Content[]} Content */

const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu;
const SIGNS = new Map([
  ["\n", "↵"],
  ["\t", "⇥"],
]);

/** Spells out the characters that would hide, or reorder the text around them. @param {string} text */
function visible(text) {
  const spell = (character) => `⟨U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`;
  return text.replace(UNSEEN, (character) => SIGNS.get(character) ?? spell(character));
}

/**
 * Replaces an element's children, leaving out null, undefined and false.
 * @param {Element} element
 * @param {...Content} content
 */
function fill(element, ...content) {
  const present = content.flat(Infinity).filter((part) => part !== null && part !== undefined && part !== false);
  element.replaceChildren(...present.map((part) => (part instanceof Node ? part : visible(String(part)))));
  return element;
}

/**
 * @param {string} selector A tag with any classes, such as "p.note"
 * @param {Record<string, unknown>} attributes A function listens to the event of that name
 * @param {...Content} content
 * @returns {HTMLElement}
 */
function el(selector, attributes = {}, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== undefined) element.setAttribute(name, visible(String(value)));
  }
  return fill(element, content);
}

/**
 * Text whose line breaks both show and break.
 * @param {string} text
 * @returns {Content}
 */
function lines(text) {
  return text.split(/(?<=\n)/).map((line) => [line, line.endsWith("\n") && el("br")]);
}

/**
 * @param {string} id
 * @param {string} title
 * @param {...Content} content
 */
function section(id, title, ...content) {
  return el("section", { id }, el("h2", {}, title), content);
}

/**
 * A titled part of a section.
 * @param {string} name Its class
 * @param {Content} title
 * @param {...Content} content
 */
function panel(name, title, ...content) {
  return el(`div.panel.${name}`, {}, el("h3", {}, title), content);
}

/** @param {...Content} content */
function note(...content) {
  return el("p.note", {}, content);
}

/** A note on something that is left out, or that could mislead. @param {...Content} content */
function caution(...content) {
  return el("p.caution", {}, content);
}

/**
 * @param {Content} text
 * @param {"good" | "bad" | "plain"} tone
 */
function badge(text, tone) {
  return el(`span.badge.${tone}`, {}, text);
}

/**
 * @param {Content} label
 * @param {() => void} click
 */
function button(label, click) {
  return el("button", { type: "button", click }, label);
}

/** @typedef {[name: string, value: Content, detail?: Content] | false} Fact */

/**
 * @param {"tiles" | "facts"} look Large and side by side, or a line each
 * @param {Fact[]} facts
 */
function factList(look, facts) {
  const entry = ([name, value, detail]) =>
    el("div", {}, el("dt", {}, name), el("dd", {}, value), detail && el("dd.detail", {}, detail));
  return el(`dl.${look}`, {}, facts.filter(Boolean).map(entry));
}

/**
 * A labelled drop-down list.
 * @param {string} name
 * @param {Content[]} options
 * @param {(index: number) => void} choose
 */
function dropDown(name, options, choose) {
  const select = el(
    "select",
    { "aria-label": name, change: () => choose(select.selectedIndex) },
    options.map((option) => el("option", {}, option)),
  );
  return { element: el("label.control", {}, name, select), select };
}

/**
 * Buttons that turn pages. They are hidden if there is one page.
 * @param {number} count
 * @param {number} pageSize
 * @param {string} noun
 * @param {(start: number, end: number) => void} show
 */
function pager(count, pageSize, noun, show) {
  const pages = Math.max(1, Math.ceil(count / pageSize));
  let page = 0;
  const range = el("span.range", { "aria-live": "polite" });
  const field = el("input", { type: "number", min: 1, max: pages, "aria-label": "Page" });
  const previous = button("Previous", () => turnTo(page - 1));
  const next = button("Next", () => turnTo(page + 1));
  field.addEventListener("change", () => turnTo(field.value === "" ? page : Math.round(field.valueAsNumber) - 1));

  function turnTo(wanted) {
    page = clamp(wanted, 0, pages - 1);
    const [start, end] = [page * pageSize, Math.min(count, (page + 1) * pageSize)];
    field.value = page + 1;
    // A button that is really disabled would drop the keyboard's focus.
    previous.setAttribute("aria-disabled", page === 0);
    next.setAttribute("aria-disabled", page === pages - 1);
    fill(range, `${noun} ${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(count)}`);
    show(start, end);
  }

  const element = el("div.pager", { hidden: pages === 1 ? "" : null }, range, previous, field, next);
  return { element, turnTo };
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/**
 * @param {number} count
 * @returns {number[]}
 */
function indices(count) {
  return Array.from({ length: count }, (_, index) => index);
}

/**
 * Runs the action of a key, unless the browser may want it for a shortcut.
 * @param {Record<string, () => void>} actions
 */
function onKeys(actions) {
  return (/** @type {KeyboardEvent} */ event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  };
}
