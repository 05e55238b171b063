// Where two runs diverge, and why.

const VERDICT_TONES = new Map([
  ["pass", "good"],
  ["sound", "good"],
  ["fail", "bad"],
]);
const STAGE_FIGURES = [
  { name: "Mean error", kind: "log", format: formatNumber, of: (row) => row.error },
  { name: "Worst ULPs", kind: "log", format: formatNumber, of: (row) => row.ulps },
  {
    name: "Rows differing",
    kind: "linear",
    format: formatShare,
    of: (row) => (row.rows > 0 ? row.differing / row.rows : null),
  },
  { name: "Drift of the sum", kind: "log", format: formatNumber, of: (row) => row.sum_drift },
];
const GAP_HINT = "The candidate's best logit less its logit for the reference's token";

/** @param {string} verdict */
function verdictBadge(verdict) {
  return badge(verdict, VERDICT_TONES.get(verdict) ?? "plain");
}

/**
 * @param {string} title
 * @param {string[]} entries
 * @returns {Content}
 */
function cautionList(title, entries) {
  return (
    entries.length > 0 &&
    el(
      "div.caution",
      {},
      title,
      el(
        "ul",
        {},
        entries.map((entry) => el("li", {}, entry)),
      ),
    )
  );
}

/** The columns of a tally of flips. @returns {Column[]} */
function tallyColumns() {
  return [
    column("Flips", "flips", formatCount),
    column("Near-ties", "near_ties", formatCount),
    column("Hard", "hard", formatCount),
    column("Worst gap", "worst_gap", formatNumber, GAP_HINT),
    column("KL", "kl", formatNumber, "The mean of KL(reference ‖ candidate), in nats"),
  ];
}

/**
 * @param {Report} report
 * @param {Row} comparison
 */
function verdictSection(report, comparison) {
  const { reference, candidate, ulps_of: precision, band_gate: gate } = comparison;
  const side = ({ name, format, engine, precision, items, mapping }) => [
    el("code", {}, name),
    ` (${[format, engine, precision, counted(items, "item"), ...mapping].filter(Boolean).join(", ")})`,
  ];
  const place = ({ item, position, decode_position: decode }) => {
    const where = `item ${item}, position ${position}`;
    if (isMissing(decode)) return where;
    return decode < 0 ? `${where} (in the prompt)` : `${where} (decode position ${decode})`;
  };
  const size = ({ ulps, ulps_at_least: bound, non_finite: isBroken }) => {
    if (isBroken) return ", where only one side is finite";
    if (!isMissing(ulps)) return `, by ${formatNumber(ulps)} ${precision} ULPs`;
    return isMissing(bound) ? "" : `, by at least ${formatNumber(bound)} ${precision} ULPs`;
  };
  const divergence = (first) => (first ? `${formatStage(first)}, ${place(first)}${size(first)}` : "none found");
  const reroute = comparison.first_route_difference;
  const hasStages = comparison.rows_compared > 0;
  const prompts = report.table("prompts");
  const rows = prompts.rows();
  const columns = measuredColumns(rows, [
    column("Item", "item"),
    column("Id", "id", formatName),
    column("Compared", "compared", formatCount),
    column("Free divergences", "free_divergences", formatCount),
    ...tallyColumns(),
    column("In band", "in_band", (isIn) => (isMissing(isIn) ? NOT_MEASURED : isIn ? "yes" : "no")),
    column("Final logits' gap", "final_logits_gap"),
  ]);
  return section(
    "verdict",
    "Verdict",
    factList("tiles", [
      [
        "Gate",
        verdictBadge(comparison.verdict),
        gate && `${gate.in_band} of ${counted(gate.prompts, "prompt")} in band`,
      ],
      ["Hard flips", formatCount(comparison.hard), `in ${counted(comparison.compared, "decode position")}`],
      ["Near-ties", formatCount(comparison.near_ties), "within the band"],
      ["Worst gap", formatNumber(comparison.worst_gap), "nats"],
      ["KL", formatNumber(comparison.kl), "nats a position"],
      ["Free divergences", formatCount(comparison.free_divergences), "when each runs on its own"],
    ]),
    factList("facts", [
      ["Reference", side(reference)],
      ["Candidate", side(candidate)],
      hasStages && ["First other bits", divergence(comparison.first_divergence)],
      hasStages && [
        `First beyond ${formatNumber(comparison.rounding_ulps)} ULPs`,
        divergence(comparison.first_beyond_rounding),
      ],
      !isMissing(comparison.overlap) && [
        "First other experts",
        reroute ? `layer ${reroute.layer}, ${place(reroute)}` : "none found",
      ],
    ]),
    cautionList("Not compared:", comparison.not_compared),
    panel("prompts", "By prompt", prompts.cutNotice(), tableView(rows, columns, 10)),
  );
}

/**
 * @param {Report} report
 * @param {Row} comparison
 */
function flipsSection(report, comparison) {
  const table = report.table("flips");
  if (table.total === 0) return null;
  const { vocabulary } = report;
  const rows = table.rows().sort((a, b) => b.hard - a.hard);
  const columns = measuredColumns(rows, [
    { title: "Text before it", show: (row) => vocabulary.context(row).element },
    { title: "Expected", show: (row) => vocabulary.chip(row.expected) },
    { title: "Chosen", show: (row) => (isMissing(row.chosen) ? "logits not finite" : vocabulary.chip(row.chosen)) },
    column("Flip", "hard", (isHard) => (isHard ? badge("hard", "bad") : el("span.unbroken", {}, "near-tie"))),
    column("Gap", "gap", formatNumber, GAP_HINT),
    column("Head margin", "head_margin", formatNumber, "The reference's best logit less its second"),
    column("Layers rerouted", "layers_rerouted", formatCount, "The layers in which this token has other experts"),
    column("Least cut margin", "least_cut_margin", formatNumber, "The closest of this token's routing decisions"),
    ...report.placeColumns(),
    column("Decode", "decode_position", formatNumber, "Which generated token this is"),
  ]);
  const unlisted = comparison.hard - rows.filter((row) => row.hard).length;
  return section(
    "flips",
    "Flips",
    note(
      "Given the reference's text, the candidate would choose another token than the expected one. ",
      "Hard flips come first.",
    ),
    table.cutNotice(),
    unlisted > 0 && caution(`The rows left out have ${counted(unlisted, "hard flip")}.`),
    tableView(rows, columns),
  );
}

/**
 * @param {Row[]} rows Of the table `stages`, within layers
 * @param {typeof STAGE_FIGURES} figures
 */
function stageMap(rows, figures) {
  let [figure] = figures;
  const layers = [...new Set(rows.map(({ layer }) => layer))];
  // Not every layer has every stage, so each stage goes after the one that it follows.
  const stages = [];
  rows.forEach(({ layer, stage }, index) => {
    const before = rows[index - 1]?.layer === layer ? stages.indexOf(rows[index - 1].stage) : -1;
    if (!stages.includes(stage)) stages.splice(before + 1, 0, stage);
  });
  const byName = new Map(rows.map((row) => [formatStage(row), row]));
  const names = stages.flatMap((stage) => layers.map((layer) => formatStage({ layer, stage })));
  const valueAt = (cell) => (byName.has(names[cell]) ? figure.of(byName.get(names[cell])) : null);
  const map = new HeatMap({
    rows: { title: "Stage", names: stages },
    columns: { title: "Layer", names: layers },
    values: () => names.map((_, cell) => valueAt(cell)),
    colouring: (values) => {
      const { name, kind } = figure;
      const format = kind === "log" ? formatTick : formatShare;
      return figureColouring(values, {
        kind,
        format,
        title: kind === "log" ? `${name} (log scale)` : name,
        missing: "not measured",
        fenced: false,
      });
    },
    describe: (cell) =>
      `${figure.name} at ${names[cell]}: ${isMissing(valueAt(cell)) ? "not measured" : figure.format(valueAt(cell))}`,
  });
  map.choose(sortedRows(indices(names.length), valueAt, -1)[0]);
  const choose = (index) => {
    figure = figures[index];
    map.chart.redraw();
  };
  return [
    el(
      "div.controls",
      {},
      dropDown(
        "Figure",
        figures.map(({ name }) => name),
        choose,
      ).element,
    ),
    map.element,
  ];
}

/** @param {Report} report */
function stagesSection(report) {
  const rows = report.table("stages").rows();
  if (rows.length === 0) return null;
  const [inLayers, outside] = [rows.filter((row) => !isMissing(row.layer)), rows.filter((row) => isMissing(row.layer))];
  const figures = STAGE_FIGURES.filter(({ of }) => inLayers.some((row) => !isMissing(of(row))));
  const columns = STAGE_FIGURES.map(({ name, of, format }) => ({
    title: name,
    value: of,
    show: (row) => format(of(row)),
  }));
  const layers = report.table("layers").rows();
  const growth =
    layers.some(({ error }) => error > 0) &&
    layerChart(layers, "error", { title: "Mean error", format: formatNumber, axis: { zero: true } });
  return section(
    "stages",
    "Error by layer and stage",
    note(
      "A row's error is its distance from the reference's, over that one's norm. ",
      "It includes what the stage inherits from earlier ones.",
    ),
    figures.length > 0 && stageMap(inLayers, figures),
    el(
      "div.halves",
      {},
      growth && panel("growth", "At each layer's last stage", growth),
      outside.length > 0 &&
        panel(
          "outside",
          "Outside the layers",
          tableView(outside, measuredColumns(outside, [column("Stage", "stage"), ...columns])),
        ),
    ),
  );
}

/**
 * @param {Report} report
 * @param {Row} comparison
 */
function overlapSection(report, { overlap, top_k: topK, full_agreement: agreement }) {
  if (isMissing(overlap)) return null;
  const rows = report.table("layers").rows();
  const least = (field) => rows.reduce((least, row) => Math.min(least, row[field] ?? Infinity), Infinity);
  const axis = (field, best) => ({ domain: [Math.min(least(field), 0.99 * best), best] });
  const percent = (share) => `${formatTick(100 * share)}%`;
  const shared = layerChart(rows, "overlap", {
    title: `Experts, of ${topK}`,
    format: formatNumber,
    axis: axis("overlap", topK),
  });
  const alike = layerChart(rows, "full_agreement", {
    title: "Share of tokens",
    format: formatShare,
    axis: { ...axis("full_agreement", 1), tickFormat: percent },
  });
  return section(
    "overlap",
    "Overlap by layer",
    note(
      `The routers share ${formatNumber(overlap)} of ${topK} experts, `,
      `and agree fully on ${formatShare(agreement)} of their decisions.`,
    ),
    el(
      "div.halves",
      {},
      panel("shared", "Experts that both chose", shared),
      panel("alike", "Tokens with the same experts", alike),
    ),
  );
}

/**
 * @param {Report} report
 * @param {Row} comparison
 */
function compareSections(report, comparison = report.summary) {
  return [verdictSection, flipsSection, stagesSection, overlapSection].map((build) => build(report, comparison));
}

/** @param {Row} summary */
function suspectsPanel({ suspects, stages, stages_checked: checked, unchecked, dump_whole: wanted }) {
  // The summary is JSON, which has no infinity.
  const error = (value) => (isMissing(value) ? "not finite" : formatNumber(value));
  const columns = [
    { title: "Stage", show: formatStage },
    column("Check", "check"),
    column("Median error", "median", error),
    column("Limit", "median_limit"),
    column("Worst error", "worst", error),
    column("Limit", "worst_limit"),
    {
      title: "Rows beyond",
      value: (row) => row.rows_beyond,
      show: (row) => `${formatCount(row.rows_beyond)} of ${formatCount(row.rows)}`,
    },
    column("Worst item", "item"),
    column("Position", "position"),
  ];
  const finding =
    suspects.length > 0
      ? "These err by more than rounding explains, in the order of computation."
      : "None errs by more than rounding explains.";
  return panel(
    "suspects",
    "Suspects",
    note(
      checked > 0
        ? `${checked} of ${counted(stages, "stage")} were recomputed from the candidate's own input. ${finding}`
        : "No stage could be checked.",
    ),
    suspects.length > 0 && tableView(suspects, columns, 10),
    cautionList("Not checked:", unchecked),
    cautionList("Record these whole next:", wanted.map(formatStage)),
  );
}

/** @param {Report} report */
function explainSections(report) {
  const {
    verdict,
    reason,
    rule,
    routing,
    repairs,
    suspects,
    stages_checked: checked,
    notes,
    comparison,
  } = report.summary;
  const columns = measuredColumns(repairs, [
    column("Repaired", "repair", formatName),
    repairs.some(({ source }) => source !== "rerun") && column("From", "source"),
    ...tallyColumns(),
    column("Remaining", "remaining", formatShare, "The share of the unrepaired KL, or of the flips if there is no KL"),
    column("Low", "remaining_low", formatShare, "The lower end of that share's 95% interval, over the positions"),
    column("High", "remaining_high", formatShare, "The upper end of that interval"),
    column("Of the median", "median_remaining", formatShare, "The share of the median position's KL"),
    barColumn(repairs, "remaining"),
  ]);
  const replayed =
    routing &&
    `When the ${routing.rerun} runs with the other side's experts, the KL goes from ${formatNumber(routing.kl)} to ` +
      `${formatNumber(routing.kl_replayed)}, and the flips from ` +
      `${formatCount(routing.flips)} to ${formatCount(routing.flips_replayed)}. ` +
      `${formatShare(routing.sets_changed)} of the expert sets differ.`;
  const meaning = note(
    "Each row gives one kind of operation the reference's precision and weights, or is a patched build.",
  );
  const cause = section(
    "cause",
    "Cause",
    factList("tiles", [
      ["Finding", verdictBadge(verdict), reason],
      [
        "Suspects",
        checked > 0 ? formatCount(suspects.length) : NOT_MEASURED,
        `in ${counted(checked, "stage")} checked`,
      ],
      ["Routing's share", formatShare(routing?.share), "of the KL"],
    ]),
    cautionList("Notes:", notes),
    suspectsPanel(report.summary),
    routing && panel("routing", "Routing's share", note(replayed)),
    repairs.length > 0 && panel("repairs", "Repairs", meaning, tableView(repairs, columns)),
    el("details", {}, el("summary", {}, "The rule for the finding"), note(rule)),
  );
  return [cause, ...compareSections(report, comparison)];
}
