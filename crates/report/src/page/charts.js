// Colour scales and charts, drawn with Observable Plot.

const DARK = matchMedia("(prefers-color-scheme: dark)");
const PALETTES = {
  light: {
    sequential: ["#f1f6fb", "#c3dbee", "#7fb2d9", "#3b7cb8", "#1a4785", "#0c1f4a"],
    diverging: ["#16508f", "#7fb2d9", "#f4f4f2", "#e9a272", "#9c3512"],
  },
  dark: {
    sequential: ["#1a2433", "#1f3f66", "#2b66a0", "#4f97cd", "#9acbea", "#eaf6ff"],
    diverging: ["#8cc4f0", "#33689c", "#22262d", "#a85c30", "#f7b98a"],
  },
};
const CHART_STYLE = { fontFamily: "inherit", fontSize: "11px", overflow: "visible" };
/** A value this many interquartile ranges above the upper quartile does not stretch a scale. */
const OUTLIER_FENCE = 3;
/** Unless all such values would stretch it by no more than this factor. */
const BEARABLE_STRETCH = 3;
const NARROWEST_CELL = 2.5;
const CROWD = 2000;
/** A map with more columns than this needs the page's whole width. */
const WIDE_MAP = 64;

/**
 * @param {Float64Array} sorted
 * @param {number} share
 */
function quantile(sorted, share) {
  const at = share * (sorted.length - 1);
  return sorted[Math.floor(at)] + (at % 1) * (sorted[Math.ceil(at)] - sorted[Math.floor(at)]);
}

/** Rounds up to two significant digits. @param {number} size */
function roundUp(size) {
  const unit = 10 ** (Math.floor(Math.log10(size)) - 1);
  return Number(((Math.floor(size / unit) + 1) * unit).toPrecision(2));
}

/**
 * The range that a scale should cover, which leaves out outliers.
 * @param {Float64Array} sorted
 * @param {boolean} byLogarithm
 */
function usualRange(sorted, byLogarithm) {
  const places = byLogarithm ? sorted.map(Math.log) : sorted;
  const [lower, upper] = [quantile(places, 0.25), quantile(places, 0.75)];
  const reach = upper > lower ? OUTLIER_FENCE * (upper - lower) : Infinity;
  const first = places.findIndex((place) => place >= lower - reach / 2);
  const usual = sorted[places.findLastIndex((place) => place <= upper + reach)];
  return [sorted[first], sorted.at(-1) > BEARABLE_STRETCH * usual ? roundUp(usual) : sorted.at(-1)];
}

/** At most `most` round values from `low` to `high`, evenly spaced on a logarithmic axis. */
function logTicks(low, high, most) {
  const first = Math.floor(Math.log10(low));
  const decades = indices(Math.ceil(Math.log10(high)) - first + 1).map((index) => first + index);
  const within = (digits) =>
    decades
      .flatMap((decade) => digits.map((digit) => Number(`${digit}e${decade}`)))
      .filter((tick) => tick >= low && tick <= high);
  const steps = (count, size) => indices(count).map((index) => (1 + index * size).toFixed(1));
  const ticks = [[1], [1, 3], [1, 2, 5], steps(9, 1), steps(90, 0.1)].map(within).find((ticks) => ticks.length >= 3);
  const step = Math.ceil(ticks?.length / most);
  return ticks?.filter((_, index) => index % step === 0) ?? [low, high];
}

/**
 * Plot's options for an axis that is linear near zero and logarithmic beyond.
 * @param {Float64Array} sizes Sorted, over 0
 */
function signedAxis(sizes, limit, ticksEachSide) {
  const constant = quantile(sizes, 0.5);
  const ticks = logTicks(Math.min(2 * constant, limit), limit, ticksEachSide).slice(-ticksEachSide);
  const distinct = [...new Set(ticks)];
  return { type: "symlog", constant, ticks: [...distinct.map((tick) => -tick).reverse(), 0, ...distinct] };
}

/**
 * @typedef {object} Colouring
 * @property {(value: Value) => string | null} colourOf Null leaves the cell hatched
 * @property {Content} legend
 */

/**
 * @param {string | null} colour
 * @param {string} meaning
 */
function swatch(colour, meaning) {
  const patch = colour === null ? el("span.patch.hatched") : el("span.patch", { style: `background: ${colour}` });
  return el("span.swatch", {}, patch, meaning);
}

/**
 * Colours figures. Outliers, zeros, and values that are missing or not finite each get a colour of their own.
 * @param {Value[]} values
 * @param {object} options
 * @param {"log" | "linear" | "signed" | "centred"} options.kind
 * @param {string} options.title
 * @param {string} options.missing What a hatched cell means
 * @param {(value: number) => string} [options.format]
 * @param {boolean} [options.fenced] Whether outliers are kept off the scale
 * @returns {Colouring}
 */
function figureColouring(values, { kind, title, missing, format = formatTick, fenced = true }) {
  const palette = PALETTES[DARK.matches ? "dark" : "light"];
  const sizes = Float64Array.from(values.filter(Number.isFinite), Math.abs)
    .filter((size) => size > 0)
    .sort();
  const range = fenced ? usualRange(sizes, kind !== "linear") : [sizes[0], sizes.at(-1)];
  const high = range[1] ?? 1;
  const low = range[0] < high ? range[0] : high / 10;
  const shapes = {
    log: () => ({ type: "log", domain: [low, high], range: palette.sequential, ticks: logTicks(low, high, 5) }),
    linear: () => ({ type: "linear", domain: [0, high], range: palette.sequential, ticks: 4 }),
    centred: () => ({ type: "linear", domain: [-high, high], range: palette.diverging, ticks: 4 }),
    signed: () => ({
      ...signedAxis(sizes.length ? sizes : [1], high, 2),
      domain: [-high, high],
      range: palette.diverging,
    }),
  };
  const { ticks, ...shape } = shapes[kind]();
  const color = { ...shape, clamp: true, interpolate: "lab" };
  const scale = Plot.scale({ color });

  const limit = format(high);
  const exceptions = [
    { colour: null, meaning: missing, holds: isMissing },
    { colour: "var(--broken)", meaning: "NaN or infinite", holds: (value) => !Number.isFinite(value) },
    { colour: "var(--outlier)", meaning: `outlier, over ${limit}`, holds: (value) => value > high },
    { colour: "var(--outlier-low)", meaning: `outlier, under -${limit}`, holds: (value) => value < -high },
    { colour: "var(--zero)", meaning: "exactly 0", holds: (value) => kind === "log" && value === 0 },
  ];
  const exceptionOf = (value) => exceptions.find(({ holds }) => holds(value));
  const met = new Set(values.map(exceptionOf));
  const tickFormat = (tick) => format(Number(tick.toPrecision(3)));
  const ramp = { width: 280, height: 46, marginLeft: 10, marginRight: 10, style: CHART_STYLE };
  return {
    colourOf: (value) => {
      const exception = exceptionOf(value);
      return exception ? exception.colour : scale.apply(value);
    },
    legend: [
      met.has(undefined) && Plot.legend({ color, label: title, ticks, tickFormat, ...ramp }),
      exceptions.filter((exception) => met.has(exception)).map(({ colour, meaning }) => swatch(colour, meaning)),
    ],
  };
}

/** Holds a drawing that depends on its width and on the colour scheme. */
class Chart {
  /** @type {Chart[]} */
  static all = [];

  /** Charts can only be measured once they are on the page. */
  static drawAll() {
    Chart.all.forEach((chart) => chart.redraw());
    DARK.addEventListener("change", () => Chart.all.forEach((chart) => chart.redraw()));
    let waiting;
    addEventListener("resize", () => {
      clearTimeout(waiting);
      const isStale = (chart) => chart.width !== chart.element.clientWidth;
      waiting = setTimeout(() => Chart.all.filter(isStale).forEach((chart) => chart.redraw()), 150);
    });
  }

  /** @param {(width: number) => Content} draw */
  constructor(draw) {
    this.draw = draw;
    this.element = el("div.chart");
    Chart.all.push(this);
  }

  redraw() {
    if (!this.element.isConnected) return;
    this.width = this.element.clientWidth;
    fill(this.element, this.draw(Math.max(this.width, 280)));
  }
}

/**
 * Shows a few words beside the pointer.
 * @param {HTMLElement} area
 * @param {(event: MouseEvent) => string | null} describe
 */
function addTooltip(area, describe) {
  const tip = el("div.tooltip", { hidden: "" });
  area.append(tip);
  area.addEventListener("pointerleave", () => (tip.hidden = true));
  area.addEventListener("pointermove", (event) => {
    const text = describe(event);
    tip.hidden = text === null;
    fill(tip, text);
    tip.style.left = `${clamp(event.clientX + 12, 0, document.documentElement.clientWidth - tip.offsetWidth - 4)}px`;
    tip.style.top = `${event.clientY + 16}px`;
  });
}

/**
 * The pointer's place within an element.
 * @param {MouseEvent} event
 * @param {Element} element
 */
function pointerIn(event, element) {
  const { left, top } = element.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/** Every first, second, fourth... index, as far apart as labels need. */
function spacedTicks(count, size, room) {
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(room / size)));
  return indices(count).filter((index) => index % step === 0);
}

/** A grid of coloured cells, numbered row by row, of which the pointer or the arrow keys choose one. */
class HeatMap {
  /**
   * @param {object} options
   * @param {{title: string, names: (number | string)[]}} options.rows
   * @param {{title: string, names: (number | string)[]}} options.columns
   * @param {() => Value[]} options.values
   * @param {(values: Value[]) => Colouring} options.colouring
   * @param {(cell: number) => string} options.describe
   * @param {(cell: number) => void} [options.onChoice]
   */
  constructor(options) {
    this.options = options;
    this.chosen = null;
    this.cursor = el("div.cursor", { hidden: "" });
    this.readout = el("p.readout", { "aria-live": "polite" });
    this.chart = new Chart((width) => this.draw(width));
    this.rowList = dropDown(options.rows.title, options.rows.names, (row) => this.move({ row }));
    this.columnList = dropDown(options.columns.title, options.columns.names, (column) => this.move({ column }));
    const lists = [this.rowList, this.columnList];
    lists.forEach(({ select }) => (select.selectedIndex = -1));
    const controls = el(
      "div.controls",
      {},
      lists.map(({ element }) => element),
      this.readout,
    );
    this.element = el("div.heat-map", {}, this.chart.element, controls);
  }

  get width() {
    return this.options.columns.names.length;
  }

  get height() {
    return this.options.rows.names.length;
  }

  get place() {
    return { row: Math.floor(this.chosen / this.width), column: this.chosen % this.width };
  }

  /** @param {number} cell */
  choose(cell) {
    this.chosen = cell;
    this.showChoice();
    this.options.onChoice?.(cell);
  }

  /** @param {{row?: number, column?: number}} to */
  move(to) {
    const { row, column } = { ...this.place, ...to };
    this.choose(clamp(row, 0, this.height - 1) * this.width + clamp(column, 0, this.width - 1));
  }

  showChoice() {
    if (this.chosen === null) return;
    const { row, column } = this.place;
    [this.rowList.select.selectedIndex, this.columnList.select.selectedIndex] = [row, column];
    this.cursor.hidden = false;
    const [width, height] = [100 / this.width, 100 / this.height];
    this.cursor.style.cssText = `left: ${column * width}%; top: ${row * height}%; width: ${width}%; height: ${height}%`;
    fill(this.readout, this.options.describe(this.chosen));
  }

  /** @param {number} room */
  draw(room) {
    const { rows, columns, values, colouring } = this.options;
    const hasWords = typeof rows.names[0] === "string";
    const margins = { marginLeft: hasWords ? 84 : 44, marginRight: 4, marginTop: 4, marginBottom: 36 };
    const cellWidth = clamp((room - margins.marginLeft - margins.marginRight) / this.width, NARROWEST_CELL, 56);
    const cellHeight = clamp(Math.floor(400 / this.height), 7, 28);
    const [width, height] = [cellWidth * this.width, cellHeight * this.height];
    const shown = values();
    const { colourOf, legend } = colouring(shown);
    const colours = shown.map(colourOf);
    const axis = ({ title, names }, size, labelRoom) => ({
      label: title,
      domain: indices(names.length),
      ticks: spacedTicks(names.length, size, labelRoom),
      tickFormat: (index) => visible(String(names[index])),
      tickSize: 0,
      tickPadding: 6,
      padding: 0,
      round: false,
    });
    const picture = Plot.plot({
      ...margins,
      width: width + margins.marginLeft + margins.marginRight,
      height: height + margins.marginTop + margins.marginBottom,
      style: CHART_STYLE,
      x: axis(columns, cellWidth, this.width > 100 ? 30 : 18),
      y: { ...axis(rows, cellHeight, 13), label: hasWords ? null : rows.title },
      color: { type: "identity" },
      marks: [
        Plot.cell(indices(colours.length), {
          x: (cell) => cell % this.width,
          y: (cell) => Math.floor(cell / this.width),
          fill: colours,
          shapeRendering: "crispEdges",
          ...(cellWidth >= 10 && { stroke: "var(--surface)", strokeWidth: 1 }),
        }),
      ],
    });
    const style = `left: ${margins.marginLeft}px; top: ${margins.marginTop}px; width: ${width}px; height: ${height}px`;
    const canvas = el("div.canvas", {}, el("div.hatched", { style }), picture, this.target(style));
    this.showChoice();
    return [el("div.legend", {}, legend), el("div.scroll", {}, canvas)];
  }

  /** The transparent area over the cells, which takes the pointer and the keys. @param {string} style */
  target(style) {
    const cellAt = (event) => {
      const [x, y] = pointerIn(event, area);
      const { width, height } = area.getBoundingClientRect();
      const index = (share, count) => clamp(Math.floor(share * count), 0, count - 1);
      return index(y / height, this.height) * this.width + index(x / width, this.width);
    };
    const step = (down, right) => () =>
      this.move(this.chosen === null ? {} : { row: this.place.row + down, column: this.place.column + right });
    const keydown = onKeys({
      ArrowUp: step(-1, 0),
      ArrowDown: step(1, 0),
      ArrowLeft: step(0, -1),
      ArrowRight: step(0, 1),
    });
    const label = `Map by ${this.options.rows.title} and ${this.options.columns.title}. The arrow keys choose a cell`;
    const click = (event) => this.choose(cellAt(event));
    const area = el(
      "div.target",
      { style, tabindex: 0, role: "application", "aria-label": label, keydown, click },
      this.cursor,
    );
    addTooltip(area, (event) => this.options.describe(cellAt(event)));
    return area;
  }
}

/** Plot's options for a logarithmic axis around these positive values. @param {number[]} values */
function logAxis(values) {
  const sorted = Float64Array.from(values).sort();
  const domain = [sorted[0] / 1.3, sorted.at(-1) * 1.3];
  return { type: "log", domain, ticks: logTicks(domain[0], domain[1], 8) };
}

/**
 * Points over a logarithmic x axis. A click chooses the nearest.
 * @template {{x: number, y: number}} Point
 * @param {Point[]} points
 * @param {object} options
 * @param {number} options.width
 * @param {string} options.xTitle
 * @param {string} options.yTitle
 * @param {boolean} options.isSigned If not, y is logarithmic too
 * @param {(point: Point) => string} options.describe
 * @param {(point: Point) => void} options.choose
 * @returns {{element: HTMLElement, ring: (point: Point | undefined) => void}}
 */
function scatterPlot(points, { width, xTitle, yTitle, isSigned, describe, choose }) {
  const heights = points.map(({ y }) => y);
  const sizes = Float64Array.from(heights, Math.abs)
    .filter((size) => size > 0)
    .sort();
  const signed = () => (sizes.length ? signedAxis(sizes, sizes.at(-1), 4) : {});
  // A crowd needs faint dots, which would hide the few that matter most.
  const crowdBelow = points.length > CROWD ? quantile(sizes, 0.998) : 0;
  const dots = (part, r, fillOpacity) => Plot.dot(part, { x: "x", y: "y", r, fill: "var(--accent)", fillOpacity });
  const isInCrowd = ({ y }) => Math.abs(y) < crowdBelow;
  const standingOut = points.filter((point) => !isInCrowd(point));
  const picture = Plot.plot({
    width,
    height: 340,
    marginLeft: 52,
    marginTop: 28,
    marginBottom: 40,
    style: CHART_STYLE,
    grid: true,
    x: { ...logAxis(points.map(({ x }) => x)), label: xTitle, tickFormat: (tick) => `${formatTick(100 * tick)}%` },
    y: { ...(isSigned ? signed() : logAxis(heights)), label: yTitle, tickFormat: formatTick, inset: 6 },
    marks: [dots(points.filter(isInCrowd), 1.5, 0.3), dots(standingOut, 2.75, 0.6)],
  });
  const [xScale, yScale] = [picture.scale("x"), picture.scale("y")];
  const placeOf = ({ x, y }) => [xScale.apply(x), yScale.apply(y)];
  const places = points.map(placeOf);
  const nearest = (event) => {
    const [x, y] = pointerIn(event, picture);
    let [best, least] = [null, 16 ** 2];
    places.forEach((place, index) => {
      const distance = (place[0] - x) ** 2 + (place[1] - y) ** 2;
      if (distance < least) [best, least] = [points[index], distance];
    });
    return best;
  };
  const click = (event) => {
    const point = nearest(event);
    if (point) choose(point);
  };
  const marker = el("div.ring", { hidden: "" });
  const element = el("div.canvas.scatter", { click }, picture, marker);
  addTooltip(element, (event) => {
    const point = nearest(event);
    return point && describe(point);
  });
  const ring = (point) => {
    marker.hidden = !point;
    if (point) [marker.style.left, marker.style.top] = placeOf(point).map((pixels) => `${pixels}px`);
  };
  return { element, ring };
}

/**
 * One figure over the layers. The line breaks where it was not measured.
 * @param {Row[]} rows
 * @param {string} field
 * @param {{title: string, format: Function, axis: object}} options
 */
function layerChart(rows, field, { title, format, axis }) {
  const points = rows.map((row) => ({ layer: row.layer, y: Number.isFinite(row[field]) ? row[field] : NaN }));
  const describe = ({ layer, y }) => `Layer ${layer}: ${format(y)}`;
  const draw = (width) =>
    Plot.plot({
      width,
      height: 230,
      marginLeft: 52,
      marginTop: 28,
      marginBottom: 36,
      style: CHART_STYLE,
      x: {
        type: "point",
        label: "Layer",
        ticks: spacedTicks(rows.length, width / rows.length, 26).map((at) => rows[at].layer),
      },
      y: { label: title, grid: true, nice: true, ticks: 5, tickFormat: formatTick, ...axis },
      marks: [
        Plot.line(points, { x: "layer", y: "y", stroke: "var(--accent)" }),
        Plot.dot(points, { x: "layer", y: "y", r: 3, fill: "var(--accent)", title: describe }),
      ],
    });
  return new Chart(draw).element;
}
