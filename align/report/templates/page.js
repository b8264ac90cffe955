const DEBOUNCE_MILLISECONDS = 150;
const MARKER_COLOR = "#d9480f";

const $ = (selector, parent = document) => parent.querySelector(selector);
const $$ = (selector, parent = document) => [...parent.querySelectorAll(selector)];

// Text is set as textContent, so it is never parsed as markup.
function addElement(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

// As align.utils.formatting.format_number.
function formatNumber(value) {
  if (value === null) return "–";
  const magnitude = Math.abs(value);
  if (magnitude > 1e-9 && (magnitude < 1e-3 || magnitude >= 1e6)) return value.toPrecision(2);
  return (magnitude > 1e-9 ? value : 0).toFixed(magnitude < 1 ? 3 : magnitude < 10 ? 2 : magnitude < 1000 ? 1 : 0);
}

// As Python's shlex.quote.
const quoteArgument = (text) => /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`;

// Returns [id, caption, arguments] for each way to export a point of `run`.
function listExportCommands(run, pointArguments, label) {
  const command = ["align", "export", run.path, ...pointArguments], directory = `${run.export_prefix}-${label}`;
  if (run.scope === "all") return [["export", "Export it as an ordinary LoRA adapter", [...command, "--to", directory]]];
  return [
    ["export", "Export it as trained, for PEFT only", [...command, "--to", directory]],
    ["export-all", "Convert it to an ordinary LoRA, for vLLM, SGLang or llama.cpp", [...command, "--scope", "all", "--to", `${directory}-lora`]],
  ];
}

function showCommands(commands) {
  $("#commands").replaceChildren();
  for (const [id, caption, commandArguments] of commands) {
    const row = addElement($("#commands"), "div", { class: "command" });
    addElement(row, "small", {}, caption);
    const button = addElement(row, "button", { type: "button" }, "Copy");
    const code = addElement(row, "code", { id: `${id}-command` });
    let span; // a flag and its value share one, so that a line breaks between flags
    for (const argument of commandArguments.map(String).map(quoteArgument)) {
      if (/^-[\w-]+$/.test(span?.textContent)) {
        span.append(` ${argument}`);
      } else {
        code.append(span ? " " : "");
        span = addElement(code, "span", {}, argument);
      }
    }
    button.onclick = async () => {
      try {
        await navigator.clipboard.writeText(code.textContent);
        button.textContent = "Copied";
        setTimeout(() => button.textContent = "Copy", 1500);
      } catch { // the clipboard needs a secure context
        getSelection().selectAllChildren(code);
      }
    };
  }
}
