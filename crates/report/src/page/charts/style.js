// The font and the colours of charts, which come from the style sheet.

export const FONT_SIZE = 11;
export const CHART_STYLE = { fontFamily: "inherit", fontSize: `${FONT_SIZE}px`, overflow: "visible" };

/**
 * Returns what one of the style sheet's variables, such as `--accent`, is at the moment.
 * @param {string} name
 */
export function variable(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(name).trim();
}

const ruler = document.createElement("canvas").getContext("2d");

/**
 * Returns the width of a text in pixels, with some to spare because a saved chart may be shown in a wider font.
 * @param {string} text
 */
export function textWidth(text, size = FONT_SIZE) {
  if (!ruler) return size * text.length;
  ruler.font = `${size}px ${variable("--sans")}`;
  return Math.ceil(1.1 * ruler.measureText(text).width);
}
