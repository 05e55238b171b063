// The map of what each patch recovers, by layer and position.

/** @import { Row } from "#page/base/format.js" */
/** @import { Grid } from "#page/charts/grid.js" */
/** @import { Report } from "#page/data/report.js" */
import { counted, formatNumber, formatStage, isMissing } from "#page/base/format.js";
import { distinctAscending } from "#page/base/numbers.js";
import { figureColouring } from "#page/charts/colours.js";

/** The axis has this many characters of a token. */
const LABEL_CHARACTERS = 14;

/** @param {Row} patch */
export function strength({ recovered }) {
  return isMissing(recovered) ? -1 : Math.abs(recovered);
}

/**
 * Returns the patch that stands for a cell of the map: the strongest expert's, as a mean over the items.
 * @param {Row[]} patches
 * @returns {Row}
 */
function standingFor(patches) {
  const measured = patches.filter(({ recovered }) => !isMissing(recovered));
  // An expert that neither side of an item chose has no patch there, and recovers nothing.
  const items = new Set(measured.map(({ item }) => item)).size;
  const means = [...Map.groupBy(measured, ({ expert }) => expert)].map(([expert, own]) => ({
    expert,
    items,
    changed: own.some(({ changed }) => changed),
    recovered: own.reduce((sum, { recovered }) => sum + recovered, 0) / items,
  }));
  return means.sort((a, b) => Number(b.changed) - Number(a.changed) || strength(b) - strength(a))[0] ?? {};
}

/**
 * Returns the token of each column in which all the items have the same one.
 * @param {Row[]} pairs Rows of the table `alignment`
 * @param {(pair: Row) => number} columnOf
 * @returns {Map<number, number>}
 */
function commonTokens(pairs, columnOf) {
  const agreed = [...Map.groupBy(pairs, columnOf)].filter(([, own]) =>
    own.every(({ token }) => token === own[0].token),
  );
  return new Map(agreed.map(([column, own]) => [column, own[0].token]));
}

/**
 * @param {Report} report
 * @param {Row[]} patches The patches of one site
 * @param {number | null} item Null is the mean of all items, whose positions count from the end
 * @returns {Grid}
 */
export function patchGrid(report, patches, item) {
  const items = report.table("items").rows();
  const lengths = new Map(items.map((own) => [own.item, own.prompt_length]));
  const isShown = (/** @type {Row} */ row) => (item === null ? lengths.has(row.item) : row.item === item);
  const columnOf = (/** @type {Row} */ row) =>
    item === null && !isMissing(row.position) ? row.position - lengths.get(row.item) : row.position;
  const [shown, { stage }] = [patches.filter(isShown), patches[0]];
  const [layers, positions] = [shown.map(({ layer }) => layer), shown.map(columnOf)].map(distinctAscending);
  const byPlace = Map.groupBy(shown, (row) => `${row.layer}:${columnOf(row)}`);
  const cells = layers.flatMap((layer) => positions.map((at) => standingFor(byPlace.get(`${layer}:${at}`) ?? [])));
  const tokens = commonTokens(report.table("alignment").rows().filter(isShown), columnOf);

  const label = (/** @type {number} */ position) => {
    const letters = [...(tokens.has(position) ? report.vocabulary.name(Number(tokens.get(position))) : "")];
    const name = letters.slice(0, LABEL_CHARACTERS).join("") + (letters.length > LABEL_CHARACTERS ? "…" : "");
    return name === "" ? `${position}` : `${name} (${position})`;
  };
  const describe = (/** @type {number} */ cell) => {
    const [layer, position] = [layers[Math.floor(cell / positions.length)], positions[cell % positions.length]];
    const { expert, recovered, changed, items: count } = cells[cell];
    const token = tokens.has(position) ? ` "${report.vocabulary.text(Number(tokens.get(position)))}"` : "";
    const place = `${formatStage({ layer, stage })}, ${position === null ? "all positions" : `position ${position}`}${token}`;
    if (isMissing(recovered)) return `${place}: not measured`;
    if (!changed) return `${place}: the patch changed no value`;
    const mean = item === null ? `, as a mean over ${counted(count, "item")}` : "";
    return `${place}: ${isMissing(expert) ? "" : `expert ${expert} `}recovers ${formatNumber(recovered, 3)}${mean}`;
  };
  const values = cells.map(({ changed, recovered }) => (changed ? recovered : null));
  const isAllMeasured = cells.every(({ recovered }) => !isMissing(recovered));
  const missing = isAllMeasured ? "no value changed" : "no value changed, or not measured";
  const whose =
    item === null ? `mean of ${counted(new Set(shown.map((row) => row.item)).size, "item")}` : report.itemName(item);
  const ofExperts = stage === "experts" ? " A cell shows its strongest expert." : "";
  return {
    title: `What a patch at ${stage} recovers: ${whose}`,
    rows: { title: "Layer", names: layers.map((layer) => layer ?? stage) },
    columns: {
      title: item === null ? "Position from the end" : "Position",
      names: positions.map((position) => position ?? "all"),
      labels: positions.some((position) => tokens.has(position)) ? positions.map(label) : undefined,
    },
    colouring: () => figureColouring(values, { kind: "centred", title: "Recovered", missing, isFenced: false }),
    describe,
    notes: [`0 is the prompt's own metric, and 1 is the donor's.${ofExperts}`],
  };
}
