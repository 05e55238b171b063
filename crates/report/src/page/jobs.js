// The sections of score, prune, run and record, and the tables that every report ends with.

const SCORE_FIGURES = [
  { name: "NLL", field: "nll", format: formatNumber },
  { name: "Perplexity", field: "perplexity", format: formatNumber },
  { name: "Token accuracy", field: "token_accuracy", format: formatShare },
  { name: "Choice accuracy", field: "choice_accuracy", format: formatShare },
  { name: "Choice accuracy per token", field: "choice_accuracy_per_token", format: formatShare },
];
const PRUNING_COLOURS = new Map([
  ["kept", "var(--kept)"],
  ["removed", "var(--accent)"],
  ["removed, unobserved", "var(--outlier)"],
]);

/**
 * The figures of a score, and what the change did if there was one.
 * @param {Row} figures
 * @returns {Content}
 */
function scoreTiles(figures) {
  const isAltered = !isMissing(figures.untouched_nll);
  const tile = ({ name, field, format }) => [
    name,
    format(figures[field]),
    isAltered && `untouched ${format(figures[`untouched_${field}`])}`,
  ];
  const questions = isMissing(figures.questions) ? "" : `, with ${counted(figures.questions, "question")}`;
  return [
    note(
      `Over ${counted(figures.tokens, "scored token")} in ${counted(figures.items, "item")}${questions}. `,
      "NLL and KL are in nats a token.",
    ),
    factList("tiles", [
      isAltered && ["KL", formatNumber(figures.kl), "from the untouched model"],
      isAltered && ["ΔNLL", formatChange(figures.delta_nll), intervalDetail(figures)],
      isAltered && ["Flips", formatCount(figures.flips), "of the likeliest token"],
      ...SCORE_FIGURES.filter(({ field }) => questions || !field.startsWith("choice")).map(tile),
    ]),
  ];
}

/** @param {Report} report */
function scoreSections(report) {
  const labels = report.table("labels");
  const rows = labels?.rows() ?? [];
  const columns = measuredColumns(rows, [
    { title: "Label", value: formatGroup, show: formatGroup },
    column("Items", "items", formatCount),
    column("Tokens", "tokens", formatCount),
    ...SCORE_FIGURES.map(({ name, field, format }) => column(name, field, format)),
    column("KL", "kl", formatNumber, KL_HINT),
    ...intervalColumns(rows),
    column("Flips", "flips", formatCount),
  ]);
  return [
    section(
      "score",
      "Score",
      scoreTiles(report.summary),
      report.against && note(`The untouched model here is ${report.against}.`),
    ),
    rows.length > 0 && section("labels", "By label", labels.cutNotice(), tableView(rows, columns)),
  ];
}

/** @param {Report} report */
function pruneSections({ summary }) {
  const { removed, unobserved, kept, joint } = summary;
  const layers = Object.keys(kept).map(Number);
  const removedFrom = new Map(layers.map((layer) => [layer, []]));
  removed.forEach(([layer, expert]) => removedFrom.get(layer).push(expert));
  const experts = indices(kept[layers[0]].length + removedFrom.get(layers[0]).length);
  const names = layers.flatMap((layer) => experts.map((expert) => formatCell({ layer, expert })));
  const withFate = (cells, fate) => cells.map(([layer, expert]) => [formatCell({ layer, expert }), fate]);
  const fateOf = new Map([...withFate(removed, "removed"), ...withFate(unobserved, "removed, unobserved")]);
  const fates = names.map((name) => fateOf.get(name) ?? "kept");
  const map = new HeatMap({
    rows: { title: "Layer", names: layers },
    columns: { title: "Expert", names: experts },
    values: () => fates,
    colouring: () => ({
      colourOf: (fate) => PRUNING_COLOURS.get(fate),
      legend: [...PRUNING_COLOURS]
        .filter(([fate]) => fates.includes(fate))
        .map(([fate, colour]) => swatch(colour, fate)),
    }),
    describe: (cell) => `${names[cell]} is ${fates[cell]}`,
  });
  const columns = [
    { title: "Layer", value: (layer) => layer, show: (layer) => layer },
    { title: "Removed", show: (layer) => removedFrom.get(layer).join(", ") },
  ];
  const unknown =
    `The sweep's corpus says nothing about ${formatCount(unobserved.length)} of them` +
    (summary.held_out ? "." : ", so the figures above leave out their loss.");
  return [
    section(
      "joint",
      "Joint effect",
      scoreTiles(joint),
      note(
        "All the removed experts were masked at once, on ",
        summary.held_out ? "held-out text." : "the sweep's own corpus.",
        summary.rounds > 1 && ` They were chosen in ${summary.rounds} rounds.`,
      ),
    ),
    section(
      "removed",
      "Removed experts",
      note(`${formatCount(removed.length)} of ${counted(names.length, "expert")}, by their ids in the original model.`),
      unobserved.length > 0 && caution(unknown),
      el(experts.length > WIDE_MAP ? "div.stacked" : "div.with-aside", {}, map.element, tableView(layers, columns, 12)),
    ),
  ];
}

/** @param {Report} report */
function generationSections(report) {
  const table = report.table("generations");
  if (!table || table.total === 0) return [];
  const rows = table.rows();
  const stops = new Map([
    ["end_token", "end token"],
    ["max_tokens", "token limit"],
    ["stop_text", "stop text"],
  ]);
  const columns = measuredColumns(rows, [
    column("Item", "item"),
    column("Id", "id", formatName),
    column("Text", "text", (text) => el("div.generated", {}, lines(formatName(text)))),
    column("Stopped by", "stop", (stop) => el("span.unbroken", {}, stops.get(stop) ?? formatName(stop))),
  ]);
  return [section("generations", "Generated text", table.cutNotice(), tableView(rows, columns, 10))];
}

/** @param {Report} report */
function tableSections({ job, tables }) {
  const [own, probes] = [tables.filter(({ probe }) => probe === null), tables.filter(({ probe }) => probe !== null)];
  // A recording's dumps are for compare to read.
  const isOpen = (table) => !(job === "record" && table.probe === "stage-dump");
  const help = note(
    `A column's name sorts by it. ${NOT_MEASURED} is not measured. Pointing at a rounded number shows it whole.`,
  );
  return [
    probes.length > 0 &&
      section(
        "probes",
        "Probes' tables",
        help,
        probes.map((table) => storedTable(table, isOpen(table))),
      ),
    own.length > 0 &&
      section(
        "tables",
        "All tables",
        probes.length === 0 && help,
        own.map((table) => storedTable(table, false)),
      ),
  ];
}
