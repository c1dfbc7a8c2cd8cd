function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const pictureUrls = JSON.parse(document.querySelector("#pictures")?.textContent ?? "{}");
function gallery(names) {
  const shown = name => pictureUrls[name]
    ? Object.assign(element("img", ""), { src: pictureUrls[name], alt: "A picture that the model was shown" })
    : element("small", "", `${name} is left out of this page.`);
  return names ? [element("div", "pictures", ...names.map(shown))] : [];
}

// The address holds each filter, so that it outlasts a reload and can be sent to someone.
function keepInAddress(form, apply) {
  const saved = () => new URLSearchParams(location.hash.slice(1));
  function restore() {
    for (const control of form.elements) {
      const value = saved().get(control.name);
      if (control.type === "checkbox") control.checked = Boolean(value);
      else control.value = value ?? control.defaultValue ?? "";
    }
    apply();
  }
  form.oninput = () => {
    apply();
    const [address, values] = [saved(), new FormData(form)];
    for (const { name } of form.elements) address.set(name, values.get(name) ?? "");
    history.replaceState(null, "", `#${address}`);
  };
  form.onsubmit = event => event.preventDefault();
  addEventListener("hashchange", restore);
  restore();
}

function stackTablesThatDoNotFit() {
  for (const table of document.querySelectorAll("table")) {
    table.className = "";
    table.className = table.offsetWidth > table.parentNode.clientWidth ? "stacked" : "";
  }
}
for (const event of ["resize", "toggle"]) addEventListener(event, stackTablesThatDoNotFit, true);
stackTablesThatDoNotFit();

// There is one box of values. A touch that becomes a scroll cancels its pointer.
const output = element("output", "");
const hideValues = () => output.remove();
for (const event of ["pointerdown", "pointercancel"]) addEventListener(event, hideValues, true);
const nearest = (xs, x) => xs.reduce((a, b) => Math.abs(b - x) < Math.abs(a - x) ? b : a);
for (const svg of document.querySelectorAll("svg[data-chart]")) {
  const [axis, [left, right], [low, high], lines] = JSON.parse(svg.dataset.chart);
  const all = [...new Set(lines.flatMap(line => line[1]))].sort((a, b) => a - b);
  let x;
  function showValues() {
    const covering = lines.filter(([, xs, , starts]) => (starts[0] ?? xs[0]) <= x && x <= xs.at(-1));
    const values = covering.map(([label, xs, ys, starts]) => {
      const i = xs.indexOf(nearest(xs, x));
      const where = starts[i] < xs[i] ? ` (mean of ${starts[i]} to ${xs[i]})` : xs[i] === x ? "" : ` (at ${xs[i]})`;
      return `${label}: ${ys[i]}${where}`;
    });
    output.textContent = [`${axis} ${x}`, ...values].join("\n");
    output.style.cssText = x > (low + high) / 2 ? "left: 15%" : "right: 0";
    svg.after(output);
  }
  svg.onpointermove = svg.onpointerdown = event => {
    const box = svg.getBoundingClientRect();
    x = nearest(all, low + (high - low) * ((event.clientX - box.left) / box.width - left) / (right - left));
    showValues();
  };
  svg.onkeydown = event => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    x = all[all.indexOf(x) + move] ?? x ?? all[0];
    showValues();
  };
  svg.onblur = () => svg.nextSibling === output && hideValues();
  svg.onpointerleave = event => event.pointerType === "mouse" && hideValues();
}
