// The rule of `select_slot`, applied to the bounds of `compute_slot_bounds`. No statistics are computed here.
const SIDES = {
  at_least: { sign: 1, flag: "--at-least", relation: "at least", boundName: "lower bound" },
  at_most: { sign: -1, flag: "--at-most", relation: "at most", boundName: "upper bound" },
};
const SLOTS = [...SELECTION.columns[0].means.keys()];

const isMetBy = ({ sign, threshold }, value) => value !== null && sign * (value - threshold) >= 0;
const listViolated = (constraints, slot) => constraints.filter((c) => !isMetBy(c, c.bounds[slot]));
const doMeansQualify = (constraints, slot) => constraints.every((c) => isMetBy(c, c.column.means[slot]));
const findMaximum = (slots, getValue) => slots.reduce((best, slot) => getValue(slot) > getValue(best) ? slot : best, slots[0]);

function readConstraints() {
  return Object.entries(SIDES).flatMap(([key, side]) => $$(`#constraints input[data-side=${key}]`)
    .filter((input) => input.value)
    .map((input) => {
      const column = SELECTION.columns.find(({ name }) => name === input.dataset.name);
      return { ...side, column, bounds: column[key], threshold: input.valueAsNumber };
    }));
}

function findNearestSlot(constraints) {
  const getViolation = (c, slot) => c.bounds[slot] === null ? Infinity : Math.max(0, c.sign * (c.threshold - c.bounds[slot]) / c.column.scale);
  return findMaximum(SLOTS, (slot) => -constraints.reduce((sum, c) => sum + getViolation(c, slot), 0));
}

// Prints more digits if rounding would put `value` on the other side of a threshold.
function formatValue(value, constraints) {
  let text = formatNumber(value);
  for (let digits = 4; value !== null && constraints.some((c) => isMetBy(c, Number(text)) !== isMetBy(c, value)); digits++) {
    text = value.toPrecision(digits);
  }
  return text;
}

function describeViolations(constraints, slot) {
  return listViolated(constraints, slot).map((c) => {
    const mean = c.column.means[slot], side = c.sign > 0 ? "below" : "above";
    const subject = `its ${c.column.name} of ${formatValue(mean, [c])}`;
    if (!isMetBy(c, mean)) return `${subject} is ${side} ${c.threshold}`;
    if (c.bounds[slot] === null) return `${subject} has no bound, for lack of examples`;
    return `${subject} qualifies, but the ${c.boundName}, ${formatValue(c.bounds[slot], [c])}, is ${side} ${c.threshold}`;
  }).join("; ");
}

function showVerdict({ maximized, constraints, feasible, selected, invalidInput }) {
  const verdict = $("#verdict"), addHeadline = (text) => addElement(addElement(verdict, "p"), "strong", {}, text);
  verdict.replaceChildren();
  verdict.dataset.slot = selected ?? "";
  if (invalidInput) return addHeadline(`Enter a number for ${invalidInput.ariaLabel}, or clear it.`);
  if (selected === undefined) {
    const nearest = findNearestSlot(constraints);
    addHeadline("No slot meets the constraints with 95% confidence.");
    addElement(verdict, "p", {}, `The nearest is slot-${nearest}: ${describeViolations(constraints, nearest)}.`);
    return addElement(verdict, "p", {}, doMeansQualify(constraints, nearest)
      ? "More examples may tighten the bounds enough: run align eval with --data, and open the report that it writes."
      : "Loosen a constraint, or train longer by raising front.rounds.");
  }
  const { name, means } = maximized;
  const among = constraints.length ? `of the ${feasible.length} feasible slots` : "with no constraint set";
  addHeadline(feasible.length === 1
    ? `slot-${selected} is the only feasible slot. Its ${name} is ${formatNumber(means[selected])}.`
    : `slot-${selected} has the highest ${name}, ${formatNumber(means[selected])}, ${among}.`);
  // Explain the next-higher slot, and any whose means qualify. The table explains the others.
  const rejected = SLOTS.filter((slot) => means[slot] > means[selected]).sort((a, b) => means[a] - means[b]);
  for (const slot of rejected.filter((slot, index) => !index || doMeansQualify(constraints, slot))) {
    addElement(verdict, "p", {}, `Passed over slot-${slot} (${name} ${formatNumber(means[slot])}): ${describeViolations(constraints, slot)}.`);
  }
  for (const { text, points } of SELECTION.diagnostics) {
    if (points?.includes(`slot-${selected}`)) addElement(verdict, "p", {}, `⚠ ${text}`);
  }
}

function showBounds({ maximized, constraints, feasible, selected }) {
  const getConstraints = (column) => constraints.filter((c) => c.column === column);
  const columns = SELECTION.columns.filter((column) => column.objective || column === maximized || getConstraints(column).length);
  const table = $("#bounds");
  table.replaceChildren();
  const header = addElement(table, "tr");
  addElement(header, "th", {}, "slot");
  for (const column of columns) {
    const cell = addElement(header, "th", { class: column.objective ? "objective" : "" }, column.name);
    if (column === maximized) addElement(cell, "small", {}, "maximized");
    for (const c of getConstraints(column)) addElement(cell, "small", {}, `${c.relation} ${c.threshold}`);
  }
  for (const slot of SLOTS) {
    const row = addElement(table, "tr", { "data-point": `slot-${slot}`, "data-feasible": feasible.includes(slot) });
    const label = addElement(row, "td", { class: feasible.includes(slot) ? "meets" : "fails" });
    addElement(label, "span", { style: `color: ${SELECTION.colors[slot]}` }, "●");
    label.append(` slot-${slot}`);
    if (constraints.length) addElement(label, "small", {}, slot === selected ? "selected" : feasible.includes(slot) ? "feasible" : "infeasible");
    for (const column of columns) {
      const own = getConstraints(column);
      const cell = addElement(row, "td", { class: column.objective ? "objective" : "" }, formatValue(column.means[slot], own));
      for (const c of own) {
        const isMet = isMetBy(c, c.bounds[slot]), text = `${isMet ? "✓" : "✗"} bound ${formatValue(c.bounds[slot], [c])}`;
        addElement(cell, "small", { class: isMet ? "meets" : "fails", "data-bound": c.bounds[slot] }, text);
      }
    }
  }
}

// Fades the infeasible slots, rings the selected one, and draws the thresholds and bounds on the plot's axes.
function decoratePlot({ data, layout }, { constraints, feasible, selected }) {
  const slots = data.at(-1), overlay = { mode: "markers", showlegend: false, hoverinfo: "skip" };
  slots.marker.opacity = SLOTS.map((slot) => feasible.includes(slot) ? 1 : 0.3);
  layout.shapes = [];
  for (const [axis, otherAxis, symbol] of [["x", "y", "line-ns-open"], ["y", "x", "line-ew-open"]]) {
    for (const c of constraints.filter(({ column }) => column.objective === layout[`${axis}axis`].title.text)) {
      const color = c.bounds.map((bound) => isMetBy(c, bound) ? "#17766f" : "#b42318");
      data.push({ ...overlay, [axis]: c.bounds, [otherAxis]: slots[otherAxis], marker: { symbol, color, size: 10, line: { width: 2 } } });
      const values = [...c.bounds, ...slots[axis]], low = Math.min(...values), high = Math.max(...values);
      if (c.threshold < 2 * low - high || c.threshold > 2 * high - low) continue; // it would shrink the front to a dot
      layout.shapes.push({
        type: "line", [`${axis}0`]: c.threshold, [`${axis}1`]: c.threshold,
        [`${otherAxis}ref`]: "paper", [`${otherAxis}0`]: 0, [`${otherAxis}1`]: 1, line: { color: "#b42318", width: 1, dash: "dash" },
      });
    }
  }
  if (selected === undefined) return;
  const marker = { symbol: "circle-open", size: 22, color: MARKER_COLOR, line: { width: 2.5 } };
  data.push({ ...overlay, x: [slots.x[selected]], y: [slots.y[selected]], marker });
}

// Raising front.rounds copies the report to history/step-N, after which `run.path` has other weights.
function resolveArchivedRun(run) {
  const [, step] = location.pathname.match(/\/history\/(step-\d+)\/(evals\/[^/]+\/)?report\.html$/) ?? [];
  if (!step || run.name === step) return run;
  return { ...run, path: `${run.path}/history/${step}`, export_prefix: `${run.export_prefix}-${step}` };
}

function listCommands({ maximized, constraints, selected }) {
  const { eval_name: evalName, template_columns: columns } = SELECTION, run = resolveArchivedRun(SELECTION.run);
  const evalArguments = evalName ? [`--eval=${evalName}`] : [];
  const request = {
    model: `slot-${selected}`, template: true, messages: [{ role: "user", content: "..." }],
    columns: columns.length ? Object.fromEntries(columns.map((name) => [name, "..."])) : undefined,
  };
  const thresholds = constraints.flatMap((c) => [c.flag, `${c.column.name}=${c.threshold}`]);
  if ($$("#constraints input").some((input) => input.defaultValue && !input.value)) thresholds.push("--no-training-constraints");
  return [
    ...listExportCommands(run, ["--slot", selected, ...evalArguments], `slot-${selected}`),
    ["serve", "Or serve the whole front, with OpenAI's API and a playground", ["align", "serve", run.path]],
    ["request", `…and request the model slot-${selected}`, ["curl", "http://127.0.0.1:8000/v1/chat/completions", "-d", JSON.stringify(request)]],
    ["select", "Repeat this selection in a script", ["align", "select", run.path, "--maximize", maximized.name, ...thresholds, ...evalArguments]],
  ];
}

function updateSelection() {
  const maximized = SELECTION.columns[$("#maximize").selectedIndex], constraints = readConstraints();
  const invalidInput = $("#constraints input:invalid");
  const feasible = SLOTS.filter((slot) => !listViolated(constraints, slot).length);
  const selected = invalidInput ? undefined : findMaximum(feasible, (slot) => maximized.means[slot]);
  const selection = { maximized, constraints, feasible, selected, invalidInput };
  showVerdict(selection);
  showBounds(selection);
  showCommands(selected === undefined ? [] : listCommands(selection));
  $("#ship").hidden = selected === undefined;
  $("#ship h3").textContent = `Ship slot-${selected}`;
  for (const row of $$("tr[data-point]")) row.classList.toggle("selected", row.dataset.point === `slot-${selected}`);
  $$("#lowest > details").forEach((details, slot) => details.open = slot === selected);
  return selection;
}

const drawFront = (selection) => drawPlots("front", (plot) => decoratePlot(plot, selection));
let drawTimer; // drawing is slow, so it waits for a pause in typing

$("#constraints").oninput = () => {
  clearTimeout(drawTimer);
  drawTimer = setTimeout(drawFront, DEBOUNCE_MILLISECONDS, updateSelection());
};
$("#constraints").onsubmit = (event) => event.preventDefault();
drawFront(updateSelection());
