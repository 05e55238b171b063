// Shows a few words beside the pointer.

import { el, fill } from "#page/base/dom.js";
import { clamp } from "#page/base/numbers.js";

/**
 * @param {HTMLElement} area
 * @param {(event: MouseEvent) => string | null} describe
 */
export function addTooltip(area, describe) {
  const tip = el("div.tooltip", { hidden: "" });
  area.append(tip);
  const hide = () => {
    tip.hidden = true;
  };
  area.addEventListener("pointerleave", hide);
  // A key or the Back button can change the chart under a pointer that lies still.
  addEventListener("keydown", hide);
  addEventListener("popstate", hide);
  area.addEventListener("pointermove", (event) => {
    const text = describe(event);
    tip.hidden = text === null;
    fill(tip, text);
    tip.style.left = `${clamp(event.clientX + 12, 0, document.documentElement.clientWidth - tip.offsetWidth - 4)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
}
