// Fits charts and tables to the room that they have, on any screen and on paper.

const REFIT_AFTER_MS = 150;

/** An element that measures itself once it is on the page, and again when the page's width or colours change. */
class Fitted extends HTMLElement {
  fit = () => {};

  connectedCallback() {
    this.refit();
  }

  refit() {
    if (this.isConnected) this.fit();
  }
}
customElements.define("fitted-box", Fitted);

/**
 * @param {string} className
 * @param {() => void} fit
 */
export function fitted(className, fit) {
  return Object.assign(new Fitted(), { className, fit });
}

function refitAll() {
  for (const element of document.querySelectorAll("fitted-box")) /** @type {Fitted} */ (element).refit();
}

/**
 * Runs `work` with the light colours in force, whatever the screen shows.
 * @template T
 * @param {() => T} work
 */
export function inLightColours(work) {
  document.documentElement.classList.add("light");
  try {
    return work();
  } finally {
    document.documentElement.classList.remove("light");
  }
}

export function keepFitted() {
  let [width, timer] = [innerWidth, 0];
  addEventListener("resize", () => {
    // A phone changes the height whenever it hides its address bar.
    if (innerWidth === width) return;
    clearTimeout(timer);
    [width, timer] = [innerWidth, setTimeout(refitAll, REFIT_AFTER_MS)];
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refitAll);
  // No script can measure the printed layout, so the class gives the page the width of paper beforehand.
  for (const event of ["beforeprint", "afterprint"]) {
    addEventListener(event, () => {
      document.documentElement.classList.toggle("on-paper", event === "beforeprint");
      refitAll();
    });
  }
}
