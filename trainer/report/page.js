"use strict";

// The page is whole without this. It adds a read-out under the pointer, and unfolds all for print.
const make = (name, className, text = "") =>
  Object.assign(document.createElement(name), { className, textContent: text });

const nearest = (values, distance) =>
  values.reduce((best, _, at) => (distance(at) < distance(best) ? at : best), 0);

for (const chart of document.querySelectorAll("[data-lines]")) {
  const plot = chart.querySelector(".plot");
  const overlay = chart.appendChild(make("div", "overlay"));
  let data;

  const show = (event) => {
    data ??= JSON.parse(chart.dataset.lines);
    const box = plot.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const across = (step) => (box.width * (step - data.x[0])) / (data.x[1] - data.x[0]);
    const down = (value) =>
      (box.height * (data.y[1] - (data.log ? Math.log10(value) : value))) / (data.y[1] - data.y[0]);
    const readings = data.lines.map(({ name, colour, steps, values }) => {
      // Height counts a little, so that a spike can be picked out from among its neighbours.
      const distance = (at) => Math.abs(across(steps[at]) - x) + Math.abs(down(values[at]) - y) / 40;
      const at = nearest(steps, distance);
      return { name, colour, step: steps[at], value: values[at], distance: distance(at) };
    });
    const shown = [...readings].sort((a, b) => a.distance - b.distance).slice(0, 4);
    const tip = make("div", x > box.width / 2 ? "tip left" : "tip right");
    overlay.replaceChildren();
    for (const { name, colour, step, value } of readings.filter((each) => shown.includes(each))) {
      const dot = overlay.appendChild(make("i", `spot ${colour}`));
      Object.assign(dot.style, { left: `${across(step)}px`, top: `${down(value)}px` });
      const where = make("span", "muted", `step ${step.toLocaleString("en")}`);
      tip.append(make("i", `key ${colour}`), make("span", "", name), make("b", "", value), where);
    }
    if (shown.length) overlay.append(tip);
  };
  chart.addEventListener("pointermove", show);
  chart.addEventListener("pointerdown", show);
  chart.addEventListener("pointerleave", () => overlay.replaceChildren());
}

addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
});
