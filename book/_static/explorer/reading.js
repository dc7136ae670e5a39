// The values at one size: as cards, as a sentence for screen readers, and as the Python call that gives them.
"use strict";

const Reading = (() => {
  const { html, duration, count, threeDigits } = Dom;
  const BASES = { m: "measured", i: "interpolated", e: "extrapolated", t: "transferred" };
  const BOUNDS = { o: "overhead", m: "memory", c: "compute" };

  // A unit that both ends share is written once.
  const interval = (curve, at) => `${duration(curve.low[at])} to ${duration(curve.high[at])}`.replace(/ (\S+)( to \S+ \1)$/, "$2");
  const ratio = ([a, b], at) => `B takes ${threeDigits(b.latency[at] / a.latency[at])}× as long as A.`;

  function card(curve, row, at) {
    const measured = curve.measured[at];
    const basis = measured ? `Measured: ${duration(measured)}` : `Not measured: ${BASES[curve.basis[at]]}`;
    return html(
      "div", { class: `reading series series-${row}`, style: `--own: ${curve.colour}` },
      html("div", { class: "name" }, curve.letter && html("b", {}, `${curve.letter} `), curve.name),
      html("div", { class: "latency" }, duration(curve.latency[at])),
      html(
        "div", { class: "facts" },
        html("span", { class: "interval" }, `90%: ${interval(curve, at)}`),
        html("span", { class: `basis basis-${curve.basis[at]}` }, basis),
        html("span", { class: "bound" }, `Bound by ${BOUNDS[curve.bound[at]]}`),
      ),
    );
  }

  function cards(series, at) {
    const all = series.map((curve, row) => card(curve, row, at));
    return series.length > 1 ? [...all, html("div", { class: "verdict" }, ratio(series, at))] : all;
  }

  function sentence(kernel, series, at) {
    const parts = series.map((curve) => {
      const basis = BASES[curve.basis[at]];
      return `${curve.letter} ${duration(curve.latency[at])}, 90% interval ${interval(curve, at)}, ${basis}.`.trim();
    });
    return [`${kernel.axis} ${count(kernel.sizes[at])}:`, ...parts, series.length > 1 ? ratio(series, at) : ""].join(" ").trim();
  }

  function python(kernel, series, at) {
    const calls = series.map((curve) => {
      const shape = Object.entries({ [kernel.along]: kernel.sizes[at], ...curve.shape });
      const words = shape.map(([column, value]) => `${column}=${JSON.stringify(value)}`);
      return `${curve.letter.toLowerCase() || "estimate"} = ks.estimate("${kernel.table}", ${words.join(", ")})`;
    });
    return ["import kernelscale as ks", ...calls].join("\n");
  }

  return { cards, sentence, python };
})();
