// Numbered, coloured lines of code and logs.

const KEYWORDS = (words) => `(?<keyword>\\b(?:${words.replaceAll(" ", "|")})\\b)`;
const LITERALS = String.raw`(?<string>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|(?<number>\b\d[\w.]*)`;
const grammar = (...parts) => new RegExp(parts.join("|"), "g");
const GRAMMARS = {
  // Inductor's Python holds its C++ kernels in strings, so this knows a little of both.
  python: grammar(
    "(?<comment>#(?!include|pragma).*)",
    LITERALS,
    KEYWORDS(
      "and as assert async await break class continue def del elif else except finally for from if import in is " +
        "lambda not or pass raise return try while with yield None True False auto const extern void",
    ),
    String.raw`(?<call>\b[A-Za-z_]\w*(?=\())`,
  ),
  c: grammar(
    "(?<comment>//.*)",
    LITERALS,
    KEYWORDS("auto bool const double else extern float for if int long return static struct void while func module"),
    String.raw`(?<call>[%@][\w.]+)`,
  ),
  log: grammar(
    String.raw`(?<call>File "[^"]*", line \d+|^[\w./-]+:\d+)`,
    String.raw`(?<keyword>^(?:Current thread|Thread|Traceback)\b)`,
  ),
};
const LONGEST_COLOURED_LINE = 600;

function languageOf(name) {
  if (name.endsWith(".diff")) return "diff";
  if (/\.py$|(^|\/)(graph-\d+|generated-\d+|fx-[^/]*)\.txt$/.test(name)) return "python";
  return /\.(c|cpp|cu|h|mlir|ptx|sass|ll)$/.test(name) ? "c" : "log";
}

function coloured(line, language) {
  if (!GRAMMARS[language] || line.length > LONGEST_COLOURED_LINE) return line;
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(GRAMMARS[language])) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(line.slice(end, match.index), h(`span.${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, line.slice(end)];
}

function kindOfLine(line, language) {
  if (language === "diff") return { "+": ".added", "-": ".removed", "@": ".comment" }[line[0]] ?? "";
  if (language === "python") return /^\w+ = async_compile\./.test(line) ? ".kernel" : "";
  return language === "log" && /^(E {3}|Fatal Python error)/.test(line) ? ".error" : "";
}

/** `first` is the number of the first line, or null if that is not known. */
function codeLines(lines, language, first, isMarked) {
  return lines.map((line, index) => {
    const spec = `div.line${kindOfLine(line, language)}${isMarked(line, first + index) ? ".marked" : ""}`;
    return h(spec, { "data-number": first === null ? "" : first + index }, line ? coloured(line, language) : "\n");
  });
}

/** Scrolls to its first error, marked line or kernel, once it is on the page. */
function codeBox(language, ...lines) {
  const box = h(`div.code.${language}`, { tabindex: 0 }, h("div", lines));
  requestAnimationFrame(() => {
    const line = [".error:not(:first-child)", ".marked", ".kernel"]
      .map((each) => box.querySelector(each))
      .find(Boolean);
    if (line && line.offsetTop > box.clientHeight - 60) box.scrollTop = line.offsetTop - box.clientHeight / 3;
  });
  return box;
}

/** A test for lines that name the guilty source line or op. */
function mentionsOf({ file, line, op }) {
  const literal = (text) =>
    text.replace(/[^\w]/g, (character) => `[\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}]`);
  const patterns = [
    file && line && `\\b${literal(file.split("/").pop())}(:|", line )${+line}\\b`,
    op &&
      `\\b${literal(
        op
          .replace(/\.default$/, "")
          .split(/\.|::/)
          .pop(),
      )}(\\.\\w+)?\\(`,
  ].filter(Boolean);
  const pattern = some(patterns) && new RegExp(patterns.join("|"));
  return (text) => pattern && pattern.test(text);
}
