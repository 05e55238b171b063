// Builds elements. All text reaches the page as text nodes through here, so none of it can become markup.

/** @typedef {Node | string | number | null | undefined | false | Contents} Content */
/** @typedef {Content[]} Contents */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => void)>} Attributes */

const UNSEEN = /[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Noncharacter_Code_Point}]/gu;
const SIGNS = new Map([
  ["\n", "↵"],
  ["\t", "⇥"],
]);

/**
 * Spells out the characters that would hide, or reorder the text around them.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(UNSEEN, (character) => {
    const code = Number(character.codePointAt(0)).toString(16).toUpperCase();
    return SIGNS.get(character) ?? `⟨U+${code.padStart(4, "0")}⟩`;
  });
}

/**
 * @param {Content} content
 * @returns {(Node | string)[]}
 */
function nodesOf(content) {
  if (content === null || content === undefined || content === false) return [];
  if (Array.isArray(content)) return content.flatMap(nodesOf);
  return [content instanceof Node ? content : visible(String(content))];
}

/**
 * Returns the text that some content would show.
 * @param {Content} content
 */
export function textOf(content) {
  return nodesOf(content)
    .map((node) => (node instanceof Node ? node.textContent : node))
    .join("");
}

/**
 * Replaces an element's children, leaving out null, undefined and false.
 * @template {Element} E
 * @param {E} element
 * @param {...Content} content
 */
export function fill(element, ...content) {
  element.replaceChildren(...nodesOf(content));
  return element;
}

/**
 * @param {Element} element
 * @param {Attributes} attributes A function listens to the event of that name, and null leaves the attribute out
 */
function assign(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== undefined) element.setAttribute(name, visible(String(value)));
  }
}

/**
 * @param {string} selector A tag with any classes, such as "p.note"
 * @param {Attributes} attributes
 * @param {...Content} content
 */
export function el(selector, attributes = {}, ...content) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  assign(element, attributes);
  return fill(element, content);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {...Content} content
 */
export function svg(tag, attributes = {}, ...content) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  assign(element, attributes);
  return fill(element, content);
}

/**
 * Returns text whose line breaks both show and break.
 * @param {string} text
 * @returns {Content}
 */
export function lines(text) {
  return text.split(/(?<=\n)/).map((line) => [line, line.endsWith("\n") && el("br")]);
}
