// Where the tokens went: the load on each expert, and the text with each token's experts.

const EMPTY_SLOT = 0xffff;
const TEXT_PAGE = 1500;
const COMMON_TOKENS = 12;

/**
 * @param {string} base64 Of gzipped, little-endian u16
 * @param {number} length
 */
async function unpack(base64, length) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const plain = await new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
  if (plain.byteLength !== 2 * length) throw new Error(`the routes have ${plain.byteLength / 2} values, not ${length}`);
  return new Uint16Array(plain);
}

/**
 * A sign, three digits and a power of ten.
 * @param {number} code
 * @returns {number | null}
 */
function decodeFigure(code) {
  if (code === EMPTY_SLOT) return null;
  const size = (code & 0x7fff) - 1;
  return size < 0 ? 0 : Number(`${code & 0x8000 ? "-" : ""}${100 + (size % 900)}e${Math.floor(size / 900) - 26}`);
}

/** One route-dump. A `token` is an index among those shown, and a `row` an index in `layers`. */
class Routes {
  static async open(stored) {
    const routes = new Routes(stored);
    const rows = routes.ids.length * stored.layers.length;
    const sizes = { chosen: rows * stored.top_k, weights: rows * stored.top_k, margins: rows * 2 };
    const unpackField = async ([name, size]) => (routes[name] = size ? await unpack(stored[name], size) : []);
    await Promise.all(Object.entries(sizes).map(unpackField));
    return routes;
  }

  constructor({ probe, layers, experts, top_k, tokens, load, passes }) {
    Object.assign(this, { probe, layers, experts, topK: top_k, total: tokens, load, passes });
    this.ids = passes.flatMap((pass) => pass.tokens);
    let start = 0;
    this.starts = passes.map((pass) => (start += pass.tokens.length) - pass.tokens.length);
  }

  /** @param {number} token */
  placeOf(token) {
    const index = this.starts.findLastIndex((start) => start <= token);
    return { pass: this.passes[index], position: token - this.starts[index] };
  }

  /**
   * @param {number} token
   * @param {number} row
   */
  decision(token, row) {
    const at = token * this.layers.length + row;
    const slot = (rank) => ({
      expert: this.chosen[at * this.topK + rank],
      weight: decodeFigure(this.weights[at * this.topK + rank]),
    });
    return {
      row,
      slots: indices(this.topK)
        .map(slot)
        .map((slot) => (slot.expert === EMPTY_SLOT ? null : slot)),
      topMargin: decodeFigure(this.margins[2 * at]),
      cutMargin: decodeFigure(this.margins[2 * at + 1]),
    };
  }

  /** The tokens that chose an expert, in order, each with its weight. @returns {Map<number, number | null>} */
  tokensOf(row, expert) {
    const weights = new Map();
    for (let token = 0; token < this.ids.length; token++) {
      const first = (token * this.layers.length + row) * this.topK;
      for (let slot = first; slot < first + this.topK; slot++) {
        if (this.chosen[slot] !== expert) continue;
        // After a swap, an expert can hold two slots.
        const weight = decodeFigure(this.weights[slot]);
        weights.set(token, weights.has(token) ? weights.get(token) + weight : weight);
      }
    }
    return weights;
  }
}

/** The text, a page at a time. */
class TextView {
  /**
   * @param {Routes} routes
   * @param {Vocabulary} vocabulary
   * @param {(token: number) => void} onChoice
   */
  constructor(routes, vocabulary, onChoice) {
    Object.assign(this, { routes, vocabulary, onChoice, chosen: 0, lit: new Map(), spans: new Map() });
    const step = (by) => () => this.choose(clamp(this.chosen + by, 0, routes.ids.length - 1));
    this.box = el("div.text", {
      tabindex: 0,
      role: "application",
      "aria-label": "The text. The left and right arrow keys choose a token",
      keydown: onKeys({
        ArrowLeft: step(-1),
        ArrowRight: step(1),
        PageUp: step(-TEXT_PAGE),
        PageDown: step(TEXT_PAGE),
      }),
      click: ({ target }) => target.dataset.token && this.choose(Number(target.dataset.token)),
    });
    this.pages = pager(routes.ids.length, TEXT_PAGE, "Tokens", (start, end) => this.showPage(start, end));
    this.element = el("div", {}, this.box, this.pages.element);
  }

  /** @param {number} token */
  choose(token) {
    this.spans.get(this.chosen)?.classList.remove("chosen");
    this.chosen = token;
    if (!this.spans.has(token)) this.pages.turnTo(Math.floor(token / TEXT_PAGE));
    const span = this.spans.get(token);
    span.classList.add("chosen");
    const below = span.offsetTop - this.box.scrollTop;
    if (below < 0 || below > this.box.clientHeight - span.offsetHeight)
      this.box.scrollTop = span.offsetTop - this.box.clientHeight / 2;
    this.onChoice(token);
  }

  /** @param {Map<number, number | null>} weights By token */
  light(weights) {
    this.lit = weights;
    this.heaviest = [...weights.values()].reduce((most, weight) => Math.max(most, Math.abs(weight)), 0) || 1;
    this.paint();
  }

  paint() {
    for (const [token, span] of this.spans) {
      const isLit = span.classList.toggle("lit", this.lit.has(token));
      if (isLit) span.style.setProperty("--weight", Math.abs(this.lit.get(token)) / this.heaviest);
    }
  }

  showPage(start, end) {
    const { passes, starts } = this.routes;
    this.spans.clear();
    const isOnPage = (index) => starts[index] < end && starts[index] + passes[index].tokens.length > start;
    const stretch = (index) =>
      this.passView(passes[index], starts[index], Math.max(0, start - starts[index]), end - starts[index]);
    fill(this.box, indices(passes.length).filter(isOnPage).map(stretch));
    this.box.scrollTop = 0;
    this.spans.get(this.chosen)?.classList.add("chosen");
    this.paint();
  }

  /** The positions from `from` and before `to`, of a pass whose first token is `first`. */
  passView(pass, first, from, to) {
    const texts = this.vocabulary.texts(pass.tokens);
    const tokenView = (text, index) => {
      const position = from + index;
      const isPrompt = pass.prompt_length > 1 && position < pass.prompt_length;
      const span = el(isPrompt ? "span.token.prompt" : "span.token", { "data-token": first + position }, lines(text));
      this.spans.set(first + position, span);
      return span;
    };
    const title = el("h4", {}, passName(pass), from > 0 && `, from position ${from}`);
    return [title, el("p", {}, texts.slice(from, to).map(tokenView))];
  }
}

function passName({ item, id, choice }) {
  return `Item ${item}${hasOwnId(item, id) ? ` (${formatName(id)})` : ""}${isMissing(choice) ? "" : `, choice ${choice}`}`;
}

/**
 * A token's experts in every layer.
 * @param {Routes} routes
 * @param {(cell: number) => void} chooseCell
 */
function tokenDetail(routes, token, vocabulary, chooseCell) {
  const { pass, position } = routes.placeOf(token);
  const decisions = routes.layers.map((_, row) => routes.decision(token, row));
  const figure = (value) => formatNumber(value, 3);
  const slotView = ({ row, slots }, rank) => {
    if (slots[rank] === null) return el("span.muted", { title: "empty slot" }, NOT_MEASURED);
    const { expert, weight } = slots[rank];
    const cell = row * routes.experts + expert;
    const attributes = { type: "button", "data-cell": cell, click: () => chooseCell(cell) };
    return el("button.slot", attributes, el("b", {}, expert), " ", el("small", {}, figure(weight)));
  };
  const columns = [
    { title: "Layer", value: ({ row }) => row, show: ({ row }) => routes.layers[row] },
    column("Top", "topMargin", figure, "Top margin: the best score's lead over the second"),
    column("Cut", "cutMargin", figure, "Cut margin: the lead of the last expert in over the first one out"),
    {
      title: "Experts and weights, best first",
      show: (decision) =>
        el(
          "div.slots",
          {},
          indices(routes.topK).map((rank) => slotView(decision, rank)),
        ),
    },
  ];
  return [
    el("h3", { "aria-live": "polite" }, "Token ", vocabulary.chip(routes.ids[token])),
    note(`${passName(pass)}, position ${position}. The top and cut margins say how close each router's decision was.`),
    tableView(decisions, columns, decisions.length),
  ];
}

/**
 * An expert's load, and its tokens in the shown text.
 * @param {Routes} routes
 * @param {TextView} text
 */
function expertDetail(routes, row, expert, vocabulary, text) {
  const tokens = [...text.lit.keys()];
  const counts = new Map();
  tokens.forEach((token) => counts.set(routes.ids[token], (counts.get(routes.ids[token]) ?? 0) + 1));
  const commonest = [...counts].sort((a, b) => b[1] - a[1]).slice(0, COMMON_TOKENS);
  const load = routes.load[row][expert];
  const previous = () => text.choose(tokens.findLast((token) => token < text.chosen) ?? tokens.at(-1));
  const next = () => text.choose(tokens.find((token) => token > text.chosen) ?? tokens[0]);
  return [
    el("h3", {}, `Expert ${formatCell({ layer: routes.layers[row], expert })}`),
    factList("facts", [
      ["Times chosen", formatCount(load)],
      ["Load", formatShare(load / routes.total)],
      ["An even load", formatShare(routes.topK / routes.experts)],
      ["Tokens lit in the text", formatCount(tokens.length)],
    ]),
    tokens.length > 0 && [
      el("h4", {}, "Its commonest tokens in the text"),
      el(
        "p.commonest",
        {},
        commonest.map(([id, count]) => el("span", {}, vocabulary.chip(id), ` ×${formatCount(count)}`)),
      ),
      el("div.controls", {}, button("Its previous token", previous), button("Its next token", next)),
    ],
  ];
}

/**
 * @param {Routes} routes
 * @param {number} index Among the run's route-dumps
 * @param {Report} report
 */
function routesSection(routes, index, { vocabulary, routes: all }) {
  const [id, title] = [
    index ? `routes-${index + 1}` : "routes",
    all.length > 1 ? `Routes from ${routes.probe}` : "Routes",
  ];
  if (routes.layers.length === 0 || routes.total === 0) return section(id, title, note("No token was routed."));
  const [expertPanel, tokenPanel] = [el("div.panel.card.expert-detail"), el("div.panel.card.token-detail")];
  const counts = routes.load.flat();
  const cellOf = (cell) => [Math.floor(cell / routes.experts), cell % routes.experts];
  const markSlots = () =>
    tokenPanel
      .querySelectorAll(".slot")
      .forEach((slot) => slot.setAttribute("aria-pressed", Number(slot.dataset.cell) === map.chosen));
  // Sorting the token's table makes its buttons anew.
  tokenPanel.addEventListener("click", markSlots);

  const text = new TextView(routes, vocabulary, (token) => {
    const scrolled = tokenPanel.querySelector(".scroll")?.scrollTop ?? 0;
    fill(
      tokenPanel,
      tokenDetail(routes, token, vocabulary, (cell) => map.choose(cell)),
    );
    tokenPanel.querySelector(".scroll").scrollTop = scrolled;
    markSlots();
  });
  const map = new HeatMap({
    rows: { title: "Layer", names: routes.layers },
    columns: { title: "Expert", names: indices(routes.experts) },
    values: () => counts.map((count) => (count === 0 ? null : count / routes.total)),
    colouring: (values) =>
      figureColouring(values, {
        kind: "linear",
        title: "Load: times chosen, per token",
        missing: "never chosen",
        format: (share) => `${formatTick(100 * share)}%`,
      }),
    describe: (cell) => {
      const [row, expert] = cellOf(cell);
      const load = `chosen ${counted(counts[cell], "time")} (${formatShare(counts[cell] / routes.total)})`;
      return `${formatCell({ layer: routes.layers[row], expert })} was ${load}`;
    },
    onChoice: (cell) => {
      text.light(routes.tokensOf(...cellOf(cell)));
      fill(expertPanel, expertDetail(routes, ...cellOf(cell), vocabulary, text));
      markSlots();
    },
  });
  fill(expertPanel, el("h3", {}, "Expert"), note("Choose an expert on the map to light up its tokens in the text."));
  const shown = routes.ids.length;
  if (shown > 0) text.choose(0);

  const help =
    "Choose a token to see its experts. " +
    "The chosen expert's tokens are lit, more strongly the more it weighs. Prompts are grey.";
  return section(
    id,
    title,
    note(
      `Each of ${counted(routes.total, "token")} chose up to ${routes.topK} of ${routes.experts} experts in each layer.`,
    ),
    el(routes.experts > WIDE_MAP ? "div.stacked" : "div.with-aside", {}, map.element, expertPanel),
    shown < routes.total &&
      caution(
        `The text has the first ${formatCount(shown)} of ${counted(routes.total, "token")}, and the map covers all. `,
        el("code", {}, "kengine report DIR --tokens N"),
        " shows more.",
      ),
    shown > 0 && el("div.text-and-token", {}, panel("reader", "The text", note(help), text.element), tokenPanel),
  );
}
