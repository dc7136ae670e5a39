// Making elements and writing numbers. The explorer uses plain scripts, because modules do not load from file://.
"use strict";

const Dom = (() => {
  // Children are nodes or text, never markup.
  function fill(element, attributes = {}, ...children) {
    for (const [name, value] of Object.entries(attributes)) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false) element.setAttribute(name, value);
    }
    element.append(...children.flat(Infinity).filter(Boolean));
    return element;
  }

  const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
  const svg = (tag, ...rest) => fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

  const digits = (least) => new Intl.NumberFormat("en-US", { minimumSignificantDigits: least, maximumSignificantDigits: 3 }).format;
  const threeDigits = digits(3);
  const short = digits(1);
  const count = new Intl.NumberFormat("en-US").format;

  function duration(ns, write = threeDigits) {
    const [unit, unitNs] = ns < 999.5e3 ? ["µs", 1e3] : ns < 999.5e6 ? ["ms", 1e6] : ["s", 1e9];
    return `${write(ns / unitNs)} ${unit}`;
  }

  return { html, svg, threeDigits, short, count, duration };
})();
