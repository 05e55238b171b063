// The map of a sweep by layer and expert, and the caption that answers the reader's selection.

/** @import { Reading } from "#page/sweep/figures.js" */
/** @import { Selection } from "#page/sweep/selection.js" */
import { note } from "#page/base/blocks.js";
import { el } from "#page/base/dom.js";
import { counted, formatCell, formatShareTick, isMissing } from "#page/base/format.js";
import { indices } from "#page/base/numbers.js";
import { figureColouring } from "#page/charts/colours.js";
import { HeatMap } from "#page/charts/heat-map.js";
import { estimateNotes, formatReading, isEffect, read, scaleTitle, setApart } from "#page/sweep/figures.js";

/**
 * Says why a reading has no figure.
 * @param {Reading} reading
 */
export function whyUnknown({ row }) {
  if (row.unobserved) return `unobserved: no ${row.routed > 0 ? "scored " : ""}token reached it`;
  return row.rerun === 0 ? `not measured: the sample has none of its ${counted(row.changed, "token")}` : "not measured";
}

/** @param {Selection} selection */
function gridOf(selection) {
  const {
    map,
    figure: { value: figure },
    layer: { value: layer },
  } = selection;
  const { layers, experts } = map;
  const readings = selection.cells().map((cell) => read(cell, figure));
  const placeOf = (/** @type {Reading} */ { cell }) => map.placeOf(cell);
  // A swap has no row for the expert that is the replacement, and a shard has only some cells.
  const byPlace = new Map(readings.map((reading) => [placeOf(reading), reading]));
  const values = indices(layers.length * experts.length).map((place) => byPlace.get(place)?.value);
  const isAllUnobserved = values.every((value, place) => !isMissing(value) || byPlace.get(place)?.row.unobserved);
  const missing = `${isAllUnobserved ? "unobserved" : "unobserved or not measured"}: effect unknown`;
  const format = figure.field === "frequency" ? formatShareTick : undefined;
  const describe = (/** @type {number} */ place) => {
    const name = `${layers[Math.floor(place / experts.length)]}:${experts[place % experts.length]}`;
    const reading = byPlace.get(place);
    if (!reading) return `${name} was not swept`;
    if (isMissing(reading.value)) return `${name} is ${whyUnknown(reading)}`;
    return `${name} has ${figure.name} ${formatReading(reading, figure)}`;
  };
  return {
    title: `${figure.name} of each expert${selection.forPart}`,
    rows: { title: "Layer", names: layers },
    columns: { title: "Expert", names: experts },
    colouring: () =>
      figureColouring(values, { kind: figure.kind, title: scaleTitle(figure, readings), missing, format }),
    describe,
    dots: setApart(figure, readings).map(({ readings, ...dots }) => ({ ...dots, cells: readings.map(placeOf) })),
    outlinedRow: layer === null ? undefined : layers.indexOf(layer),
    notes: [
      howMeasured(selection),
      ...estimateNotes(readings),
      ...(layer === null ? [] : [`Layer ${layer} is outlined.`]),
    ],
    initial: placeOf(selection.strongest()[0] ?? selection.readings()[0]),
  };
}

/** @param {Selection} selection */
function howMeasured({ map: { summary }, figure: { value: figure }, part: { value: part }, forPart }) {
  const { size } = part;
  const corpus = size ? `, over ${counted(size.tokens, "scored token")} in ${counted(size.items, "item")}` : "";
  const how = !isEffect(figure)
    ? "This is a proxy from the untouched model, and not an effect"
    : summary.method === "gradient"
      ? `Gradients estimate what taking each expert out alone (${summary.mode}) would do`
      : `Each expert was taken out alone (${summary.mode}, at ${summary.scope} scope)`;
  return `${how}${corpus}${forPart}. ${figure.name} is ${figure.meaning}.`;
}

/** @param {Selection} selection */
export function causalMap(selection) {
  return new HeatMap("cell", selection.inputs, () => gridOf(selection));
}

/**
 * Names the strongest and the weakest expert of the selection.
 * @param {Selection} selection
 */
export function caption(selection) {
  const [figure, [top], [bottom]] = [selection.figure.value, selection.strongest(), selection.safest()];
  const among = `the ${counted(selection.strongest().length, "expert")} with a figure`;
  const where = `${selection.inLayer}${selection.forPart}`;
  if (!top) return note(`No expert has a figure for ${figure.name}${where}.`);
  const tiedWith = (/** @type {Reading} */ reading) =>
    selection.strongest().filter((other) => other !== reading && other.value === reading.value).length;
  const named = (/** @type {Reading} */ reading) => [
    el("b", {}, formatCell(reading.cell)),
    tiedWith(reading) > 0 && ` and ${counted(tiedWith(reading), "other")}`,
  ];
  const has = tiedWith(top) > 0 ? "have" : "has";
  const hasSmaller = bottom && bottom.value !== top.value;
  return el(
    "p",
    {},
    [`Of ${among}${where}, `, named(top), ` ${has} the largest ${figure.name}, ${formatReading(top, figure)}`],
    hasSmaller && [", and ", named(bottom), ` the smallest, ${formatReading(bottom, figure)}`],
    ".",
  );
}
