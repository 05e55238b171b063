// A long text, a page at a time, in which the reader can search for a token and choose one.

/** @import { Content } from "#page/base/dom.js" */
/** @import { Vocabulary } from "#page/data/vocabulary.js" */
import { Choice, derived, watch } from "#page/base/address.js";
import { button, onKeys, pager } from "#page/base/controls.js";
import { el, fill, lines } from "#page/base/dom.js";
import { fitted } from "#page/base/fitting.js";
import { formatCount } from "#page/base/format.js";
import { clamp, indices, partitionPoint, startsOf } from "#page/base/numbers.js";
import { matchesIn } from "#page/text/search.js";

/**
 * @typedef {object} Passage
 * @property {string} title
 * @property {(number | null)[]} ids
 * @property {Content} [lead] Stands before the tokens, and cannot be chosen
 * @property {number} [promptLength] This many of the tokens are greyed
 */

const PAGE_TOKENS = 1500;

/** Tokens are numbered through all passages. */
export class Reader {
  /**
   * @param {string} prefix Begins the names of the chosen token and of the search in the address
   * @param {Passage[]} passages They must have at least one token
   * @param {Vocabulary} vocabulary
   */
  constructor(prefix, passages, vocabulary) {
    this.passages = passages;
    this.vocabulary = vocabulary;
    this.starts = startsOf(passages.map(({ ids }) => ids));
    this.length = passages.reduce((sum, { ids }) => sum + ids.length, 0);
    const parse = (/** @type {string} */ text) => (/^\d+$/.test(text) && +text < this.length ? +text : undefined);
    this.token = new Choice(`${prefix}token`, { initial: 0, parse, isCursor: true });
    this.query = new Choice(`${prefix}search`, { initial: "", parse: (text) => text, isCursor: true });
    this.matches = derived([this.query], () => this.search(this.query.value));
    /** @type {Map<number, HTMLElement>} The tokens of the page that is shown. */
    this.spans = new Map();
    /** @type {(span: HTMLElement, token: number) => void} */
    this.paint = () => {};

    const step = (/** @type {number} */ by) => () => this.token.set(clamp(this.token.value + by, 0, this.length - 1));
    this.box = el("div.text", {
      tabindex: 0,
      role: "application",
      "aria-label": "The text. The left and right arrow keys choose a token",
      keydown: onKeys({
        ArrowLeft: step(-1),
        ArrowRight: step(1),
        PageUp: step(-PAGE_TOKENS),
        PageDown: step(PAGE_TOKENS),
      }),
      click: ({ target }) => target.dataset.token && this.token.set(Number(target.dataset.token)),
    });
    this.pages = pager(this.length, PAGE_TOKENS, "Tokens", (start, end) => this.showPage(start, end));
    // The box can scroll to a token only once it is on the page.
    const frame = fill(
      fitted("frame", () => this.scrollToChosen()),
      this.box,
    );
    this.element = el("div.reader", {}, this.searchControls(), frame, this.pages.element);
    this.element.toggleAttribute("data-linked", this.token.value > 0 || this.query.value !== "");
    watch([this.token], () => this.showChosen());
    watch([this.query], () => this.markTokens());
  }

  /**
   * Has `paint` style each token that is shown, now and whenever one of the inputs changes.
   * @param {Choice<any>[]} inputs
   * @param {(span: HTMLElement, token: number) => void} paint
   */
  paintWith(inputs, paint) {
    this.paint = paint;
    watch(inputs, () => this.markTokens());
  }

  /**
   * Returns the index of a token's passage, and the token's index within it.
   * @param {number} token
   */
  placeOf(token) {
    const passage = partitionPoint(this.starts.length, (index) => this.starts[index] <= token) - 1;
    return { passage, offset: token - this.starts[passage] };
  }

  /**
   * Chooses a token from elsewhere on the page, and brings the keyboard's focus to it.
   * @param {number} token
   */
  visit(token) {
    this.token.set(token);
    this.showChosen();
    this.box.focus({ preventScroll: true });
    this.element.scrollIntoView({ block: "center" });
  }

  /**
   * Chooses the nearest of some tokens after the chosen one, or before it. It goes round at the text's ends.
   * @param {number[]} tokens In ascending order
   * @param {1 | -1} direction
   */
  stepAmong(tokens, direction) {
    const from = this.token.value;
    const next = direction > 0 ? tokens.find((token) => token > from) : tokens.findLast((token) => token < from);
    this.token.set(next ?? tokens.at(direction > 0 ? 0 : -1) ?? from);
  }

  /** @param {string} query */
  search(query) {
    if (query === "") return [];
    return this.passages.flatMap(({ ids }, index) => {
      const start = this.starts[index];
      const matches = matchesIn(this.vocabulary.texts(ids), query);
      return matches.map(({ first, last }) => ({ first: start + first, last: start + last }));
    });
  }

  searchControls() {
    const firsts = () => this.matches().map(({ first }) => first);
    const field = /** @type {HTMLInputElement} */ (
      el("input", { type: "search", placeholder: "Find a token or a word", "aria-label": "Find in the text" })
    );
    field.addEventListener("input", () => {
      this.query.set(field.value);
      this.token.set(firsts()[0] ?? this.token.value);
    });
    field.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.stepAmong(firsts(), event.shiftKey ? -1 : 1);
    });
    const status = el("span.matches", { role: "status" });
    const steps = el(
      "span.steps",
      {},
      button("Previous match", () => this.stepAmong(firsts(), -1)),
      button("Next match", () => this.stepAmong(firsts(), 1)),
    );
    watch([this.query, this.token], () => {
      const [query, count, at] = [this.query.value, this.matches().length, firsts().indexOf(this.token.value)];
      if (field.value !== query) field.value = query;
      steps.hidden = count === 0;
      fill(status, query !== "" && [at >= 0 && `${formatCount(at + 1)} of `, `${formatCount(count)} found`]);
    });
    return el("div.controls", {}, field, steps, status);
  }

  showChosen() {
    const token = this.token.value;
    if (!this.spans.has(token)) this.pages.turnTo(Math.floor(token / PAGE_TOKENS));
    this.box.querySelector(".chosen")?.classList.remove("chosen");
    this.spans.get(token)?.classList.add("chosen");
    this.scrollToChosen();
  }

  scrollToChosen() {
    const [span, { scrollTop, clientHeight }] = [this.spans.get(this.token.value), this.box];
    if (span && (span.offsetTop < scrollTop || span.offsetTop + span.offsetHeight > scrollTop + clientHeight)) {
      this.box.scrollTop = span.offsetTop - clientHeight / 2;
    }
  }

  markTokens() {
    const matches = this.matches();
    for (const [token, span] of this.spans) {
      const match = matches[partitionPoint(matches.length, (index) => matches[index].last < token)];
      span.classList.toggle("found", match?.first <= token);
      span.classList.toggle("chosen", token === this.token.value);
      this.paint(span, token);
    }
  }

  /**
   * @param {number} start
   * @param {number} end
   */
  showPage(start, end) {
    const [first, last] = [this.placeOf(start).passage, this.placeOf(end - 1).passage];
    this.spans.clear();
    const views = indices(last - first + 1).map((index) => this.passageView(first + index, start, end));
    fill(this.box, views).scrollTop = 0;
    this.markTokens();
  }

  /**
   * Returns the part of a passage that lies between two tokens.
   * @param {number} index
   * @param {number} start
   * @param {number} end
   */
  passageView(index, start, end) {
    const [{ title, ids, lead, promptLength = 0 }, first] = [this.passages[index], this.starts[index]];
    const from = Math.max(0, start - first);
    const texts = this.vocabulary.texts(ids).slice(from, end - first);
    const spans = texts.map((text, at) => {
      const token = first + from + at;
      const span = el(from + at < promptLength ? "span.token.prompt" : "span.token", { "data-token": token });
      this.spans.set(token, span);
      return fill(span, lines(text));
    });
    return [el("h4", {}, title, from > 0 && ", continued"), el("p", {}, from === 0 && lead, spans)];
  }
}
