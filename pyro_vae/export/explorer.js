// The controls are the page's whole state: the same positions always give the same picture.
const $ = (selector) => document.querySelector(selector);
const settings = JSON.parse($("#settings").textContent);
const PATIENCE = 20; // seconds before the page says that the runtime has not come
let session, running = false, stale = false;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function say(textContent, className = "") {
  Object.assign($("#status"), { textContent, className });
}

// ---- The controls

function control(name, tag, properties) {
  const row = add($(properties?.type === "range" ? "#sliders" : "#choices"), "div", { className: "control" });
  const id = `control-${document.querySelectorAll(".control").length}`;
  add(row, "label", { textContent: name, htmlFor: id });
  return add(row, tag, { id, ...properties });
}

const chosenClass = settings.classes.length ? control("Class", "select") : null;
for (const { name, seen } of settings.classes) add(chosenClass, "option", { textContent: name, disabled: !seen });

const contexts = settings.context.map(({ name, start }) =>
  control(name, "input", { type: "number", step: "any", defaultValue: start }));

// Latents that are too many for a slider each come from a numbered draw, which the sliders then shift.
const chosenDraw = settings.shifts ? control("Draw", "input", { type: "number", min: 1, value: 1 }) : null;
let drawn = settings.shifts ? 0 : -1; // the position of the present draw among `draws()`

const sliders = settings.sliders.map(({ name, min, max, digits, start }) => {
  const slider = control(name, "input", { type: "range", min, max, step: `1e-${digits}`, defaultValue: start });
  add(slider.parentNode, "output", { ariaLive: "off" });
  return slider;
});
const point = () => sliders.map((slider) => slider.valueAsNumber);

// Under a conditioned prior each class has draws of its own.
const draws = () => settings.draws.filter((_, n) => !settings.drawClasses || settings.drawClasses[n] === chosenClass.selectedIndex);

function latents() {
  const z = chosenDraw ? Float32Array.from(draws()[drawn]) : new Float32Array(sliders.length);
  settings.sliders.forEach(({ first, count, stride }, k) => {
    for (let i = 0; i < count; i++) z[first + i * stride] += sliders[k].valueAsNumber;
  });
  return z;
}

function condition() {
  if (chosenClass) return Float32Array.from(chosenClass.options, (option) => +option.selected);
  return Float32Array.from(contexts, (field) => field.valueAsNumber || 0);
}

function move(to) {
  to.forEach((value, k) => (sliders[k].value = value));
  update();
}

function reset() {
  move(settings.sliders.map(({ first, start }) => (chosenDraw || drawn < 0 ? start : draws()[drawn][first])));
}

// Draws are taken in turn, so none comes again before all have been shown.
function choose(position) {
  drawn = position % draws().length;
  if (chosenDraw) Object.assign(chosenDraw, { max: draws().length, value: drawn + 1 });
  reset();
}

function readDraw() {
  const number = Math.round(chosenDraw.valueAsNumber);
  if (!Number.isNaN(number)) drawn = Math.min(draws().length, Math.max(1, number)) - 1;
}

// The browser takes over a touch that turns out to be a swipe. By then it may have moved a slider or the marker.
function undoSwipes() {
  let before = null;
  $("fieldset").addEventListener("pointerdown", () => (before = point()), { capture: true });
  $("fieldset").onpointercancel = () => before && move(before);
}

// ---- The result

function showImage(values) {
  const [channels, height, width] = [1, ...settings.shape].slice(-3), [black, white] = settings.limits;
  const image = new ImageData(width, height), area = width * height;
  for (let i = 0; i < area; i++) {
    let grey = 0;
    for (let c = 0; c < channels; c++) grey += values[c * area + i] / channels;
    for (let c = 0; c < 3; c++) {
      image.data[4 * i + c] = (255 * ((channels === 3 ? values[c * area + i] : grey) - black)) / (white - black || 1);
    }
    image.data[4 * i + 3] = 255;
  }
  Object.assign($("#picture"), { width, height }).getContext("2d").putImageData(image, 0, 0);
}

function showLines(values) {
  const [steps, channels] = settings.shape, [width, height] = [640, 480], lane = height / channels;
  const pen = Object.assign($("#picture"), { width, height, className: "lines" }).getContext("2d");
  Object.assign(pen, { strokeStyle: colour(0), fillStyle: "#888", lineWidth: 2.5, font: "20px system-ui", textBaseline: "top" });
  settings.lines.forEach(({ name, low, high }, c) => {
    pen.beginPath();
    for (let t = 0; t < steps; t++) {
      const share = (values[t * channels + c] - low) / (high - low || 1);
      pen.lineTo((width * t) / (steps - 1 || 1), lane * (c + 0.95 - 0.9 * share));
    }
    pen.stroke();
    pen.fillText(name, 0, lane * c);
  });
}

// A result that is too tall to stay in view beside the controls scrolls with the page, so that no row is hidden.
function pin() {
  const share = matchMedia("(max-width: 40rem)").matches ? 0.38 : 1;
  $("#result").classList.toggle("pinned", $("#result").offsetHeight <= share * innerHeight);
}

function cellText(value, { kind, levels, suffix }) {
  const iso = () => new Date(1000 * value).toISOString();
  if (kind === "empty" || Number.isNaN(value)) return "";
  if (kind === "category") return levels[value];
  if (kind === "datetime") return iso().slice(0, 19).replace("T", " ").replace(" 00:00:00", "") + suffix;
  return (Math.abs(value) >= 1e5 ? value.toFixed(0) : +value.toPrecision(5)) + suffix;
}

function showTable(values) {
  const table = $("#values"), { columns } = settings;
  table.replaceChildren();
  if (values.length > columns.length) {
    add(table, "caption", { textContent: `The first ${columns.length} of ${values.length} columns` });
  }
  columns.forEach((column, k) => {
    const row = add(table, "tr"), className = column.kind === "real" ? "" : "text";
    add(row, "th", { scope: "row", textContent: column.name });
    add(row, "td", { className, textContent: cellText(values[k], column) });
  });
}

// While the decoder runs, further moves only mark its picture as stale, so a drag builds no queue.
async function update() {
  settings.sliders.forEach(({ digits }, k) => (sliders[k].nextSibling.value = sliders[k].valueAsNumber.toFixed(digits)));
  if (settings.map) showMap();
  stale = true;
  if (!session || running) return;
  running = true;
  $("main").ariaBusy = "true";
  try {
    while (stale) {
      stale = false;
      const z = latents(), y = condition(), inputs = { input: new ort.Tensor(z, [1, z.length]) };
      if (y.length) inputs.y = new ort.Tensor(y, [1, y.length]);
      const show = settings.columns ? showTable : settings.lines ? showLines : showImage;
      show((await session.run(inputs)).output.data);
      pin();
    }
  } catch (error) {
    say(`The decoder failed. (${error.message ?? error})`, "failed");
  }
  running = false;
  $("main").ariaBusy = "false";
}

// ---- The map of two latents

const map = $("#map"), [across, up] = settings.sliders;

function colour(code) {
  const palette = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];
  return palette[code] ?? `hsl(${code * 137.5} 70% ${[70, 35, 55][code % 3]}%)`;
}

function showMap() {
  const pen = map.getContext("2d"), { points, codes, classes, note } = settings.map;
  const shares = ([x, y]) => [(x - across.min) / (across.max - across.min), (up.max - y) / (up.max - up.min)];
  pen.clearRect(0, 0, map.width, map.height);
  points.forEach((dot, i) => {
    if (classes && classes[i] !== chosenClass.selectedIndex) return; // the decoder would draw it as another class
    pen.fillStyle = colour(codes?.[i] ?? 0);
    pen.beginPath();
    pen.arc(...shares(dot).map((share) => share * map.width), 3, 0, 2 * Math.PI);
    pen.fill();
  });
  const [left, top] = shares(point()).map((share) => `${100 * share}%`);
  Object.assign($("#marker").style, { left, top });
  $("#note").textContent = classes ? `The dots are the rows of class ${chosenClass.selectedOptions[0].text}.` : note;
}

function setUpMap() {
  for (const [axis, { min, name, max }] of [[$("#axis-x"), across], [$("#axis-y"), up]]) {
    for (const textContent of [min, name, max]) add(axis, "span", { textContent });
  }
  settings.map.legend.forEach((textContent, code) =>
    add($("#legend"), "li", { textContent }).style.setProperty("--colour", colour(code)));

  const plane = $("#plane");
  plane.onpointerdown = (event) => {
    if (event.button !== 0 || event.ctrlKey) return;
    plane.setPointerCapture(event.pointerId);
    plane.onpointermove(event);
  };
  plane.onpointermove = (event) => {
    if (!plane.hasPointerCapture(event.pointerId)) return;
    const box = map.getBoundingClientRect();
    move([
      across.min + ((across.max - across.min) * (event.clientX - box.left)) / box.width,
      up.max - ((up.max - up.min) * (event.clientY - box.top)) / box.height,
    ]);
  };
  map.onkeydown = (event) => {
    const signs = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
    if (!signs || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    move(settings.sliders.map(({ min, max }, k) => point()[k] + (signs[k] * (max - min)) / 50));
  };
}

// ---- The runtime

const bytes = (base64) =>
  Uint8Array.fromBase64?.(base64) ?? Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));

function address(source, type) {
  return source.startsWith("base64:") ? URL.createObjectURL(new Blob([bytes(source.slice(7))], { type })) : source;
}

async function openSession() {
  await new Promise((onload, reject) => add(document.head, "script", {
    onload,
    onerror: () => reject(new Error("its script could not be fetched")),
    src: address(settings.runtime.script, "text/javascript"),
  }));
  ort.env.wasm.numThreads = 1;
  ort.env.wasm.wasmPaths = {
    mjs: address(settings.runtime.mjs, "text/javascript"),
    wasm: address(settings.runtime.wasm, "application/wasm"),
  };
  return ort.InferenceSession.create(bytes(settings.model));
}

function sayNotLoaded(cause) {
  say(`ONNX Runtime Web did not load. Check the network, or export the page with a local runtime. (${cause})`, "failed");
}

document.title = $("h1").textContent = settings.title;
$("#picture").hidden = Boolean(settings.columns);
$("figure").hidden = !settings.map;
$("fieldset").oninput = ({ target }) => {
  if (target === chosenDraw) readDraw();
  update();
};
$("#draw").onclick = () => choose(drawn + 1);
$("#reset").onclick = reset;
if (chosenDraw) Object.assign(chosenDraw, { max: draws().length, onchange: () => (chosenDraw.value = drawn + 1) });
if (settings.drawClasses) chosenClass.onchange = () => choose(Math.max(drawn, 0));
if (settings.map) setUpMap();
onresize = pin;
undoSwipes();
update();

const alarm = setTimeout(sayNotLoaded, 1000 * PATIENCE, `no answer in ${PATIENCE} seconds; the page keeps waiting`);
try {
  session = await openSession();
  $("fieldset").disabled = false;
  say(settings.hint);
  update();
} catch (error) {
  sayNotLoaded(error.message ?? error);
}
clearTimeout(alarm);
