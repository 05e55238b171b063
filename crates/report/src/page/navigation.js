// The links to a page's sections, and the notice of a link that does not fit the page.

import { followAddress, oneOf, watch } from "#page/base/address.js";
import { caution } from "#page/base/blocks.js";
import { el, fill } from "#page/base/dom.js";

/** The notice quotes this many characters of an address. */
const QUOTED_CHARACTERS = 200;

/**
 * Puts the links before the sections of `main`, and opens the section that the address names. If it names none, the
 * first map or text in which it chooses something comes into view.
 * @param {Element} main
 */
export function addNavigation(main) {
  const sections = [...main.querySelectorAll("section")];
  const current = oneOf("section", [null, ...sections], ({ id }) => id);
  const show = () => {
    current.value?.scrollIntoView();
    current.value?.querySelector("h2")?.focus({ preventScroll: true });
  };
  // A plain link would replace the whole fragment, and with it the reader's other choices.
  const linkTo = (/** @type {HTMLElement} */ section) => {
    const click = (/** @type {MouseEvent} */ event) => {
      event.preventDefault();
      if (current.value === section) show();
      // The history remembers the scroll position at this moment, so the page scrolls only after it.
      current.set(section);
    };
    return el("a", { href: `#section=${section.id}`, click }, section.querySelector("h2")?.textContent);
  };
  const notice = el("div.stale-link", { role: "alert" });
  main.prepend(el("nav", { "aria-label": "Sections" }, sections.map(linkTo)), notice);
  const linked = main.querySelector("[data-linked]");
  linked?.closest("section")?.scrollIntoView();
  linked?.scrollIntoView({ block: "nearest" });
  watch([current], show);
  followAddress((ignored) => {
    const quoted = el("code", {}, ignored.join(", ").slice(0, QUOTED_CHARACTERS));
    fill(
      notice,
      ignored.length > 0 && caution("This report does not have all that the link asks for, and ignored ", quoted),
    );
    if (ignored.length > 0) notice.scrollIntoView({ block: "nearest" });
  });
}
