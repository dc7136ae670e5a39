// Draws precomputed curves on log axes, with their ratio beneath when there are two.
"use strict";

const Chart = (() => {
  const { svg, short, duration } = Dom;
  const LEFT = 56, RIGHT = 12, TOP = 24, BOTTOM = 44, GAP = 30, RATIO_HEIGHT = 70;
  const UNBACKED = { e: "Extrapolated", t: "Transferred" };

  function logScale(low, high, from, to) {
    const stretch = (to - from) / Math.log(high / low);
    const scale = (value) => from + stretch * Math.log(value / low);
    return Object.assign(scale, { low, high, from, to, invert: (pixel) => low * Math.exp((pixel - from) / stretch) });
  }

  // The densest round ticks that leave room for their labels.
  function timeTicks(y) {
    const powers = Array.from({ length: 13 }, (_, power) => 10 ** power);
    return [[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1]]
      .map((steps) => powers.flatMap((power) => steps.map((step) => step * power)))
      .map((ticks) => ticks.filter((tick) => tick >= y.low && tick <= y.high))
      .find((ticks, i) => ticks.length <= 9 || i === 2);
  }

  function sizeTicks(x) {
    const stride = Math.ceil(44 / (x(2) - x(1)));
    return Array.from({ length: 31 }, (_, i) => 2 ** (i * stride)).filter((tick) => tick >= x.low && tick <= x.high);
  }

  const sizeLabel = (size) => (size >= 1024 ? `${size / 1024}k` : `${size}`);
  const text = (x, y, anchor, words, kind = "") => svg("text", { x, y, "text-anchor": anchor, class: kind }, words);
  const line = (x1, y1, x2, y2, kind) => svg("line", { x1, y1, x2, y2, class: kind });
  const points = (xs, y, values) => values.map((value, i) => `${xs[i].toFixed(1)},${y(value).toFixed(1)}`);

  function grid(x, y, ticks, label, title) {
    return [
      sizeTicks(x).map((tick) => line(x(tick), y.from, x(tick), y.to, "rule")),
      ticks.map((tick) => [line(x.from, y(tick), x.to, y(tick), "rule"), text(x.from - 7, y(tick) + 4, "end", label(tick))]),
      line(x.from, y.from, x.to, y.from, "axis"),
      text(0, y.to - 10, "start", title, "title"),
    ];
  }

  const shade = (row, x, y, width, height) => svg("rect", { x, y, width, height, class: `unbacked unbacked-${row}` });

  // Each run of sizes that no measurement backs, widened to the backed size on either side.
  function shading(curve, row, xs, y) {
    return [...curve.basis.matchAll(/e+|t+/g)].map(({ 0: run, index }) => {
      const left = xs[Math.max(index - 1, 0)], right = xs[Math.min(index + run.length, xs.length - 1)];
      return shade(row, left, y.to, right - left, y.from - y.to);
    });
  }

  function marker(row, x, y, radius, kind) {
    const square = { x: x - radius, y: y - radius, width: 2 * radius, height: 2 * radius, class: kind };
    return row ? svg("rect", square) : svg("circle", { cx: x, cy: y, r: radius, class: kind });
  }

  const group = (curve, row, ...children) => svg("g", { class: `series series-${row}`, style: `--own: ${curve.colour}` }, children);

  function plot(curve, row, xs, y, radius) {
    return group(
      curve, row,
      svg("polygon", { class: "band", points: [...points(xs, y, curve.low), ...points(xs, y, curve.high).reverse()].join(" ") }),
      svg("polyline", { class: "estimate", points: points(xs, y, curve.latency).join(" ") }),
      curve.measured.map((ns, i) => ns && marker(row, xs[i], y(ns), radius, "measured")),
    );
  }

  // In the top left corner, which rising curves leave empty.
  function legend(series) {
    const [x, y] = [LEFT + 12, TOP + 14];
    const zones = series.flatMap((curve, row) => {
      const words = Object.keys(UNBACKED).filter((letter) => curve.basis.includes(letter)).map((letter) => UNBACKED[letter]);
      return words.length ? [{ row, label: `${curve.letter && `${curve.letter}: `}${words.join(", ")}` }] : [];
    });
    return group(
      series[0], 0,
      zones.map(({ row, label }, i) => [
        svg("g", { class: "swatch" }, shade(row, x, y + 29 + 17 * i, 20, 11)),
        text(x + 27, y + 38 + 17 * i, "start", label, "zone"),
      ]),
      marker(0, x + 10, y, 3.2, "key"),
      svg("rect", { x, y: y + 12, width: 20, height: 10, class: "band" }),
      line(x, y + 17, x + 20, y + 17, "estimate"),
      text(x + 27, y + 4, "start", "Measured"),
      text(x + 27, y + 21, "start", "Estimate, 90% band"),
    );
  }

  function ratioPanel([a, b], x, xs, top) {
    const ratios = b.latency.map((ns, i) => ns / a.latency[i]);
    const [low, high] = [Math.min(...ratios, 0.9), Math.max(...ratios, 1.1)];
    const y = logScale(low / 1.05, high * 1.05, top + RATIO_HEIGHT, top);
    const ends = [low, high].map((end) => Number(end.toPrecision(2))).filter((end) => Math.abs(y(end) - y(1)) > 13);
    const nodes = [
      grid(x, y, [1, ...ends], (tick) => `${short(tick)}×`, "Ratio, B / A"),
      line(x.from, y(1), x.to, y(1), "axis"),
      svg("polyline", { class: "ratio", points: points(xs, y, ratios).join(" ") }),
    ];
    return { nodes, mark: (at) => svg("circle", { cx: xs[at], cy: y(ratios[at]), r: 3.5, class: "ratio-mark" }) };
  }

  // Returns the picture, a function that moves its cursor to a size's index, and the index under a pixel.
  function draw(kernel, series, width) {
    const { sizes } = kernel;
    const times = series.flatMap((curve) => [...curve.low, ...curve.high, ...curve.measured]).filter(Boolean);
    const x = logScale(sizes[0], sizes.at(-1), LEFT, width - RIGHT);
    const y = logScale(Math.min(...times) / 1.2, Math.max(...times) * 1.1, TOP + Math.min(Math.max(230, 0.4 * width), 310), TOP);
    const xs = sizes.map(x);
    const ratio = series.length > 1 && ratioPanel(series, x, xs, y.from + GAP);
    const floor = y.from + (ratio ? GAP + RATIO_HEIGHT : 0);
    const cursor = svg("g");
    const hatch = svg(
      "pattern", { id: "explorer-hatch", width: 7, height: 7, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      line(1, 0, 1, 7, "hatch"),
    );
    const picture = svg(
      "svg", { viewBox: `0 0 ${width} ${floor + BOTTOM}`, "aria-hidden": "true" },
      hatch,
      grid(x, y, timeTicks(y), (tick) => duration(tick, short), "Latency"),
      series.map((curve, row) => shading(curve, row, xs, y)),
      series.map((curve, row) => plot(curve, row, xs, y, width < 500 ? 2.4 : 3.2)),
      legend(series),
      ratio.nodes,
      sizeTicks(x).map((tick) => text(Math.min(x(tick), width - 16), floor + 17, "middle", sizeLabel(tick))),
      text((x.from + x.to) / 2, floor + 37, "middle", kernel.axis, "title"),
      cursor,
    );

    function point(at) {
      const marks = series.map((curve, row) => group(curve, row, marker(row, xs[at], y(curve.latency[at]), 6, "mark")));
      const size = Dom.count(sizes[at]);
      const label = text(Math.min(Math.max(xs[at], LEFT + 12), width - 28), TOP - 10, "middle", size, "title");
      cursor.replaceChildren(line(xs[at], TOP - 4, xs[at], floor, "cursor"), label, ...marks, ratio ? ratio.mark(at) : "");
    }

    return { picture, point, indexAt: (pixel) => Choice.nearest(sizes, x.invert(pixel)) };
  }

  return { draw };
})();
