// What each expert causes: the map, the rankings, and one expert's figures and tokens.

const RANKED = 10;
const EFFECTS = [
  { field: "kl", name: "KL", kind: "log", format: formatNumber, title: "KL, nats a token (log scale)" },
  {
    field: "delta_nll",
    name: "ΔNLL",
    kind: "signed",
    format: formatChange,
    title: "ΔNLL, nats a token (log away from 0)",
  },
];
const PROXIES = [
  { field: "reap", name: "REAP", kind: "log", format: formatNumber, title: "REAP (log scale)" },
  { field: "frequency", name: "Frequency", kind: "log", format: formatShare, title: "Share of tokens (log scale)" },
  { field: "mean_gate", name: "Mean gate", kind: "log", format: formatNumber, title: "Mean gate (log scale)" },
  { field: "mean_norm", name: "Mean norm", kind: "log", format: formatNumber, title: "Mean norm (log scale)" },
];
const PEAK_HINT = "Of the prediction after the marked token, in nats";
const ESTIMATED_PEAK_HINT = "In nats. An estimate is of what the expert's work at the marked token does to all later predictions";
const KL_HINT = "KL(untouched ‖ altered), in nats a token";

/**
 * The whole corpus and each value of a label, with a way to get their rows.
 * @param {Table} whole
 * @param {Table | undefined} byLabel
 * @returns {{parts: {name: string, rows: () => Row[]}[], notice: Content}}
 */
function corpusParts(whole, byLabel) {
  const parts = [{ name: "all items", rows: () => whole.rows() }];
  if (!byLabel) return { parts, notice: null };
  const refusal = (why) => ({
    parts,
    notice: caution(`There is no filter by label: ${why}. The run folder has ${byLabel.name}.`),
  });
  if (byLabel.isCut) return refusal(`its ${formatCount(byLabel.total)} rows are too many for a report`);
  const [labels, values] = [byLabel.column("label"), byLabel.column("value")];
  const groups = new Map();
  labels.forEach((label, index) => {
    const key = JSON.stringify([label, values[index]]);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(index);
  });
  // Values that were cut short, or read from CSV, can run together.
  if ([...groups.values()].some((group) => group.length !== whole.total))
    return refusal("some values cannot be told apart");
  const partOf = (group) => ({
    name: formatGroup({ label: labels[group[0]], value: values[group[0]] }),
    rows: () => byLabel.rows(group),
  });
  return { parts: parts.concat([...groups.values()].map(partOf)), notice: null };
}

/**
 * @param {{name: string}[]} parts
 * @param {(index: number) => void} choose
 * @returns {Content}
 */
function labelFilter(parts, choose) {
  return (
    parts.length > 1 &&
    dropDown(
      "Items",
      parts.map(({ name }) => name),
      choose,
    ).element
  );
}

/** @param {Row} cell */
function isSampled(cell) {
  return cell.scope === "token" && cell.rerun < cell.changed;
}

class SweepView {
  /** @param {Report} report */
  constructor(report) {
    this.report = report;
    this.scope = report.summary.scope ?? null;
    this.isCausal = this.scope !== null;
    this.isEstimate = report.summary.method === "gradient";
    this.kl = this.isEstimate ? "estimated KL" : "KL";
    const asEstimate = (effect) => ({ ...effect, name: `Estimated ${effect.name}`, title: `Estimated ${effect.title}` });
    this.measures = this.isCausal ? [...(this.isEstimate ? EFFECTS.map(asEstimate) : EFFECTS), ...PROXIES] : PROXIES;
    [this.measure] = this.measures;
    const cells = report.table("cells");
    const distinct = (name) => [...new Set(cells.column(name))].sort((a, b) => a - b);
    [this.layers, this.experts] = [distinct("layer"), distinct("expert")];
    this.rowOf = new Map(this.layers.map((layer, row) => [layer, row]));
    this.columnOf = new Map(this.experts.map((expert, column) => [expert, column]));
    const { parts, notice } = corpusParts(cells, report.table("cells_by_label"));
    Object.assign(this, { parts, filterNotice: notice });

    this.detail = el("div.panel.card.cell-detail");
    this.peaks = el("div.panel.peaks");
    this.rankings = el("div.halves");
    this.scatter = new Chart((width) => this.drawScatter(width));
    this.map = new HeatMap({
      rows: { title: "Layer", names: this.layers },
      columns: { title: "Expert", names: this.experts },
      values: () => this.cells.map((cell) => this.valueOf(cell)),
      colouring: (values) =>
        figureColouring(values, { ...this.measure, format: formatTick, missing: this.missingMeaning() }),
      describe: (index) => this.describe(this.cells[index]),
      onChoice: () => this.showChosen(),
    });
    this.showPart(parts[0]);
    // The least safe cell is the strongest at either scope.
    this.map.choose(this.indexOf(this.safest().at(-1) ?? this.cells[0]));
  }

  /** A cell's index in `cells`, and on the map. */
  indexOf({ layer, expert }) {
    return this.rowOf.get(layer) * this.experts.length + this.columnOf.get(expert);
  }

  /** A frequency of 0 is measured, but the expert is still one that the corpus says nothing about. */
  valueOf(cell) {
    return cell.routed === 0 ? null : (cell[this.measure.field] ?? null);
  }

  missingMeaning() {
    const isUnsampled = (cell) => !cell.unobserved && isMissing(this.valueOf(cell));
    return this.cells.some(isUnsampled) ? "unobserved or not measured: effect unknown" : "unobserved: effect unknown";
  }

  describe(cell) {
    const { name, field, format } = this.measure;
    if (!isMissing(this.valueOf(cell))) return `${formatCell(cell)} has ${name} ${format(cell[field])}`;
    return `${formatCell(cell)} is ${cell.unobserved ? "unobserved" : "not measured"}`;
  }

  /** Shows the figures of the whole corpus, or of one label's items. */
  showPart(part) {
    const rows = part.rows();
    this.part = part;
    // A swap has no row for the expert that is the replacement.
    this.cells = this.layers.flatMap((layer) => this.experts.map((expert) => ({ layer, expert, isUnswept: true })));
    const isConfirmation = (row) => (this.isEstimate ? row.method === "exact" : (row.scope ?? null) !== this.scope);
    rows.filter((row) => !isConfirmation(row)).forEach((row) => (this.cells[this.indexOf(row)] = row));
    rows.filter(isConfirmation).forEach((row) => (this.cells[this.indexOf(row)].confirmed = row));
    this.showRankings();
    this.showMeasure(this.measure);
  }

  showMeasure(measure) {
    this.measure = measure;
    this.map.chart.redraw();
    this.scatter.redraw();
    if (this.map.chosen !== null) this.showChosen();
  }

  /** The measured cells, by KL or with proxies alone by REAP. */
  strongest() {
    const { field } = this.measures[0];
    return sortedRows(
      this.cells.filter((cell) => !isMissing(cell[field])),
      (cell) => cell[field],
      -1,
    );
  }

  /** As in pruning, an exact figure takes the place of an estimate, and of two scopes the larger figure counts. */
  safest() {
    const { field } = this.measures[0];
    const worst = (cell) => {
      const [first, again] = [numberOf(cell[field]), numberOf(cell.confirmed?.[field])];
      return this.isEstimate ? (again ?? first) : Math.max(first, again ?? -Infinity);
    };
    return sortedRows(
      this.cells.filter((cell) => !isMissing(cell[field]) && Number.isFinite(worst(cell))),
      worst,
      1,
    );
  }

  /** Chooses a cell from elsewhere on the page, and brings its figures into view. */
  visit(cell) {
    this.map.choose(this.indexOf(cell));
    this.detail.scrollIntoView({ block: "nearest" });
  }

  showRankings() {
    const ranking = (name, title, cells, ...notes) => {
      const rows = cells.slice(0, RANKED);
      const confirmedKl = (cell) => cell.confirmed?.kl;
      const columns = measuredColumns(rows, [
        {
          title: "Expert",
          show: (cell) => el("button.link", { type: "button", click: () => this.visit(cell) }, formatCell(cell)),
        },
        column(this.isEstimate ? "KL, estimated" : "KL", "kl", formatNumber, KL_HINT),
        {
          title: this.isEstimate ? "Exact" : "Confirmed",
          hint: "The exact KL at sequence scope",
          value: confirmedKl,
          show: (cell) => formatNumber(confirmedKl(cell)),
        },
        ...intervalColumns(rows),
        !this.isCausal && column("REAP", "reap"),
        !this.isCausal && column("Mean gate", "mean_gate"),
        !this.isCausal && column("Mean norm", "mean_norm"),
        column("Tokens", "routed", formatCount, "The tokens that chose the expert"),
      ]);
      return panel(name, title, tableView(rows, columns), notes);
    };
    const within = this.part === this.parts[0] ? "" : `, for ${this.part.name}`;
    const [strongest, safest] = [this.strongest(), this.safest()];
    const unknown = this.cells.filter((cell) => !cell.isUnswept).length - strongest.length;
    fill(
      this.rankings,
      ranking("strongest", this.isCausal ? `The strongest, by ${this.kl}${within}` : `The largest REAP${within}`, strongest),
      ranking(
        "safest",
        this.isCausal ? `The safest to remove alone, by ${this.kl}${within}` : `The smallest REAP${within}`,
        safest,
        unknown > 0 &&
          caution(`${counted(unknown, "expert")} without a figure cannot be ranked. Unobserved is not harmless.`),
        this.scope === "token" &&
          note("Token scope understates an expert that acts through later tokens, or in a prompt."),
      ),
    );
  }

  drawScatter(width) {
    // Frequency against itself would say nothing.
    const { field, name, kind, title, format } = this.measure.field === "frequency" ? this.measures[0] : this.measure;
    const measured = this.cells.filter((cell) => cell.routed > 0 && !isMissing(cell[field]));
    const fits = (cell) => Number.isFinite(cell[field]) && (kind === "signed" || cell[field] > 0);
    const points = measured.filter(fits).map((cell) => ({ x: cell.frequency, y: cell[field], cell }));
    this.ringChosen = null;
    if (points.length === 0) return note(`No expert has a ${name} to draw.`);
    const { element, ring } = scatterPlot(points, {
      width,
      xTitle: "Share of tokens that chose the expert (log scale)",
      yTitle: title,
      isSigned: kind === "signed",
      describe: ({ cell }) =>
        `${formatCell(cell)} has ${name} ${format(cell[field])}, and ${formatShare(cell.frequency)} of the tokens`,
      choose: ({ cell }) => this.visit(cell),
    });
    this.ringChosen = () => ring(points.find(({ cell }) => cell === this.cells[this.map.chosen]));
    this.ringChosen();
    const undrawn = measured.length - points.length;
    return [
      this.part !== this.parts[0] && note(`For ${this.part.name}.`),
      element,
      undrawn > 0 && note(`Not drawn: ${counted(undrawn, "expert")} whose ${name} has no place on this scale.`),
    ];
  }

  showChosen() {
    const cell = this.cells[this.map.chosen];
    fill(
      this.detail,
      el("h3", {}, `Expert ${formatCell(cell)}`),
      this.part !== this.parts[0] && note(`For ${this.part.name}.`),
      this.figuresOf(cell),
    );
    fill(this.peaks, this.isCausal && this.peaksOf(cell));
    this.ringChosen?.();
  }

  figuresOf(cell) {
    if (cell.isUnswept) return caution("This expert was not swept.");
    const impact = (row) => [
      [row.method === "gradient" ? "KL, estimated" : "KL", formatNumber(row.kl)],
      [row.method === "gradient" ? "ΔNLL, estimated" : "ΔNLL", formatChange(row.delta_nll)],
      ["95% interval", formatInterval(row)],
      row.method === "gradient"
        ? ["First-order ΔNLL", formatChange(row.first_order_nll)]
        : [isSampled(row) ? "Flips, estimated" : "Flips", formatCount(row.flips)],
      !isMissing(row.noise_kl) && ["KL of noise alone", formatNumber(row.noise_kl)],
    ];
    return [
      cell.unobserved &&
        caution(`Unobserved: no ${cell.routed > 0 ? "scored " : ""}token reached it, so its effect is unknown.`),
      factList("facts", [
        ...(this.isCausal ? impact(cell) : []),
        !isMissing(cell.replacement) && ["Swapped for expert", cell.replacement],
        ["Tokens that chose it", `${formatCount(cell.routed)} (${formatShare(cell.frequency)})`],
        isSampled(cell) && ["Tokens sampled", `${formatCount(cell.rerun)} of ${formatCount(cell.changed)}`],
        ["Mean gate", formatNumber(cell.mean_gate)],
        ["Mean norm", formatNumber(cell.mean_norm)],
        ["REAP", formatNumber(cell.reap)],
      ]),
      cell.confirmed &&
        el(
          "div.confirmed",
          {},
          el("h4", {}, this.isEstimate ? "Measured exactly" : "Confirmed at sequence scope"),
          factList("facts", impact(cell.confirmed)),
        ),
    ];
  }

  peaksOf(cell) {
    const { peaks, vocabulary } = this.report;
    const rows = peaks
      .filter(({ layer, expert }) => layer === cell.layer && expert === cell.expert)
      .map((peak) => ({ ...peak, ...vocabulary.context(peak) }));
    const columns = [
      { title: "Text, up to the token", show: (row) => row.element },
      { title: "Next token", show: (row) => vocabulary.chip(row.next) },
      column("KL there", "kl", formatNumber, this.isEstimate ? ESTIMATED_PEAK_HINT : PEAK_HINT),
      rows.some((row) => row.scope !== this.scope) && column("Scope", "scope"),
      this.isEstimate && column("Method", "method"),
      ...this.report.placeColumns(),
    ];
    const reach = this.part === this.parts[0] ? "" : " These are from all items, whatever the filter.";
    return [
      el("h3", {}, `The tokens that ${formatCell(cell)} matters most for`),
      rows.length === 0
        ? note("The report has no such token for this expert.")
        : [
            note(`Where its removal changes the prediction most. Each item offers only its strongest token.${reach}`),
            tableView(rows, columns.filter(Boolean)),
          ],
    ];
  }

  agreement() {
    const rows = (this.report.summary.agreement ?? []).filter(({ effect }) => effect === "kl");
    const nameOf = (field) => PROXIES.find((proxy) => proxy.field === field)?.name ?? field;
    const rank = (value) => (Number.isFinite(value) ? value.toFixed(2) : formatNumber(value));
    const columns = [
      column("Proxy", "proxy", nameOf),
      column("Overall", "spearman", rank),
      column("Within layers", "spearman_within_layers", rank),
    ];
    const meaning = note(
      `Spearman's rank correlation with the ${this.kl}, over all items. Pruning depends on the ranks within layers.`,
    );
    return rows.length > 0 && panel("card.agreement", "Would a proxy have done?", meaning, tableView(rows, columns));
  }

  contrasts() {
    const rows = this.report.summary.contrasts ?? [];
    const ends = (row) => ({ delta_nll_low: row.contrast_low, delta_nll_high: row.contrast_high });
    const columns = [
      { title: "Items", value: formatGroup, show: formatGroup },
      {
        title: "Expert",
        show: (cell) => el("button.link", { type: "button", click: () => this.visit(cell) }, formatCell(cell)),
      },
      column("KL there", "kl", formatNumber, KL_HINT),
      column("KL elsewhere", "rest_kl", formatNumber, KL_HINT),
      column("Contrast", "contrast", formatChange),
      { title: "95% interval", value: (row) => row.contrast_low, show: (row) => formatInterval(ends(row)) },
    ];
    const meaning = note(
      `The experts whose ${this.kl} on some items most exceeds that on all others. ` +
        "They are the largest of many, so expect smaller contrasts on new text.",
    );
    return rows.length > 0 && section("contrasts", "Contrasts", meaning, tableView(rows, columns, 25));
  }

  sections() {
    const { mode, items, tokens } = this.report.summary;
    const corpus = `${counted(tokens, "scored token")} in ${counted(items, "item")}`;
    const controls = el(
      "div.controls",
      {},
      dropDown(
        "Figure",
        this.measures.map(({ name }) => name),
        (index) => this.showMeasure(this.measures[index]),
      ).element,
      labelFilter(this.parts, (index) => this.showPart(this.parts[index])),
    );
    const how = this.isEstimate
      ? `Gradients estimate what taking each expert out alone (${mode}) would do`
      : `Each expert was taken out alone (${mode}, at ${this.scope} scope)`;
    const meaning = this.isCausal
      ? `${how}, over ${corpus}. ` +
        "KL is how far the predictions move, and ΔNLL how much worse they get." +
        (this.isEstimate ? " An interval is over items, and leaves out the error of the estimate itself." : "")
      : "Nothing was taken out, so these are not effects. REAP is the mean of gate times output norm. " +
        `The corpus has ${corpus}.`;
    const sampling =
      this.cells.some(isSampled) &&
      caution(
        "Effects are estimated from a sample of each expert's tokens, which usually misses the worst and falls short.",
      );
    const layout = this.experts.length > WIDE_MAP ? "div.stacked" : "div.with-aside";
    const mapAndDetail = el(layout, {}, el("div", {}, controls, this.filterNotice, this.map.element), this.detail);
    const chance =
      this.isCausal &&
      note("Each interval is for one expert: among many without any effect, one in twenty still excludes 0.");
    return [
      section(
        "map",
        this.isCausal ? "Causal map" : "Map of proxies",
        note(meaning),
        sampling,
        mapAndDetail,
        this.peaks,
      ),
      section("rankings", this.isCausal ? "Strongest and safest" : "Largest and smallest", chance, this.rankings),
      this.contrasts(),
      section(
        "frequency",
        `${this.isCausal ? "Effect" : "Proxies"} against frequency`,
        el("div.with-aside", {}, this.scatter.element, this.agreement()),
      ),
    ];
  }
}

/** @param {Row} figures */
function intervalDetail(figures) {
  return isMissing(figures.delta_nll_low) ? "no interval" : `95%: ${formatInterval(figures)}`;
}

/** @param {Report} report */
function sweepSections(report) {
  if (report.summary.together) return [setsSection(report)];
  return report.table("cells")?.length > 0 ? new SweepView(report).sections() : [];
}
