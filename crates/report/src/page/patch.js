// The sections of activation patching: a map of layer by position, and the strongest patches.

/** @param {Row} row */
function patchStrength(row) {
  return isMissing(row.recovered) ? -1 : Math.abs(row.recovered);
}

/**
 * The patch that stands for each cell of the map: of several experts, the strongest. Over several items it is their mean.
 * @param {Row[]} rows
 * @param {(row: Row) => number | null} columnOf
 * @returns {Map<string, Row>} By "LAYER:COLUMN"
 */
function patchCells(rows, columnOf) {
  const keyOf = (row) => `${row.layer}:${columnOf(row)}`;
  const cells = new Map();
  for (const [key, own] of Map.groupBy(rows, keyOf)) {
    const measured = own.filter((row) => !isMissing(row.recovered));
    // An expert that neither side of an item chose has no patch there, and recovers nothing.
    const items = new Set(measured.map((row) => row.item)).size;
    const means = [...Map.groupBy(measured, (row) => row.expert)].map(([expert, same]) => ({
      expert,
      items,
      changed: same.some((row) => row.changed),
      recovered: same.reduce((sum, row) => sum + row.recovered, 0) / items,
    }));
    const strongest = (best, mean) => (patchStrength(mean) > patchStrength(best) || !best.changed ? mean : best);
    cells.set(key, means.reduce(strongest, { changed: false, recovered: null }));
  }
  return cells;
}

/**
 * @param {Report} report
 * @param {Row[]} rows The patches of one site
 * @param {number | null} item Null is the mean of all, whose positions count from the end
 */
function patchMap(report, rows, item) {
  const items = report.table("items");
  const lengths = new Map(items.column("item").map((own, index) => [own, items.column("prompt_length")[index]]));
  const shown = rows.filter((row) => (item === null ? lengths.has(row.item) : row.item === item));
  if (shown.length === 0) return caution("This item's patches are only in the run folder.");
  const columnOf = (row) => (item === null && !isMissing(row.position) ? row.position - lengths.get(row.item) : row.position);
  const ascending = (values) => [...new Set(values)].sort((a, b) => a - b);
  const [layers, positions] = [ascending(shown.map((row) => row.layer)), ascending(shown.map(columnOf))];
  const aligned = report
    .table("alignment")
    .rows()
    .filter((pair) => pair.item === item);
  const byPlace = patchCells(shown, columnOf);
  const cells = layers.flatMap((layer) => positions.map((position) => byPlace.get(`${layer}:${position}`)));
  const describe = (index) => {
    const [layer, position] = [layers[Math.floor(index / positions.length)], positions[index % positions.length]];
    const { expert, recovered, changed, items: count } = cells[index] ?? {};
    const pair = aligned.find((own) => own.position === position);
    const token = pair ? ` "${report.vocabulary.text(pair.token)}"` : "";
    const place = `${formatStage({ layer, stage: shown[0].stage })}, ${position === null ? "all positions" : `position ${position}`}${token}`;
    if (isMissing(recovered)) return `${place}: not measured`;
    if (!changed) return `${place}: the patch changed no value`;
    const mean = item === null ? `, as a mean over ${counted(count, "item")}` : "";
    return `${place}: ${isMissing(expert) ? "" : `expert ${expert} `}recovers ${formatNumber(recovered, 3)}${mean}`;
  };
  const map = new HeatMap({
    rows: { title: "Layer", names: layers.map((layer) => layer ?? shown[0].stage) },
    columns: { title: item === null ? "Position from the end" : "Position", names: positions.map((own) => own ?? "all") },
    values: () => cells.map((cell) => (cell?.changed ? cell.recovered : null)),
    colouring: (values) =>
      figureColouring(values, { kind: "centred", title: "Recovered", missing: "no value changed", fenced: false }),
    describe,
  });
  const chip = (id) => report.vocabulary.chip(id);
  const columns = [column("Position", "position"), column("Prompt", "token", chip), column("Donor", "donor_token", chip)];
  return el("div.with-aside", {}, map.element, item !== null && tableView(aligned, columns, 12));
}

/** @param {Report} report */
function patchSections(report) {
  const table = report.table("patches");
  const rows = table.rows();
  const sites = Map.groupBy(rows, (row) => row.stage);
  const baselines = report.table("baselines").rows();
  const items = [...(baselines.length > 1 ? [null] : []), ...baselines.map(({ item }) => item)];
  const view = el("div");
  const draw = () => {
    fill(view, patchMap(report, [...sites.values()][siteList.select.selectedIndex], items[itemList.select.selectedIndex]));
    Chart.all.forEach((chart) => chart.redraw());
  };
  const itemName = (item) => (item === null ? "Mean of all" : formatName(report.itemIds.get(item) ?? item));
  const siteList = dropDown("Site", [...sites.keys()], draw);
  const itemList = dropDown("Item", items.map(itemName), draw);
  draw();

  const [itemColumn, positionColumn] = report.placeColumns();
  const chip = (id) => report.vocabulary.chip(id);
    const aligned = report.table("alignment").rows();
  const tokens = new Map(aligned.map((pair) => [`${pair.item}:${pair.position}`, pair.token]));
  const strongest = rows
    .filter((row) => row.changed)
    .map((row) => ({ ...row, token: tokens.get(`${row.item}:${row.position}`) ?? null }))
    .sort((a, b) => patchStrength(b) - patchStrength(a));
  const patchColumns = measuredColumns(strongest, [
    itemColumn,
    column("Site", "stage"),
    column("Layer", "layer"),
    column("Expert", "expert"),
        positionColumn,
    column("Token", "token", chip),
    column("Metric", "metric", formatNumber),
    column("Recovered", "recovered", formatNumber),
  ]);
  const baselineColumns = [
    itemColumn,
    column("Target", "target", chip),
    column("Contrast", "contrast", chip),
    column("After the prompt", "prompt_metric", formatNumber),
    column("After the donor", "donor_metric", formatNumber),
  ];
  return [
    section(
      "map",
      "What each patch recovers",
      report.summary.warnings.map((warning) => caution(`Warning: ${warning}.`)),
      note(
        "0 is the prompt's own metric, and 1 is the donor's.",
        sites.has("experts") && " For the experts, a cell shows the strongest one.",
      ),
      table.cutNotice(),
      el("div.controls", {}, siteList.element, itemList.element),
      view,
    ),
    section("strongest", "The strongest patches", tableView(strongest, patchColumns, 10)),
    section("baselines", "The metric without a patch", tableView(baselines, baselineColumns, 10)),
  ];
}
