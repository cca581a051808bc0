// Reads the form, calls Compare, and renders the response. To prevent injection, text enters the
// page only as text nodes.
import { createCard } from "./cards.js";
import { formatGrpcurlSnippet, formatPythonSnippet } from "./code.js";

// In date order. Other architectures are listed after these.
const ARCHITECTURE_ORDER = ["fixed-vector", "attention", "transformer"];
const MAX_PRESELECTED_MODELS = 4;
const TYPING_DEBOUNCE_MS = 400;

const getElement = (id) => document.getElementById(id);
const readNumber = (id) => getElement(id).valueAsNumber;
const formatPairKey = (pair) => JSON.stringify([pair.source, pair.target]);

let models = [];
let abortController = new AbortController();
let debounceTimer;

// Returns the JSON body of the response. Throws the server's message if the call failed.
async function fetchJson(path, options) {
  const response = await fetch(path, options);
  const body = await response.json();
  if (!response.ok) throw new Error(body.message);
  return body;
}

function showStatus(message, { isError = false } = {}) {
  getElement("status").textContent = message;
  getElement("status").classList.toggle("failed", isError);
}

function readDecoding() {
  const strategy = getElement("strategy").value;
  const parametersByStrategy = {
    beam: { size: readNumber("size"), length_penalty: readNumber("penalty") },
    sample: { seed: readNumber("seed"), temperature: readNumber("temperature") },
    mbr: { sample: { seed: readNumber("seed") } },
  };
  return { [strategy]: parametersByStrategy[strategy] ?? {} };
}

function buildCompareRequest() {
  const [source_language, target_language] = JSON.parse(getElement("languages").value);
  const checkboxes = [...getElement("models").querySelectorAll(":checked")];
  return {
    texts: [getElement("text").value],
    arms: checkboxes.map((checkbox) => ({ model: checkbox.value, decoding: readDecoding() })),
    source_language,
    target_language,
    raw: getElement("raw").checked,
    alignment: true,
  };
}

// Throws if an input is invalid, or if `request` has no model.
function validateForm(request) {
  const invalidInput = getElement("form").querySelector("input:invalid");
  if (invalidInput) {
    const label = invalidInput.labels[0].textContent.trim();
    throw new Error(`${label}: ${invalidInput.validationMessage}`);
  }
  if (!request.arms.length) throw new Error("Choose a model.");
}

function showSnippets(request) {
  const address = `${location.hostname}:${document.body.dataset.grpcPort}`;
  getElement("grpcurl").textContent = formatGrpcurlSnippet(request, address);
  getElement("python").textContent = formatPythonSnippet(request, address);
}

// Sends the form's request in place of any that is in flight, and shows its result.
async function translateText() {
  clearTimeout(debounceTimer);
  abortController.abort(); // This also cancels the server's work.
  abortController = new AbortController();
  const { signal } = abortController;
  const container = getElement("cards");
  const request = buildCompareRequest();
  let cards = [];
  try {
    validateForm(request);
    showSnippets(request);
    container.ariaBusy = "true";
    showStatus("Translating…");
    const headers = { "Content-Type": "application/json" };
    const body = JSON.stringify(request);
    const response = await fetchJson("v1/compare", { method: "POST", headers, body, signal });
    cards = response.arms.map((arm) => createCard(arm.response, request.texts[0]));
    showStatus("Point at a word, tap it, or use the arrow keys, to see where it came from.");
  } catch (error) {
    if (signal.aborted) return;
    showStatus(error.message, { isError: true });
  }
  container.replaceChildren(...cards);
  container.ariaBusy = "false";
}

// Shows and enables only the inputs that the selected strategy uses.
function showStrategyInputs() {
  const strategy = getElement("strategy").value;
  for (const label of document.querySelectorAll("[data-for]")) {
    const isUsed = label.dataset.for.split(" ").includes(strategy);
    label.hidden = !isUsed;
    label.control.disabled = !isUsed;
  }
}

function createModelCheckbox(model, index) {
  const isEnsemble = Object.keys(model.members).length > 0;
  const checkbox = document.createElement("input");
  checkbox.type = "checkbox";
  checkbox.value = model.name;
  checkbox.checked = index < MAX_PRESELECTED_MODELS && !isEnsemble;
  const label = document.createElement("label");
  label.title = model.card.summary;
  label.append(checkbox, model.name);
  return label;
}

// Shows a checkbox for each model that translates the selected language pair.
function showModelCheckboxes() {
  const pairKey = getElement("languages").value;
  const matchingModels = models.filter((model) =>
    model.languages.some((pair) => formatPairKey(pair) === pairKey),
  );
  const fieldset = getElement("models");
  const legend = fieldset.firstElementChild;
  fieldset.replaceChildren(legend, ...matchingModels.map(createModelCheckbox));
}

// Adds an option for each language pair, starting with those of the default model.
function showLanguageOptions(defaultModelName) {
  const defaultModel = models.find((model) => model.name === defaultModelName);
  const pairs = [defaultModel, ...models].flatMap((model) => model.languages);
  for (const pairKey of new Set(pairs.map(formatPairKey))) {
    getElement("languages").add(new Option(JSON.parse(pairKey).join(" → "), pairKey));
  }
}

async function copySnippet(button) {
  const snippet = getElement(button.dataset.copies);
  getSelection().selectAllChildren(snippet);
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    showStatus("Copied.");
  } catch {
    showStatus("The browser denied access to the clipboard. The snippet is selected for copying.");
  }
}

function handleInput({ target }) {
  if (target.id === "languages") showModelCheckboxes();
  showStrategyInputs();
  const isTyping = target.id === "text" || target.type === "number";
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(translateText, isTyping ? TYPING_DEBOUNCE_MS : 0);
}

function getArchitectureRank(model) {
  const index = ARCHITECTURE_ORDER.indexOf(model.architecture);
  return index === -1 ? ARCHITECTURE_ORDER.length : index;
}

async function initializePage() {
  const response = await fetchJson("v1/models");
  models = response.models.sort(
    (first, second) => getArchitectureRank(first) - getArchitectureRank(second),
  );
  showLanguageOptions(response.default_model);
  getElement("form").addEventListener("input", handleInput);
  getElement("form").addEventListener("submit", (event) => {
    event.preventDefault();
    translateText();
  });
  for (const button of document.querySelectorAll("[data-copies]")) {
    button.addEventListener("click", () => copySnippet(button));
  }
  showModelCheckboxes();
  showStrategyInputs();
  await translateText();
}

initializePage().catch((error) => showStatus(error.message, { isError: true }));
