// Elements and small widgets. All text reaches the document through `fill`, as text nodes.

// Control codes, halves of surrogate pairs, and marks that would reorder the text around them.
const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]/gu;

function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
  });
}

/** Children may be nested in arrays. Those that are null, undefined, false or "" are left out. */
function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child instanceof Node ? child : printable(child));
  }
  return element;
}

/** Such as `h("a.row", {href}, "text")`. The attributes may be left out. */
function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null) element.setAttribute(name, printable(value));
  }
  return fill(element, children);
}

const byId = (id) => document.getElementById(id);
const number = (count) => count.toLocaleString("en-US");
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const some = (items) => items?.length > 0;

function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  for (; Math.abs(bytes) >= 1023.95 && units.length > 1; units.shift()) bytes /= 1024;
  return `${+bytes.toFixed(1)} ${units[0]}`;
}

function duration(seconds) {
  const whole = Math.round(seconds);
  return whole < 120 ? `${+seconds.toFixed(1)} s` : `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

function toast(text) {
  fill(byId("toast"), text);
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => fill(byId("toast")), 1800);
}

/** Copies what the page shows, so that no hidden control code reaches a terminal. */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(printable(text));
  } catch {
    // Plain HTTP has no clipboard interface.
    const [area, focused] = [h("textarea", text), document.activeElement];
    document.body.append(area);
    area.select();
    const isCopied = document.execCommand("copy");
    area.remove();
    focused.focus();
    if (!isCopied) return toast("The browser refused to copy");
  }
  toast("Copied");
}

const copyButton = (text, what, label = "Copy") =>
  h("button.small", { "aria-label": `Copy ${what}`, onclick: () => copy(text) }, label);

const command = (text, what) => h("div.command", h("code", text), copyButton(text, what));

const badge = (text, kind, title) => h("span.badge", { "data-kind": kind, title }, text);

/** Rows of a name and a value. One with no value is left out. */
const pairs = (rows) =>
  h(
    "dl.pairs",
    rows.map(([name, value]) => (value || value === 0) && [h("dt", name), h("dd", value)]),
  );

function table(heads, rows) {
  const body = rows.map((cells) =>
    h(
      "tr",
      cells.map((cell) => h("td", cell)),
    ),
  );
  return h(
    "div.wide",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          heads.map((head) => h("th", head)),
        ),
      ),
      h("tbody", body),
    ),
  );
}

/** Is drawn when it is first opened. */
function folded(summary, draw) {
  const element = h("details", h("summary", summary));
  element.addEventListener("toggle", () => element.append(draw()), { once: true });
  return element;
}

/** `draw` makes one element of the first `limit` items, and a button adds more. */
function paged(items, limit, draw) {
  const element = h("div");
  const show = (count) => {
    const more = () =>
      show(count + 500)
        .querySelector(":scope > .more")
        ?.focus({ preventScroll: true });
    const rest = items.length - count;
    return fill(
      element,
      draw(items.slice(0, count)),
      rest > 0 && h("button.more", { onclick: more }, `${number(rest)} more`),
    );
  };
  return show(limit);
}

const MOST_TABS = 6;

/** Shows one of several views at a time. */
function tabs(labels, draw) {
  if (labels.length === 1) return draw(0);
  const panel = h("div", draw(0));
  if (labels.length > MOST_TABS) {
    const onchange = (event) => fill(panel, draw(event.target.selectedIndex));
    const select = h(
      "select",
      { "aria-label": "What to show", onchange },
      labels.map((label) => h("option", label)),
    );
    return h("div", h("div.tabs", select, h("span.soft", `one of ${number(labels.length)}`)), panel);
  }
  const choose = (chosen) => {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    fill(panel, draw(chosen));
  };
  const buttons = labels.map((label, index) =>
    h("button.chip", { "aria-pressed": index === 0, onclick: () => choose(index) }, label),
  );
  return h("div", h("div.tabs", buttons), panel);
}
