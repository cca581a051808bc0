// Formats a Compare request as a grpcurl or Python snippet. The user's text is always escaped, so
// it cannot become code.

// Control characters that a terminal would interpret, and invisible line and direction controls.
const UNSAFE_CHARACTER_PATTERN = /[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

function escapeCharacter(character) {
  return `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
}

// Returns `value` as a one-line literal that is valid in both JSON and Python.
function formatLiteral(value) {
  const indented = JSON.stringify(value, null, 1);
  const oneLine = indented.replace(/(,?)\n */g, (_, comma) => (comma ? ", " : ""));
  return oneLine.replace(UNSAFE_CHARACTER_PATTERN, escapeCharacter);
}

export function formatGrpcurlSnippet(request, address) {
  // With every apostrophe escaped, nothing in the body can close the shell's quotes.
  const body = formatLiteral(request).replaceAll("'", escapeCharacter);
  return `grpcurl -plaintext -d '${body}' \\\n  '${address}' dragoman.v1.TranslationService/Compare`;
}

export function formatPythonSnippet(request, address) {
  const models = formatLiteral(request.arms.map((arm) => arm.model));
  const decoding = formatLiteral(request.arms[0].decoding);
  const sourceLanguage = formatLiteral(request.source_language);
  const targetLanguage = formatLiteral(request.target_language);
  return `from dragoman.client import Arm, Client

with Client(${formatLiteral(address)}) as client:
    response = client.compare(
        ${formatLiteral(request.texts)},
        [Arm(model=model, decoding=${decoding})
         for model in ${models}],
        source_language=${sourceLanguage}, target_language=${targetLanguage},
        raw=${request.raw ? "True" : "False"}, alignment=True,
    )
for arm in response.arms:
    print(arm.name, arm.response.translations[0].text)`;
}
