// One chart's drawing, which uPlot does. uplot.js is its release build, unchanged; see uplot.LICENSE.

import { html } from "./dom.js";
import { clock } from "./format.js";

const HEIGHT = 124;
const LEAST_WIDTH = 160;
const FONT = '11px Inter, -apple-system, "Segoe UI", Roboto, "Liberation Sans", sans-serif';
const TICK_SECONDS = [15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 14400, 21600];
const POINTER_EVENTS = ["mousedown", "mouseup", "click", "dblclick", "mousemove", "mouseleave", "mouseenter"];

const swatch = document.body.appendChild(html("span", { hidden: "" }));

/** A canvas cannot use the style sheet, so an element is asked what a class looks like in this theme. */
function ink(name, opacity = 1) {
  swatch.className = name;
  return getComputedStyle(swatch).color.replace(/^rgb\((.*)\)$/, `rgba($1, ${opacity})`);
}

export class Plot {
  #uplot = null;
  #shape = "";
  #view = null;

  /** `format` words a value, and `topFor` gives the top of the axis for the highest one. */
  constructor(element, format, topFor) {
    Object.assign(this, { element, format, topFor });
  }

  /** Each of `lines` has a `colour`, and gives its `value` at a point. */
  draw(lines, points, marks, start, end) {
    this.#view = { marks, start, end };
    const shape = JSON.stringify(lines.map(({ colour, isFilled, isDashed }) => [colour, isFilled, isDashed]));
    if (shape !== this.#shape) {
      this.#uplot?.destroy();
      this.#uplot = new uPlot(this.#options(lines), [[], ...lines.map(() => [])], this.element);
      this.#shape = shape;
    }
    // A row with no values breaks every line, so that nothing is drawn across a time without samples.
    const rows = points.flatMap((point) => (point.followsGap ? [{ at: point.at - 0.001, isGap: true }, point] : [point]));
    const columns = lines.map((line) => rows.map((row) => (row.isGap ? null : (line.value(row) ?? null))));
    this.#uplot.batch((uplot) => {
      uplot.setSize(this.#size());
      uplot.setData([rows.map((row) => row.at), ...columns]);
    });
  }

  timeAt(clientX) {
    return this.#uplot.posToVal(clientX - this.#uplot.over.getBoundingClientRect().left, "x");
  }

  /** `at` is null for no cursor. */
  point(at) {
    this.#uplot.setCursor({ left: at === null ? -10 : this.#uplot.valToPos(at, "x"), top: at === null ? -10 : 0 });
  }

  #size() {
    return { width: Math.max(this.element.clientWidth, LEAST_WIDTH), height: HEIGHT };
  }

  #options(lines) {
    const axis = { font: FONT, stroke: () => ink("quiet"), ticks: { show: false }, gap: 4 };
    return {
      ...this.#size(),
      padding: [9, 6, 0, 0],
      legend: { show: false },
      // The page moves all charts' cursors together, by pointer or by keyboard.
      cursor: { y: false, points: { size: 6 }, bind: Object.fromEntries(POINTER_EVENTS.map((name) => [name, () => null])) },
      scales: {
        x: { time: false, range: () => [this.#view.start, this.#view.end] },
        y: { range: (_, lowest, highest) => [0, this.topFor(highest ?? 0)] },
      },
      axes: [
        {
          ...axis,
          size: 20,
          space: 72,
          incrs: TICK_SECONDS,
          grid: { show: false },
          // A label that the right edge would cut is left out.
          values: (_, ticks, index, space, step) =>
            ticks.map((at) => (((this.#view.end - at) / step) * space < (step < 60 ? 22 : 12) ? "" : clock(at, step < 60))),
        },
        {
          ...axis,
          size: 54,
          grid: { stroke: () => ink("rule"), width: 1 },
          splits: (_, index, bottom, top) => [0, top / 2, top],
          values: (_, ticks) => ticks.map((value) => (value ? this.format(value) : "0")),
        },
      ],
      series: [{}, ...lines.map(series)],
      hooks: { draw: [(uplot) => this.#drawMarks(uplot)] },
    };
  }

  #drawMarks(uplot) {
    const { ctx, bbox } = uplot;
    const unit = uPlot.pxRatio;
    ctx.save();
    for (const mark of this.#view.marks) {
      const x = Math.round(uplot.valToPos(mark.at, "x", true));
      ctx.fillStyle = ink("wary", 0.4);
      ctx.fillRect(x, bbox.top, unit, bbox.height);
      ctx.fillStyle = ink("wary");
      ctx.fill(new Path2D(`M${x + unit / 2},${bbox.top}l${-4 * unit},${-6 * unit}h${8 * unit}z`));
    }
    ctx.restore();
  }
}

function series({ colour, isFilled, isDashed }) {
  return {
    stroke: () => ink(colour),
    fill: isFilled ? () => ink(colour, 0.11) : undefined,
    width: isDashed ? 1 : 1.5,
    dash: isDashed ? [4, 4] : undefined,
    points: { show: false, size: 4, width: 0, fill: () => ink(colour), filter: lonePoints },
  };
}

/** A value with no neighbour makes no line, so it gets a dot. */
function lonePoints(uplot, index) {
  const values = uplot.data[index];
  const isLone = (at) => values[at] !== null && (values[at - 1] ?? values[at + 1] ?? null) === null;
  return [...values.keys()].filter(isLone);
}
