// All that the page uses of other people's code. `scripts/report-library` bundles it as `src/page/vendor/library.js`.

export { cell, dot, legend, line, plot, scale } from "@observablehq/plot";
export { csvFormatRows } from "d3-dsv";
