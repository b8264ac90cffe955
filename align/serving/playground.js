const MARKER_STYLE = { fill: "none", stroke: MARKER_COLOR, "stroke-width": 2.5, "pointer-events": "none" };
const TRIANGLE_CORNERS = [[100, 24], [188, 156], [12, 156]];
const EXAMPLE_PROMPT = "My landlord raised the rent with two weeks of notice. What can I do?";
const EXAMPLE_SOURCE = "My landlord raised the rent by 200 a month with two weeks of notice, although the lease says sixty days. I pointed to the clause, and he said that I could take it or leave it. I like the flat and it is close to work, but I have found a cheaper one and I am thinking of moving in May.";
const STATUS_MESSAGES = {
  "connecting": "Connecting…",
  "connected": "",
  "key-required": "This server needs its API key.",
  "key-rejected": "The server rejected this API key.",
  "unreachable": "Cannot reach the server. Check that align serve is running.",
};

let front; // the body of GET /v1/front
let point; // { slot }, { position } or { weights }, the last in the order of front.objectives
let turns = [], seed = 0, toCoordinates;
const requests = {}; // by output id: the latest request's body and AbortController

const isCurve = () => front.objectives.length === 2;
const hasScores = () => Object.values(front.reference.scores).every((score) => score !== null);
const sumValues = (values) => values.reduce((sum, value) => sum + value, 0);
const toVector = (valuesByName) => front.objectives.map((name) => valuesByName[name]);
const formatVector = (values, format) => front.objectives.map((name, k) => `${name} ${format(values[k])}`).join(", ");
const getPosition = () => point.position ?? front.points[point.slot].position;
const getWeights = () => point.weights ?? toVector(front.points[point.slot].preference);

// The server

// An error that concerns the whole page. Its `state` is a key of STATUS_MESSAGES.
const makeStatusError = (state) => Object.assign(new Error(STATUS_MESSAGES[state]), { state });

function showStatus(state, message = STATUS_MESSAGES[state]) {
  $("#status").dataset.state = state;
  $("#status span").textContent = message;
  $("#key").hidden = !state.startsWith("key-");
  $("#status button").textContent = $("#key").hidden ? "Retry" : "Connect";
}

async function fetchApi(path, options = {}) {
  const key = String.fromCharCode(...new TextEncoder().encode($("#key").value.trim())); // a header holds bytes
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  if (!response || [502, 503, 504].includes(response.status)) throw makeStatusError("unreachable");
  if (response.status === 401) throw makeStatusError(key ? "key-rejected" : "key-required");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server returned status ${response.status}.`);
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let buffer = ""; ;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw makeStatusError("unreachable"); // the stream ended before [DONE]
    const lines = (buffer + value).split("\n\n");
    buffer = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

// The completions

function showOutput(id, state, text, note = "") {
  const output = $(`#${id}`);
  output.dataset.state = state;
  output.ariaBusy = state === "working" || state === "streaming";
  output.textContent = text;
  $(`#${id}-note`).textContent = note;
  $("#continue").disabled = $("#completion").dataset.state !== "done";
}

async function streamCompletion(id, body, signal) {
  let text = "", notes;
  for await (const event of readEvents(await fetchApi("v1/chat/completions", { method: "POST", body, signal }))) {
    signal.throwIfAborted();
    const [{ delta, finish_reason: finishReason }] = event.choices;
    text += delta.content ?? "";
    notes = [
      event.preference && `Weights: ${formatVector(toVector(event.preference), (weight) => weight.toFixed(2))}.`,
      event.source_was_cut && "The prompt was truncated.",
      finishReason === "length" && "Stopped at the token limit.",
    ].filter(Boolean).join(" ");
    if (text.trim()) showOutput(id, "streaming", text, notes);
  }
  signal.throwIfAborted();
  showOutput(id, text.trim() ? "done" : "blank", text.trim() ? text : "The completion is empty.", notes);
  if ($("#status").dataset.state !== "connected") connectToServer(); // the server is back
}

// Requests a completion unless the output already has the one for `fields`, or is receiving it.
function updateOutput(id, fields) {
  const source = $("#source").value, system = front.conversational && $("#system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns, { role: "user", content: source }];
  const columns = Object.fromEntries($$("#columns input").map((input) => [input.name, input.value]));
  const body = JSON.stringify({ ...fields, messages, columns, seed, template: true, stream: true });
  if (requests[id]?.body === body) return;
  requests[id]?.controller.abort();
  const controller = new AbortController(), { signal } = controller;
  requests[id] = { body, controller };
  if (!source.trim()) return showOutput(id, "empty", `Enter a ${$("#source-label").textContent.toLowerCase()} above.`);
  showOutput(id, "working", "Generating…");
  setTimeout(() => signal.aborted || streamCompletion(id, body, signal).catch((error) => {
    if (signal.aborted) return;
    delete requests[id];
    showStatus(error.state ?? "connected");
    showOutput(id, "error", error.message);
  }), DEBOUNCE_MILLISECONDS);
}

// The plot and the triangle

function makeAxis(name, from, to) {
  const values = [front.reference, ...front.points].map(({ scores }) => scores[name]);
  const padding = 0.08 * (Math.max(...values) - Math.min(...values)) || 0.5;
  const low = Math.min(...values) - padding, high = Math.max(...values) + padding;
  const minStep = (high - low) / 6, power = 10 ** Math.floor(Math.log10(minStep));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((candidate) => candidate >= minStep);
  const first = Math.ceil(low / step), length = Math.floor(high / step) - first + 1;
  const ticks = Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(12)));
  return { ticks, toPixel: (value) => from + (to - from) * (value - low) / (high - low) };
}

function addSlotDot(parent, slot, [cx, cy], r) {
  const { name, color } = front.points[slot];
  addElement(addElement(parent, "circle", { cx, cy, r, fill: color, "data-slot": slot }), "title", {}, name);
}

// The axes, colors and labels are those of the report.
function drawPlot() {
  const plot = $("#plot"), [x, y] = front.axes[$("#axes").selectedIndex];
  const xAxis = makeAxis(x, 58, 392), yAxis = makeAxis(y, 250, 6), grid = { stroke: "#e6e8eb" };
  toCoordinates = ({ scores }) => [xAxis.toPixel(scores[x]), yAxis.toPixel(scores[y])];
  plot.replaceChildren();
  for (const tick of xAxis.ticks) {
    addElement(plot, "path", { ...grid, d: `M${xAxis.toPixel(tick)} 6V250` });
    addElement(plot, "text", { x: xAxis.toPixel(tick), y: 265, "text-anchor": "middle" }, tick);
  }
  for (const tick of yAxis.ticks) {
    addElement(plot, "path", { ...grid, d: `M58 ${yAxis.toPixel(tick)}H392` });
    addElement(plot, "text", { x: 54, y: yAxis.toPixel(tick) + 4, "text-anchor": "end" }, tick);
  }
  addElement(plot, "text", { id: "x-title", x: 225, y: 285, "text-anchor": "middle" }, x);
  addElement(plot, "text", { id: "y-title", transform: "translate(11 128) rotate(-90)", "text-anchor": "middle" }, y);
  if (isCurve()) addElement(plot, "polyline", { points: front.points.map(toCoordinates).join(" "), fill: "none", stroke: "#3c4149" });
  const [cx, cy] = toCoordinates(front.reference), isLeft = cx < 225;
  addElement(plot, "circle", { cx, cy, r: 4, fill: "#7b818a" });
  addElement(plot, "text", { x: cx + (isLeft ? 9 : -9), y: cy + 4, fill: "#5d636c", "text-anchor": isLeft ? "start" : "end" }, "before training");
  front.points.map(toCoordinates).forEach(([left, top], slot) => {
    addSlotDot(plot, slot, [left, top], 6.5);
    addElement(plot, "text", { x: left + 10, y: top - 9 }, slot);
  });
  addElement(plot, "circle", { id: "marker", r: 11, ...MARKER_STYLE });
}

const toTriangle = (weights) => [0, 1].map((axis) => sumValues(weights.map((weight, k) => weight * TRIANGLE_CORNERS[k][axis])));

// Returns the barycentric coordinates of the pointer, clamped to the triangle.
function readTriangle({ clientX, clientY }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform($("#triangle").getScreenCTM().inverse());
  return TRIANGLE_CORNERS.map((_, k) => {
    const [[x1, y1], [x2, y2]] = [1, 2].map((offset) => TRIANGLE_CORNERS[(k + offset) % 3]);
    return Math.max(0, (x1 - x) * (y2 - y) - (x2 - x) * (y1 - y));
  });
}

function drawTriangle() {
  const triangle = $("#triangle"), labels = [[100, 12, "middle"], [200, 176, "end"], [0, 176, "start"]];
  triangle.replaceChildren();
  addElement(triangle, "polygon", { points: TRIANGLE_CORNERS.join(" "), fill: "#f5f6f8", stroke: "#c9cdd3" });
  labels.forEach(([x, y, anchor], k) => {
    const name = front.objectives[k];
    addElement(triangle, "text", { x, y, "font-size": 14, "text-anchor": anchor }, name.length > 13 ? `${name.slice(0, 12)}…` : name);
  });
  front.points.forEach(({ preference }, slot) => addSlotDot(triangle, slot, toTriangle(toVector(preference)), 5));
  addElement(triangle, "circle", { id: "handle", r: 9, ...MARKER_STYLE });
}

function moveCircle(selector, [cx, cy]) {
  $(selector).setAttribute("cx", cx);
  $(selector).setAttribute("cy", cy);
}

// Returns the ring's coordinates, and a sentence on what they mean.
function locateMarker() {
  const { points } = front;
  if ("slot" in point) {
    const { name, scores } = points[point.slot];
    return [toCoordinates({ scores }), `The ring marks ${name}: ${formatVector(toVector(scores), formatNumber)}.`];
  }
  if (point.weights) {
    const getDistance = ({ preference }) => Math.hypot(...toVector(preference).map((weight, k) => weight - point.weights[k]));
    const nearest = points.reduce((best, other) => getDistance(other) < getDistance(best) ? other : best);
    return [toCoordinates(nearest), `The ring marks ${nearest.name}, the measured point with the nearest weights.`];
  }
  const next = Math.max(1, points.findIndex(({ position }) => position >= point.position));
  const [left, right] = points.slice(next - 1), fraction = (point.position - left.position) / (right.position - left.position) || 0;
  const coordinates = toCoordinates(left).map((start, axis) => start + fraction * (toCoordinates(right)[axis] - start));
  return [coordinates, "The ring is interpolated between them, and was not measured."];
}

// The controls

// Returns weights in hundredths that sum to 1, so that what is shown is what is sent and exported.
function roundWeights(weights) {
  const total = sumValues(weights), getCumulative = (k) => Math.round(100 * sumValues(weights.slice(0, k)) / total);
  return weights.map((_, k) => (getCumulative(k + 1) - getCumulative(k)) / 100);
}

// Sets one weight. The others keep their ratios, or share equally if they are all 0.
function changeWeight(index, value) {
  const others = getWeights().toSpliced(index, 1), shares = sumValues(others) ? others : others.map(() => 1);
  const scaled = shares.map((share) => share * (1 - value) / sumValues(shares));
  return roundWeights([value, ...scaled]).slice(1).toSpliced(index, 0, value);
}

// Returns the selected point's title, request fields, export arguments, and label for a directory.
function describePoint() {
  const { slot, position, weights } = point;
  if ("slot" in point) return [`slot-${slot}`, { model: `slot-${slot}` }, ["--slot", slot], `slot-${slot}`];
  if (!weights) return [`position ${position.toFixed(2)}`, { model: "front", position }, ["--position", position], `position-${position}`];
  const pairs = front.objectives.map((name, k) => [name, weights[k]]), text = pairs.map((pair) => pair.join("=")).join(",");
  return ["these weights", { model: "front", preference: Object.fromEntries(pairs) }, ["--preference", text], `weights-${weights.join("-")}`];
}

function updatePage(newPoint = point) {
  point = newPoint;
  const [title, fields, exportArguments, label] = describePoint();
  $$("#sliders input").forEach((input, k) => input.value = isCurve() ? getPosition() : getWeights()[k]);
  $$("#sliders output").forEach((output, k) => output.value = `weight ${getWeights()[k].toFixed(2)}`);
  $$("#slots button").forEach((button, slot) => button.ariaPressed = slot === point.slot);
  if (front.objectives.length === 3) moveCircle("#handle", toTriangle(getWeights()));
  if (hasScores()) {
    const [coordinates, meaning] = locateMarker();
    moveCircle("#marker", coordinates);
    $("#plot-note").textContent = `Dots are mean scores on held-out prompts, from ${front.scores_origin}. ${meaning}`;
  }
  $("#point-name").textContent = `Trained, at ${title}`;
  $("#history").replaceChildren();
  for (const { role, content } of turns) addElement($("#history"), "div", {}, content).prepend(addElement($("#history"), "small", {}, role));
  $("#undo").hidden = !turns.length;
  $("#resample").disabled = !$("#source").value.trim();
  showCommands(listExportCommands(front.run, exportArguments, label));
  updateOutput("completion", fields);
  updateOutput("reference", { model: "reference" });
}

function buildControls() {
  const { objectives } = front, isSummary = front.task !== "general" && !front.conversational;
  for (const id of ["columns", "sliders", "slots", "axes"]) $(`#${id}`).replaceChildren();
  document.title = `${front.run.name}: playground`;
  $("#title").textContent = objectives.join(" against ");
  $("#run-name").textContent = `${front.run.name}: move along the front, and compare with the model before training.`;
  $("#source-label").textContent = front.conversational ? "Message" : isSummary ? "Source" : "Prompt";
  $("#source").rows = isSummary ? 5 : 3;
  $("#source").value ||= isSummary ? EXAMPLE_SOURCE : EXAMPLE_PROMPT;
  $("#system-label").hidden = $("#continue").hidden = !front.conversational;
  for (const name of front.columns) addElement(addElement($("#columns"), "label", {}, name), "input", { name });
  for (const name of isCurve() ? ["position"] : objectives) {
    const label = addElement($("#sliders"), "label"), caption = addElement(label, "span");
    for (const text of isCurve() ? objectives.toReversed().map((end) => `more ${end}`) : [name]) addElement(caption, "span", {}, text);
    if (!isCurve()) addElement(caption, "output");
    addElement(label, "input", { type: "range", min: 0, max: 1, step: 0.01, "aria-label": name, class: isCurve() ? "position" : "" });
  }
  const dots = front.points.map(({ position, color }) => `radial-gradient(circle at calc(11px + (100% - 22px) * ${1 - position}), ${color} 4px, transparent 5px)`);
  $("#sliders").style.setProperty("--slot-dots", dots.join());
  $("#slots").className = isCurve() ? "curve" : "";
  front.points.forEach(({ name, color }, slot) => {
    const button = addElement($("#slots"), "button", { "data-slot": slot }, ` ${name}`);
    button.prepend(addElement(button, "span", { style: `color: ${color}` }, "●"));
  });
  for (const [x, y] of front.axes) addElement($("#axes"), "option", {}, `${x} against ${y}`);
  $("#axes-label").hidden = isCurve() || !hasScores();
  $("#triangle").toggleAttribute("hidden", objectives.length !== 3);
  $("#plot").toggleAttribute("hidden", !hasScores());
  $("#plot-note").textContent = `There are no held-out scores to plot (${front.scores_origin}). Run align eval, and restart the server.`;
  if (objectives.length === 3) drawTriangle();
  if (hasScores()) drawPlot();
  point = isCurve() ? { position: 0.5 } : { weights: roundWeights(objectives.map(() => 1)) };
  turns = [];
  for (const id of Object.keys(requests)) requests[id].body = null;
  $("main").hidden = false;
}

// A restarted server may have another run, so the controls are rebuilt if the front has changed.
async function connectToServer() {
  showStatus("connecting");
  let newFront;
  try {
    newFront = await (await fetchApi("v1/front")).json();
  } catch (error) {
    showStatus(error.state ?? "failed", error.message);
    for (const output of $$(".output[data-state=error]")) output.textContent = error.message;
    return $("#key").select();
  }
  showStatus("connected");
  if (JSON.stringify(newFront) !== JSON.stringify(front)) {
    front = newFront;
    buildControls();
  }
  updatePage();
}

$("#status").onsubmit = (event) => {
  event.preventDefault();
  connectToServer();
};
$("#prompt").oninput = () => updatePage();
$("#sliders").oninput = ({ target }) => updatePage(
  isCurve() ? { position: target.valueAsNumber } : { weights: changeWeight($$("#sliders input").indexOf(target), target.valueAsNumber) },
);
$("#triangle").onpointerdown = $("#triangle").onpointermove = (event) => {
  if (!(event.buttons & 1)) return;
  const { slot } = event.target.dataset;
  $("#triangle").setPointerCapture(event.pointerId);
  updatePage(slot ? { slot: Number(slot) } : { weights: roundWeights(readTriangle(event)) });
};
$("#slots").onclick = $("#plot").onclick = ({ target }) => {
  const element = target.closest("[data-slot]");
  if (element) updatePage({ slot: Number(element.dataset.slot) });
};
$("#axes").onchange = () => {
  drawPlot();
  updatePage();
};
$("#resample").onclick = () => {
  seed += 1;
  updatePage();
};
$("#continue").onclick = () => {
  turns.push({ role: "user", content: $("#source").value }, { role: "assistant", content: $("#completion").textContent });
  $("#source").value = "";
  $("#source").focus();
  updatePage();
};
$("#undo").onclick = () => {
  $("#source").value = turns.splice(-2)[0].content;
  updatePage();
};
connectToServer();
