// Shows a drawing with its title, its legend and the buttons that save it.

/** @import { Choice } from "#page/base/address.js" */
/** @import { Drawing } from "#page/charts/save.js" */
import { watch } from "#page/base/address.js";
import { note } from "#page/base/blocks.js";
import { button } from "#page/base/controls.js";
import { el, fill } from "#page/base/dom.js";
import { fitted, inLightColours } from "#page/base/fitting.js";
import { savePng, saveSvg, standalone } from "#page/charts/save.js";

const LEAST_WIDTH = 280;

/** A saved chart has this width on any screen. */
const SAVED_WIDTH = 760;

/**
 * @param {Choice<any>[]} inputs The choices that the drawing depends on
 * @param {(width: number) => Drawing | string} draw Gives a sentence if there is nothing to draw
 * @param {object} parts These outlive each drawing, so that they keep the keyboard's focus
 * @param {HTMLElement} [parts.overlay] Lies over the picture
 * @param {HTMLElement} [parts.controls] Stand under the picture
 */
export function chart(inputs, draw, { overlay, controls } = {}) {
  const [title, legend, picture, notes] = [el("h3"), el("div.legend"), el("div.picture"), el("div")];
  const scroller = el("div.scroll", {}, el("div.canvas", {}, picture, overlay));
  const saveWith = (/** @type {typeof saveSvg} */ save) => () =>
    inLightColours(() => {
      const drawing = draw(SAVED_WIDTH);
      if (typeof drawing !== "string") save(standalone(drawing));
    });
  const buttons = [button("SVG", saveWith(saveSvg), "link"), button("PNG", saveWith(savePng), "link")];
  const body = el(
    "div",
    {},
    el("div.chart-head", {}, title, el("div.export", {}, "Save as", buttons)),
    legend,
    el("p.note.scroll-sign", {}, "The map is wider than the page. Scroll sideways for the rest."),
    scroller,
    controls,
  );
  const box = fitted("chart", () => {
    const room = Math.max(box.clientWidth, LEAST_WIDTH);
    const drawing = draw(room);
    body.hidden = typeof drawing === "string";
    if (typeof drawing === "string") {
      fill(notes, note(drawing));
      return;
    }
    const noteViews = drawing.notes?.map((text) => note(text));
    fill(title, drawing.title);
    fill(legend, drawing.legend);
    fill(picture, drawing.picture);
    fill(notes, noteViews);
    box.classList.toggle("scrolls", Number(drawing.picture.getAttribute("width")) > room + 1);
    drawing.onShown?.();
  });
  watch(inputs, () => box.refit());
  return fill(box, body, notes);
}
