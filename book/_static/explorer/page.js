// Lays out the explorer and answers the reader. Every value comes from curves/KERNEL.js, which the package writes.
"use strict";

const explorerKernels = {};

(() => {
  const { html, count } = Dom;
  const script = document.currentScript;
  const titles = JSON.parse(script.dataset.kernels);
  const STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -5, PageUp: 5, Home: -Infinity, End: Infinity };
  let name, wanted, kernel, choice, series, drawing;

  const tabs = Object.entries(titles).map(([value, title]) =>
    html("label", {}, html("input", { type: "radio", name: "kernel", value, onchange: () => open(value) }), html("span", {}, title)),
  );
  const notice = html("div", { class: "notice", role: "alert" });
  const menus = html("div");
  const stack = html("span", { class: "stack" });
  const compare = html("button", { type: "button", onclick: toggleRival });
  const chart = html("div", {
    class: "chart", role: "slider", tabindex: 0, "aria-label": "Latency chart; the arrow keys change the size",
    onpointerdown: follow, onpointermove: follow, onpointerup: follow, onkeydown: step, onkeyup: remember,
    onpointerleave: () => show(choice.at),
  });
  const sizeTitle = html("span");
  const size = html("select", { onchange: () => keep(size.selectedIndex) });
  const nudge = (by, label, sign) => html("button", { type: "button", "aria-label": label, onclick: () => keep(choice.at + by) }, sign);
  const readings = html("div", { class: "readings" });
  const call = html("code");
  const copied = html("span", { role: "status" });
  const copy = (label, content) => html("button", { type: "button", onclick: () => copyText(content()) }, label);
  const body = html(
    "div", { hidden: "" },
    menus,
    html("div", { class: "bar" }, compare, stack),
    chart,
    html(
      "div", { class: "readout" },
      html("div", { class: "size" }, html("label", {}, sizeTitle, size), nudge(-1, "Smaller size", "−"), nudge(1, "Larger size", "+")),
      readings,
    ),
    html("div", { class: "call" }, call),
    html("div", { class: "bar" }, copy("Copy Python", () => call.textContent), copy("Copy link", () => (remember(), location.href)), copied),
  );

  function tell(notes) {
    notice.replaceChildren(...notes.map((note) => html("div", {}, note)));
  }

  function load(next) {
    return new Promise((onload, onerror) => {
      if (explorerKernels[next]) onload();
      else document.head.append(html("script", { src: new URL(`curves/${next}.js`, script.src), onload, onerror }));
    });
  }

  async function open(next, query, notes = []) {
    wanted = next;
    root.setAttribute("aria-busy", "true");
    const loaded = await load(next).then(() => true, () => false);
    if (wanted !== next) return; // the reader has moved on
    if (loaded) {
      [name, kernel] = [next, explorerKernels[next]];
      choice = Choice.read(kernel, query ?? new URLSearchParams(), notes);
      body.hidden = false;
      stack.textContent = `Measured on ${kernel.stack}`;
      sizeTitle.textContent = kernel.axis;
      size.replaceChildren(...kernel.sizes.map((one) => html("option", { value: one }, count(one))));
      chart.setAttribute("aria-valuemin", kernel.sizes[0]);
      chart.setAttribute("aria-valuemax", kernel.sizes.at(-1));
      layOutMenus();
      update();
      if (!query) remember();
    } else {
      notes.push(`The curves of ${titles[next]} did not load. Check your connection and choose it again.`);
    }
    for (const input of root.querySelectorAll("[name=kernel]")) input.checked = input.value === name;
    tell(notes);
    root.setAttribute("aria-busy", "false");
  }

  function layOutMenus() {
    const paired = choice.picks.length > 1;
    const rows = choice.picks.map((_, p) =>
      html(
        "div", { class: `menus series series-${p}`, role: "group", "aria-label": `Choice ${"AB"[p]}` },
        paired && html("b", { class: "letter", "aria-hidden": "true" }, "AB"[p]),
        kernel.menus.map((menu, i) => {
          const options = menu.options.map((one) => html("option", { value: one.id }, one.text));
          const select = html("select", { "aria-label": paired && `${menu.title} of ${"AB"[p]}`, onchange: () => pick(p, i, select.value) }, options);
          return html("label", {}, html("span", {}, menu.title), select);
        }),
      ),
    );
    menus.replaceChildren(...rows);
    compare.textContent = paired ? "Remove B" : "Compare with another choice";
  }

  // The menus are updated in place, so that the one in use keeps the focus.
  function update() {
    series = Choice.series(kernel, choice.picks);
    choice.picks.forEach((ids, p) => {
      menus.children[p].style.setProperty("--own", series[p].colour);
      menus.children[p].querySelectorAll("select").forEach((select, i) => {
        for (const option of select.options) option.disabled = !Choice.exists(kernel, [...ids.slice(0, i), option.value]);
        select.value = ids[i];
      });
    });
    draw();
  }

  function draw() {
    drawing = Chart.draw(kernel, series, Math.max(chart.clientWidth, 240));
    chart.replaceChildren(drawing.picture);
    show(choice.at);
  }

  function show(at) {
    drawing.point(at);
    size.selectedIndex = at;
    readings.replaceChildren(...Reading.cards(series, at));
    call.textContent = Reading.python(kernel, series, at);
    chart.setAttribute("aria-valuenow", kernel.sizes[at]);
    chart.setAttribute("aria-valuetext", Reading.sentence(kernel, series, at));
    copied.textContent = "";
  }

  function remember() {
    history.replaceState(null, "", `?${Choice.write(name, kernel, choice)}`);
  }

  function move(at) {
    choice.at = Math.min(Math.max(at, 0), kernel.sizes.length - 1);
    show(choice.at);
  }

  function keep(at) {
    move(at);
    remember();
  }

  function pick(p, i, id) {
    const notes = [];
    choice.picks[p] = Choice.settle(kernel, choice.picks[p].with(i, id), notes);
    tell(notes);
    update();
    remember();
  }

  function toggleRival() {
    const [first, second] = choice.picks;
    choice.picks = second ? [first] : [first, Choice.rival(kernel, first)];
    layOutMenus();
    update();
    remember();
  }

  // Hovering previews a size, and letting go keeps it. A touch that turns into a scroll keeps nothing.
  function follow(event) {
    const at = drawing.indexAt(event.clientX - chart.getBoundingClientRect().left);
    if (event.type === "pointerup" && event.button === 0) keep(at);
    else show(at);
  }

  // The address changes only when the key comes up: browsers limit how often it may.
  function step(event) {
    if (!(event.key in STEPS) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    event.stopPropagation(); // the theme turns the page on arrow keys
    move(choice.at + STEPS[event.key]);
  }

  async function copyText(content) {
    try {
      await navigator.clipboard.writeText(content);
      copied.textContent = "Copied.";
    } catch {
      copied.textContent = "The browser refused. Select the text or the address, and copy that.";
    }
  }

  const root = document.querySelector(".explorer");
  root.append(html("div", { class: "kernels", role: "radiogroup", "aria-label": "Kernel" }, tabs), notice, body);
  let width;
  new ResizeObserver(() => {
    if (drawing && width !== chart.clientWidth) requestAnimationFrame(draw);
    width = chart.clientWidth;
  }).observe(chart);
  const query = new URLSearchParams(location.search), notes = [];
  open(Choice.readName(query, Object.keys(titles), notes), query, notes);
})();
