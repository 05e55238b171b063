// Buttons, drop-down lists and keys.

/** @import { Choice } from "#page/base/address.js" */
/** @import { Content } from "#page/base/dom.js" */
import { watch } from "#page/base/address.js";
import { el, fill } from "#page/base/dom.js";
import { formatCount } from "#page/base/format.js";
import { clamp } from "#page/base/numbers.js";

/**
 * @param {Content} label
 * @param {() => void} click
 */
export function button(label, click, className = "plain") {
  return el(`button.${className}`, { type: "button", click }, label);
}

/** A labelled drop-down list, whose options can change. */
export class DropDown {
  /** @param {(index: number) => void} choose */
  constructor(choose) {
    this.select = /** @type {HTMLSelectElement} */ (el("select", { change: () => choose(this.select.selectedIndex) }));
    this.name = el("span");
    this.element = el("label.control", {}, this.name, this.select);
  }

  /**
   * @param {string} name
   * @param {Content[]} options
   */
  offer(name, options) {
    const entries = options.map((option) => el("option", {}, option));
    fill(this.name, name);
    fill(this.select, entries).setAttribute("aria-label", name);
  }
}

/**
 * Returns a drop-down list that sets a choice and shows it. A choice with only one option needs none.
 * @template T
 * @param {string} name
 * @param {Choice<T>} choice
 * @param {T[]} options
 * @param {(option: T) => string} nameOf
 * @param {() => void} [onChange] Runs when the reader uses the list, and not when the address sets the choice
 */
export function chooser(name, choice, options, nameOf, onChange) {
  const list = new DropDown((index) => {
    choice.set(options[index]);
    onChange?.();
  });
  list.offer(name, options.map(nameOf));
  watch([choice], () => {
    list.select.selectedIndex = options.indexOf(choice.value);
  });
  return options.length > 1 && list.element;
}

/**
 * Returns an element that is filled anew whenever one of the inputs changes.
 * @param {string} selector
 * @param {Choice<any>[]} inputs
 * @param {() => Content} draw
 */
export function live(selector, inputs, draw) {
  const element = el(selector);
  watch(inputs, () => fill(element, draw()));
  return element;
}

/**
 * Returns buttons that turn pages. They are hidden if there is only one page.
 * @param {number} count
 * @param {number} pageSize
 * @param {string} noun
 * @param {(start: number, end: number) => void} show
 */
export function pager(count, pageSize, noun, show) {
  const pages = Math.max(1, Math.ceil(count / pageSize));
  let page = 0;
  const range = el("span.range", { "aria-live": "polite" });
  const field = /** @type {HTMLInputElement} */ (
    el("input", { type: "number", min: 1, max: pages, "aria-label": "Page" })
  );
  const previous = button("Previous", () => turnTo(page - 1));
  const next = button("Next", () => turnTo(page + 1));
  field.addEventListener("change", () => turnTo(field.value === "" ? page : Math.round(field.valueAsNumber) - 1));

  /** @param {number} wanted */
  function turnTo(wanted) {
    page = clamp(wanted, 0, pages - 1);
    const [start, end] = [page * pageSize, Math.min(count, (page + 1) * pageSize)];
    field.valueAsNumber = page + 1;
    // A button that is really disabled would drop the keyboard's focus.
    previous.ariaDisabled = String(page === 0);
    next.ariaDisabled = String(page === pages - 1);
    fill(range, `${noun} ${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(count)}`);
    show(start, end);
  }

  const element = el("div.pager", { hidden: pages === 1 ? "" : null }, range, previous, field, next);
  return { element, turnTo };
}

/**
 * Returns a listener that runs the action of a key, unless the browser may want the key for a shortcut.
 * @param {Record<string, () => void>} actions
 */
export function onKeys(actions) {
  return (/** @type {KeyboardEvent} */ event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  };
}
