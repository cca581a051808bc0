// Renders one model's response as a card, which highlights the source words of each output word.

const STRATEGY_NAMES = ["greedy", "beam", "sample", "exact", "mbr"];
const INDEX_STEP_BY_KEY = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };
const HIGHLIGHT_CLASS = "highlighted";

// Returns the card for `response`, which is the TranslateResponse for the one text `sourceText`.
export function createCard(response, sourceText) {
  const card = document.getElementById("card").content.firstElementChild.cloneNode(true);
  const findElement = (selector) => card.querySelector(selector);
  const [translation] = response.translations;

  const search = describeDecoding(response.decoding);
  const scorePrefix = response.approximate_scores ? "≈ " : "";
  const milliseconds = Math.round(1000 * response.timing.total_seconds);
  findElement("h2").textContent = response.model;
  findElement(".search").textContent = `${search}; ${response.precision}`;
  findElement(".score").textContent = scorePrefix + formatNumber(translation.log_probability);
  findElement(".ratio").textContent = formatNumber(translation.length_ratio);
  findElement(".time").textContent = `${milliseconds} ms`;
  findElement(".flags").append(...translation.flags.map(createFlagItem));

  const paragraph = findElement(".output");
  const caption = findElement(".link");
  paragraph.lang = response.target_language.replace("_", "-");
  const outputWords = appendWords(paragraph, translation.text);
  const sourceWords = appendWords(findElement(".source"), sourceText);
  const links = listAlignmentLinks(translation);
  if (links.length) {
    enableAlignmentHighlights({ paragraph, caption, outputWords, sourceWords, links });
  } else if (outputWords.length && translation.segments.length) {
    caption.textContent = "No alignment.";
  }
  return card;
}

function formatNumber(value) {
  return value?.toFixed(2) ?? "none";
}

function createFlagItem(flag) {
  const item = document.createElement("li");
  item.textContent = flag.replace("FLAG_", "").replaceAll("_", " ").toLowerCase();
  return item;
}

// Returns a description such as "beam, size 4, length penalty 1".
function describeDecoding(decoding) {
  const strategy = STRATEGY_NAMES.find((name) => name in decoding);
  const { size, length_penalty, temperature, seed } = decoding.mbr?.sample ?? decoding[strategy];
  const parameters = Object.entries({ size, "length penalty": length_penalty, temperature, seed })
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `${name} ${value}`);
  return [strategy, ...parameters].join(", ");
}

// Returns the links of each segment's best hypothesis, with target offsets into the whole text.
function listAlignmentLinks(translation) {
  return translation.segments.flatMap((segment) =>
    (segment.hypotheses[0]?.alignment ?? []).map((link) => ({
      ...link,
      target_start: link.target_start + segment.target_start,
      target_end: link.target_end + segment.target_start,
    })),
  );
}

// Appends `text` to `parent` with an element for each word, and returns the words with their
// offsets. Like the API's offsets, these count code points and not UTF-16 code units.
function appendWords(parent, text) {
  const words = [];
  let start = 0;
  for (const token of text.match(/\s+|\S+/g) ?? []) {
    const end = start + [...token].length;
    if (token.trim()) {
      const element = document.createElement("span");
      element.textContent = token;
      words.push({ element, start, end });
      parent.append(element);
    } else {
      parent.append(token);
    }
    start = end;
  }
  return words;
}

function overlapsRange(word, start, end) {
  return word.start < end && start < word.end;
}

// Lets the pointer and the arrow keys select an output word, and highlights its aligned words.
function enableAlignmentHighlights({ paragraph, caption, outputWords, sourceWords, links }) {
  let selectedIndex = 0;
  let highlightedWords = [];

  function clearHighlights() {
    for (const word of highlightedWords) word.element.classList.remove(HIGHLIGHT_CLASS);
    highlightedWords = [];
    caption.textContent = "";
  }

  function selectWord(index) {
    clearHighlights();
    selectedIndex = index;
    const outputWord = outputWords[index];
    if (!outputWord) return;
    const wordLinks = links.filter((link) =>
      overlapsRange(outputWord, link.target_start, link.target_end),
    );
    const alignedWords = sourceWords.filter((word) =>
      wordLinks.some((link) => overlapsRange(word, link.source_start, link.source_end)),
    );
    highlightedWords = [outputWord, ...alignedWords];
    for (const word of highlightedWords) word.element.classList.add(HIGHLIGHT_CLASS);
    if (wordLinks.length) {
      const percent = Math.round(100 * Math.max(...wordLinks.map((link) => link.weight)));
      const alignedText = alignedWords.map((word) => word.element.textContent).join(" ");
      caption.textContent = `${outputWord.element.textContent} ← ${alignedText} (${percent}%)`;
    }
  }

  outputWords.forEach((word, index) => {
    word.element.addEventListener("pointerenter", () => selectWord(index));
    word.element.addEventListener("click", () => selectWord(index));
  });
  paragraph.tabIndex = 0;
  paragraph.addEventListener("focus", () => selectWord(selectedIndex));
  paragraph.addEventListener("blur", clearHighlights);
  paragraph.addEventListener("mouseleave", () => {
    if (!paragraph.matches(":focus")) clearHighlights();
  });
  paragraph.addEventListener("keydown", (event) => {
    if (!(event.key in INDEX_STEP_BY_KEY)) return;
    event.preventDefault();
    const nextIndex = selectedIndex + INDEX_STEP_BY_KEY[event.key];
    selectWord(Math.min(outputWords.length - 1, Math.max(0, nextIndex)));
  });
}
