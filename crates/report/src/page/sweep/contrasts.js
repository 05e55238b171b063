// The experts that matter more for some items than for the rest.

/** @import { Row } from "#page/base/format.js" */
/** @import { Packed } from "#page/data/packed.js" */
/** @import { Part, SweepMap } from "#page/sweep/map.js" */
/** @import { Selection } from "#page/sweep/selection.js" */
import { caution, note, panel, section } from "#page/base/blocks.js";
import { live } from "#page/base/controls.js";
import { counted, formatChange, formatNumber } from "#page/base/format.js";
import { basisColumn, basisOf } from "#page/sweep/figures.js";
import { expertColumn, RANKED } from "#page/sweep/rankings.js";
import { partName } from "#page/sweep/selection.js";
import { effectColumn, intervalColumn, KL_HINT, measuredColumns } from "#page/tables/columns.js";
import { tableView } from "#page/tables/view.js";

/** Until the reader chooses some items, each value of a label lists this many experts. */
const FOR_EACH_VALUE = 3;

/**
 * Returns a row of the table `contrasts`, with what it rests on.
 * @param {SweepMap} map
 * @param {Part} part
 * @param {Row} stored
 * @returns {Row}
 */
function contrastOf(map, part, stored) {
  const [own, whole] = [map.row(part, stored.row), map.row(map.parts[0], stored.row)];
  const rest = { ...whole, changed: whole.changed - own.changed, rerun: whole.rerun - own.rerun };
  const [there, elsewhere] = [own, rest].map((side) =>
    side.changed === 0 ? "no token" : basisOf({ ...side, is_estimate: true }),
  );
  const basis = stored.is_estimate ? `${there} there, ${elsewhere} elsewhere` : basisOf(own);
  return { ...own, ...stored, part, kl: own.kl ?? 0, basis };
}

/**
 * Returns a part's largest contrasts in the chosen layers.
 * @param {Selection} selection
 * @param {Packed} table
 * @param {Part} part
 * @param {number} most
 */
function contrastsOf(selection, table, part, most) {
  const { map } = selection;
  const [rowOf, contrasts] = [table.column("row"), /** @type {Row[]} */ ([])];
  for (const index of table.indicesWith("part", part.index)) {
    if (contrasts.length >= most) break;
    if (selection.has(map.layerOf[rowOf[index]])) contrasts.push(contrastOf(map, part, table.row(index)));
  }
  return contrasts;
}

/**
 * @param {Selection} selection
 * @param {Packed} table
 * @param {(cell: Row) => void} visit
 */
function contrastsPanel(selection, table, visit) {
  const [part, [whole, ...values]] = [selection.part.value, selection.map.parts];
  const rows =
    part === whole
      ? values.flatMap((value) => contrastsOf(selection, table, value, FOR_EACH_VALUE))
      : contrastsOf(selection, table, part, Infinity);
  const visitInPart = (/** @type {Row} */ row) => {
    selection.part.set(row.part);
    visit(row);
  };
  const columns = measuredColumns(rows, [
    part === whole && { title: "Items", value: (row) => partName(row.part), show: (row) => partName(row.part) },
    expertColumn(visitInPart),
    effectColumn("KL there", "kl", formatNumber, KL_HINT),
    effectColumn("KL elsewhere", "rest_kl", formatNumber, KL_HINT),
    effectColumn("Contrast", "contrast", formatChange, "The KL there less the KL elsewhere"),
    intervalColumn("contrast"),
    basisColumn(({ basis }) => basis),
  ]);
  const items = part === whole ? "each value of a label" : partName(part);
  const unknown = part === whole ? 0 : selection.cellsInView().length - rows.length;
  return panel(
    "contrasts",
    `The experts${selection.inLayer}, by how much larger their KL is for ${items} than for the rest`,
    tableView(rows, columns, { pageSize: part === whole ? RANKED * FOR_EACH_VALUE : RANKED }),
    unknown > 0 &&
      caution(`The list lacks ${counted(unknown, "expert")} that no token reached, or whose sample missed one side.`),
  );
}

/**
 * @param {Selection} selection
 * @param {(cell: Row) => void} visit
 */
export function contrastsSection(selection, visit) {
  const table = selection.map.tables.contrasts;
  if (!table) return null;
  return section(
    "contrasts",
    "Contrasts",
    note(
      "An expert with a positive contrast matters more for those items than for the rest, and one with a negative contrast ",
      "matters less. The first rows are the largest of many, so expect smaller contrasts on new text. ",
      "A side on which no token reached the expert has a KL of 0.",
    ),
    live("div", [selection.part, selection.layer], () => contrastsPanel(selection, table, visit)),
  );
}
