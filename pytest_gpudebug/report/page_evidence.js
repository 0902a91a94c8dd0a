// A test's files: those inside the page, and links to all.

const nameOf = (file, entry) =>
  file.path.startsWith(`${entry.evidence}/`) ? file.path.slice(entry.evidence.length + 1) : file.path;

// A file's name may have bytes that are not UTF-8, which Python keeps as the low halves of surrogate pairs.
const urlOf = (file) =>
  `./${file.path.replace(/[^\w./-]/gu, (each) => (/^[\udc80-\udcff]$/u.test(each) ? `%${(each.charCodeAt(0) & 255).toString(16)}` : quote(each)))}`;

const isThere = (file) => file.size !== undefined;
const isPicture = (file) => /\.(png|jpe?g)$/i.test(file.path);
const isViewable = (file) =>
  isThere(file) && (file.body !== undefined || isPicture(file) || file.path.endsWith(".txt"));

const fileLink = (file, text) =>
  isThere(file)
    ? h("a.id", { href: urlOf(file), target: "_blank", rel: "noopener noreferrer" }, text)
    : h("span.id", text);

function whereIs(file) {
  if (!isThere(file)) return "missing from the folder";
  if (file.body === undefined) return "only linked";
  return record.bodies[file.body].end === undefined ? "in this page" : "start and end in this page";
}

function textView(name, { text, end }, entry) {
  const [language, isMarked] = [languageOf(name), mentionsOf(entry.culprit)];
  const lines = (part, first) => codeLines(part.replace(/\n$/, "").split("\n"), language, first, isMarked);
  const gap = h("div.gap", "The middle is left out here. The link above has the whole file.");
  return codeBox(language, lines(text, 1), end !== undefined && [gap, lines(end, null)]);
}

/** Without "allow-scripts" nothing in it runs. The same origin lets us measure it. */
function pageView(name, page) {
  const frame = h("iframe", { sandbox: "allow-same-origin", title: name });
  frame.addEventListener("load", () => {
    const body = frame.contentDocument?.body;
    if (!body) return;
    // The test's heading and verdict are on this page already.
    body.querySelectorAll("h1, .verdict").forEach((element) => element.remove());
    frame.style.height = `${Math.min(frame.contentDocument.documentElement.offsetHeight + 2, 1200)}px`;
  });
  frame.srcdoc = page;
  return frame;
}

function pictureView(file, name, source) {
  const image = h("img", {
    src: source,
    alt: name,
    onerror: () => image.replaceWith(h("p.soft", "The picture cannot be read.")),
  });
  const key = (kind, text) => h("span", h(`i.${kind}`), text);
  const legend = [key("agrees", "agrees"), key("differs", "differs, up to most"), key("nan", "NaN or Inf on one side")];
  return h("div.picture", image, file.section === "mismatch" && h("div.legend", legend));
}

function contentOf(file, name, entry) {
  const body = record.bodies[file.body];
  if (isPicture(file)) return pictureView(file, name, body?.picture ?? urlOf(file));
  if (body) return body.page ? pageView(name, body.page) : textView(name, body, entry);
  const load = () => button.replaceWith(h("iframe.linked", { sandbox: "", src: urlOf(file), title: name }));
  const button = h("button.more", { onclick: load }, "Load it from the report folder");
  return button;
}

function fileView(file, entry) {
  const [name, body] = [nameOf(file, entry), record.bodies[file.body]];
  const about = [isThere(file) && size(file.size), whereIs(file) !== "in this page" && whereIs(file)].filter(Boolean);
  const copier = body?.text && body.end === undefined && copyButton(body.text, name);
  const caption = h("figcaption", fileLink(file, name), h("span.soft", about.join(", ")), copier);
  return h("figure", caption, isViewable(file) && contentOf(file, name, entry));
}

// What a reader wants to see first comes first.
const LEADING = [/\.diff$/, /\.html$/, /(^|\/)repro\.py$/, /diagnostics\.txt$/, /^stacks\.txt$/, /\.(cpp|cu)$/];

/** One section's files, or nothing. Those that cannot be shown are in the list of all files. */
function filesView(entry, section) {
  const rank = (file) => LEADING.findIndex((pattern) => pattern.test(nameOf(file, entry))) + 1 || 99;
  const all = entry.artifacts.filter((file) => file.section === section);
  const isMinor = ["other", "cute", "docc"].includes(section);
  const files = (isMinor ? all.filter(isViewable) : all).sort((one, other) => rank(one) - rank(other));
  if (!some(files)) return null;
  if (section === "mismatch")
    return h(
      "div.beside",
      files.map((file) => fileView(file, entry)),
    );
  const names = files.map((file) => nameOf(file, entry));
  const short = names.map((name) => name.split("/").pop());
  return tabs(new Set(short).size === names.length ? short : names, (index) => fileView(files[index], entry));
}

function tlparseView(entry) {
  const index = entry.artifacts.find((file) => nameOf(file, entry) === "tlparse/index.html");
  return index && fileView(index, entry);
}

function fileList(entry) {
  const row = (file) => [
    fileLink(file, nameOf(file, entry)),
    isThere(file) && size(file.size),
    h("span.soft", whereIs(file)),
  ];
  return [
    some(entry.artifacts) && paged(entry.artifacts, 40, (files) => table(["File", "Size", "Where"], files.map(row))),
    some(entry.dropped) && h("p.notice", `Dropped, as the folder reached its limit: ${entry.dropped.join(", ")}`),
  ].filter(Boolean);
}
