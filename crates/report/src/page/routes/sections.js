// Where the tokens went: the load on each expert, beside the text with each token's experts.

/** @import { Report } from "#page/data/report.js" */
import { derived, watch } from "#page/base/address.js";
import { caution, note, section } from "#page/base/blocks.js";
import { live } from "#page/base/controls.js";
import { el, fill } from "#page/base/dom.js";
import { counted, formatCount, formatShare, formatShareTick, isMissing } from "#page/base/format.js";
import { indices } from "#page/base/numbers.js";
import { figureColouring } from "#page/charts/colours.js";
import { HeatMap, WIDE_MAP } from "#page/charts/heat-map.js";
import { expertDetail, tokenDetail } from "#page/routes/details.js";
import { Dump } from "#page/routes/dump.js";
import { Reader } from "#page/text/reader.js";

/**
 * @param {Dump} dump
 * @param {string} key
 */
function loadMap(dump, key) {
  const { load, total, layers, experts } = dump;
  const shares = load.map((count) => (count === 0 ? null : count / total));
  const scale = { title: "Times chosen, per token", missing: "never chosen", format: formatShareTick };
  return new HeatMap(key, [], () => ({
    title: `The load on each expert, over ${counted(total, "token")}`,
    rows: { title: "Layer", names: layers },
    columns: { title: "Expert", names: indices(experts) },
    colouring: () => figureColouring(shares, { ...scale, kind: "linear" }),
    describe: (cell) =>
      `${dump.cellName(cell)} was chosen ${counted(load[cell], "time")} (${formatShare(load[cell] / total)})`,
  }));
}

/**
 * @param {Dump} dump
 * @param {Report} report
 */
function passagesOf(dump, report) {
  return dump.passes.map(({ item, id, choice, tokens, prompt_length: promptLength }) => ({
    title: `${report.itemName(item, id)}${isMissing(choice) ? "" : `, choice ${choice}`}`,
    ids: tokens,
    promptLength: promptLength > 1 ? promptLength : 0,
  }));
}

/**
 * Lights the tokens of the chosen expert, more strongly the more it weighs.
 * @param {Reader} reader
 * @param {HeatMap} map
 * @param {() => Map<number, number>} weights
 */
function lightTokens(reader, map, weights) {
  const heaviest = derived([map.choice], () =>
    [...weights().values()].reduce((most, own) => Math.max(most, Math.abs(own)), 0),
  );
  reader.paintWith([map.choice], (span, token) => {
    const weight = weights().get(token);
    span.classList.toggle("lit", weight !== undefined);
    if (weight !== undefined) span.style.setProperty("--weight", String(Math.abs(weight) / (heaviest() || 1)));
  });
}

/**
 * @param {Dump} dump
 * @param {Reader} reader
 * @param {HeatMap} map
 */
function tokenPanel(dump, reader, map) {
  const markSlots = () => {
    for (const slot of element.querySelectorAll(".slot")) {
      slot.ariaPressed = String(slot.getAttribute("data-cell") === String(map.chosen));
    }
  };
  // Sorting the table makes its buttons anew.
  const element = el("div.panel.card.token-detail", { click: markSlots });
  watch([reader.token], () => {
    const scrolled = element.querySelector(".scroll")?.scrollTop;
    const detail = tokenDetail(dump, reader, (cell) => map.choice.set(cell));
    fill(element, detail).querySelector(".scroll")?.scrollTo({ top: scrolled });
  });
  watch([reader.token, map.choice], markSlots);
  return element;
}

/**
 * @param {Dump} dump
 * @param {string} id
 * @param {Report} report
 */
function routesView(dump, id, report) {
  const [map, shown] = [loadMap(dump, `${id}.expert`), dump.ids.length];
  const weights = derived([map.choice], () => (map.chosen === null ? new Map() : dump.tokensOf(map.chosen)));
  const reader = shown > 0 ? new Reader(`${id}.`, passagesOf(dump, report), report.vocabulary) : null;
  if (reader) lightTokens(reader, map, weights);
  const expertPanel = () => expertDetail(dump, map.chosen, [...weights().keys()], reader);
  return [
    note(
      `Each token chose up to ${dump.topK} of ${dump.experts} experts in each layer. Choose a token to see its experts. `,
      "The chosen expert's tokens are lit, more strongly the more it weighs. Prompts are grey.",
    ),
    shown < dump.total &&
      caution(`The text and its search have the first ${formatCount(shown)} of ${counted(dump.total, "token")}, `, [
        "and the map covers all. ",
        el("code", {}, "kengine report DIR --tokens N"),
        " shows more.",
      ]),
    el(
      dump.experts > WIDE_MAP ? "div.routes.wide" : "div.routes",
      {},
      reader && el("div.of-token", {}, reader.element, tokenPanel(dump, reader, map)),
      el("div.of-expert", {}, map.element, live("div.panel.card.expert-detail", [map.choice], expertPanel)),
    ),
  ];
}

/** @param {Report} report */
export async function routesSections(report) {
  const dumps = await Promise.all(report.data.routes.map(Dump.open));
  return dumps.map((dump, index) => {
    const id = index === 0 ? "routes" : `routes-${index + 1}`;
    const isEmpty = dump.layers.length === 0 || dump.total === 0;
    const content = isEmpty ? note("No token was routed.") : routesView(dump, id, report);
    return section(id, dumps.length > 1 ? `Routes from ${dump.probe}` : "Routes", content);
  });
}
