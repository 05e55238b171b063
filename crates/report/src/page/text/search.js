// Finds words in text that is cut into tokens.

import { partitionPoint, startsOf } from "#page/base/numbers.js";

/**
 * Returns the first and the last token of each match. Case does not matter, and a match may span tokens.
 * @param {string[]} texts The text of each token
 * @param {string} query
 */
export function matchesIn(texts, query) {
  // A letter's lower case may be longer than the letter, so the offsets are those of the lowered tokens.
  const lowered = texts.map((text) => text.toLowerCase());
  const [whole, starts, wanted] = [lowered.join(""), startsOf(lowered), query.toLowerCase()];
  const tokenAt = (/** @type {number} */ offset) => partitionPoint(starts.length, (at) => starts[at] <= offset) - 1;
  /** @type {{first: number, last: number}[]} */
  const matches = [];
  for (let at = wanted ? whole.indexOf(wanted) : -1; at >= 0; at = whole.indexOf(wanted, at + wanted.length)) {
    const [first, last] = [tokenAt(at), tokenAt(at + wanted.length - 1)];
    if (matches.at(-1)?.first !== first) matches.push({ first, last });
  }
  return matches;
}
