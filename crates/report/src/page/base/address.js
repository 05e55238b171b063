// Keeps what the reader has chosen in the page's address, so that a link opens the same view and Back undoes a choice.

/** Browsers limit how often the address may change, and a held key would exceed that. */
const REPLACE_AFTER_MS = 100;

/** @type {Choice<any>[]} */
const choices = [];
/** @type {{inputs: Choice<any>[], update: () => void}[]} */
const watchers = [];
/** @type {Set<Choice<any>>} The choices that the current event has changed. */
const pending = new Set();
/** @type {Choice<any>[]} The choices that the newest entry of the history changed. */
let lastChanged = [];
/** @type {{timer: number, address: string} | null} */
let waitingReplacement = null;

/**
 * Something that the reader chooses, such as a figure or a cell.
 * @template T
 */
export class Choice {
  /**
   * @param {string} key The choice's name in the address
   * @param {object} options
   * @param {T} options.initial The value that an address leaves out
   * @param {(text: string) => T | undefined} options.parse Gives undefined for what this report does not have
   * @param {(value: T & {}) => string} [options.spell]
   * @param {boolean} [options.isCursor] Whether a run of changes makes only one entry in the history
   */
  constructor(key, { initial, parse, spell = String, isCursor = false }) {
    this.key = key;
    this.initial = initial;
    this.parse = parse;
    this.spell = spell;
    this.isCursor = isCursor;
    this.value = this.fromAddress();
    choices.push(this);
  }

  /** @returns {T} */
  fromAddress() {
    const text = requested().get(this.key);
    return (text === null ? undefined : this.parse(text)) ?? this.initial;
  }

  /**
   * All that one event sets is drawn once, and makes one entry in the history.
   * @param {T} value
   */
  set(value) {
    if (value === this.value) return;
    this.value = value;
    if (pending.size === 0) queueMicrotask(commit);
    pending.add(this);
  }
}

/**
 * Returns a choice among `options`, of which the first is the initial one.
 * @template T
 * @param {string} key
 * @param {T[]} options
 * @param {(option: T & {}) => string} spell
 * @returns {Choice<T>}
 */
export function oneOf(key, options, spell = String) {
  const parse = (/** @type {string} */ text) =>
    options.find((option) => option !== null && option !== undefined && spell(option) === text);
  return new Choice(key, { initial: options[0], parse, spell });
}

/**
 * Calls `update` now, and whenever one of the inputs changes.
 * @param {Choice<any>[]} inputs
 * @param {() => void} update
 */
export function watch(inputs, update) {
  watchers.push({ inputs, update });
  update();
}

/**
 * Returns a function that gives the result of `compute`, which runs again only when one of the inputs has changed.
 * @template T
 * @param {Choice<any>[]} inputs
 * @param {() => T} compute
 * @returns {() => T}
 */
export function derived(inputs, compute) {
  /** @type {{values: unknown[], result: T} | undefined} */
  let last;
  return () => {
    if (!last || last.values.some((value, index) => value !== inputs[index].value)) {
      last = { values: inputs.map(({ value }) => value), result: compute() };
    }
    return last.result;
  };
}

/**
 * Follows the Back button and edits of the address from now on.
 * @param {(ignored: string[]) => void} onRead Receives the parts of the address that name nothing in this report
 */
export function followAddress(onRead) {
  const ignored = () =>
    [...requested()]
      .filter(([key, text]) => text !== "" && choices.find((choice) => choice.key === key)?.parse(text) === undefined)
      .map(([key, text]) => `${key}=${text}`);
  addEventListener("popstate", () => {
    clearTimeout(waitingReplacement?.timer);
    [waitingReplacement, lastChanged] = [null, []];
    const changed = choices.filter((choice) => {
      const before = choice.value;
      choice.value = choice.fromAddress();
      return choice.value !== before;
    });
    notify(changed);
    onRead(ignored());
  });
  onRead(ignored());
}

function requested() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {Choice<any>[]} changed */
function notify(changed) {
  for (const { inputs, update } of watchers) {
    if (inputs.some((input) => changed.includes(input))) update();
  }
}

function commit() {
  const changed = [...pending];
  pending.clear();
  const chosen = choices.filter(({ value, initial }) => value !== initial);
  const fields = new URLSearchParams(chosen.map((choice) => [choice.key, choice.spell(choice.value)]));
  const address = `#${String(fields).replaceAll("%3A", ":")}`;
  clearTimeout(waitingReplacement?.timer);
  if (changed.every((choice) => choice.isCursor && lastChanged.includes(choice))) {
    waitingReplacement = { address, timer: setTimeout(replaceNow, REPLACE_AFTER_MS) };
  } else {
    replaceNow();
    write("pushState", address);
    lastChanged = changed;
  }
  notify(changed);
}

function replaceNow() {
  if (waitingReplacement) write("replaceState", waitingReplacement.address);
  waitingReplacement = null;
}

/**
 * @param {"pushState" | "replaceState"} method
 * @param {string} address
 */
function write(method, address) {
  try {
    history[method](null, "", address);
  } catch (error) {
    // A notebook shows the page in a frame that has no address of its own. The choices work without one.
    if (!(error instanceof DOMException && error.name === "SecurityError")) throw error;
  }
}
