// What the reader has chosen, and how that is kept in the page's address.
// A pick is one option id for each menu of a kernel. A choice is {picks: [A] or [A, B], at: an index into sizes}.
"use strict";

const Choice = (() => {
  const PREFIXES = ["", "vs."];
  const quote = (text) => `“${text.length > 40 ? `${text.slice(0, 40)}…` : text}”`;
  const option = (menu, id) => menu.options.find((one) => one.id === id);

  // Whether some curve starts with these ids.
  function exists(kernel, ids) {
    const start = `${ids.join("/")}/`;
    return Object.keys(kernel.curves).some((key) => `${key}/`.startsWith(start));
  }

  // The pick that keeps as much of `wanted` as has a curve. Earlier menus win.
  function settle(kernel, wanted, notes) {
    const pick = [];
    kernel.menus.forEach((menu, i) => {
      const candidates = [wanted[i], menu.default, ...menu.options.map((one) => one.id)];
      const id = candidates.find((one) => option(menu, one) && exists(kernel, [...pick, one]));
      if (id !== wanted[i]) {
        const known = option(menu, wanted[i]);
        const cause = known ? `${known.text} cannot run with this model` : `there is no ${quote(wanted[i])}`;
        notes.push(`${menu.title}: ${cause}, so this shows ${option(menu, id).text}.`);
      }
      pick.push(id);
    });
    return pick;
  }

  // A first pick to compare with: the next precision, or else the next option of the first menu.
  function rival(kernel, pick) {
    const i = Math.max(kernel.menus.findIndex((menu) => menu.key === "dtype"), 0);
    const ids = kernel.menus[i].options.map((one) => one.id);
    const at = ids.indexOf(pick[i]);
    return settle(kernel, pick.with(i, ids[at + 1] ?? ids[at - 1]), []);
  }

  function nearest(sizes, size) {
    const distances = sizes.map((one) => Math.abs(Math.log(one / size)));
    return distances.indexOf(Math.min(...distances));
  }

  function readSize(kernel, text, notes) {
    const size = Number(text ?? kernel.size);
    const at = nearest(kernel.sizes, size >= 1 && Number.isFinite(size) ? size : kernel.size);
    if (kernel.sizes[at] !== size) {
      notes.push(`Size: ${quote(text)} was not precomputed, so this shows ${Dom.count(kernel.sizes[at])}.`);
    }
    return at;
  }

  function readName(query, names, notes) {
    const name = query.get("kernel") ?? names[0];
    if (names.includes(name)) return name;
    notes.push(`Kernel: there is no ${quote(name)}, so this shows the first.`);
    return names[0];
  }

  function read(kernel, query, notes) {
    const keys = PREFIXES.map((prefix) => kernel.menus.map((menu) => prefix + menu.key));
    const picks = [settle(kernel, kernel.menus.map((menu) => query.get(menu.key) ?? menu.default), notes)];
    if (keys[1].some((key) => query.has(key))) {
      picks.push(settle(kernel, keys[1].map((key, i) => query.get(key) ?? picks[0][i]), notes));
    }
    const known = ["kernel", "size", "highlight", ...keys.flat()];
    const unknown = [...query.keys()].filter((key) => !known.includes(key) && !key.startsWith("utm_"));
    if (unknown.length) notes.push(`This kernel has no setting ${quote(unknown.join(", "))}.`);
    return { picks, at: readSize(kernel, query.get("size"), notes) };
  }

  function write(name, kernel, { picks, at }) {
    const pairs = picks.flatMap((pick, p) => pick.map((id, i) => [PREFIXES[p] + kernel.menus[i].key, id]));
    return new URLSearchParams([["kernel", name], ...pairs, ["size", kernel.sizes[at]]]);
  }

  // What to draw for each pick. Beside another, a curve is named only by what sets it apart.
  function series(kernel, picks) {
    const curves = picks.map((pick) => kernel.curves[pick.join("/")]);
    const differs = kernel.menus.map((_, i) => picks[0][i] !== picks.at(-1)[i]);
    return picks.map((pick, p) => {
      const options = pick.map((id, i) => option(kernel.menus[i], id));
      // A bare number needs its menu's title.
      const words = options.map(({ id, text }, i) => (id === text.split(" ")[0] ? `${kernel.menus[i].title} ${text}` : text));
      return {
        ...curves[p],
        letter: picks.length > 1 ? "AB"[p] : "",
        colour: p && curves[p].colour === curves[0].colour ? kernel.spareColour : curves[p].colour,
        name: words.filter((_, i) => differs[i] || !differs.includes(true)).join(" · "),
        shape: Object.assign({}, ...options.map((one) => one.shape)),
      };
    });
  }

  return { exists, settle, rival, nearest, readName, read, write, series };
})();
