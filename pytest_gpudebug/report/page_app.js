// Joins the address, the filters and the keys to the views.

const CHOICES = { cause: "Any cause", symptom: "Any symptom", basis: "Any basis", shard: "Any shard" };
const controls = [];

function chip(filter, value, count) {
  const onclick = () => go({ [filter]: state[filter] === value ? null : value, ...leaveIfNarrow() });
  const kind = filter === "outcome" ? outcomeKind(value) : value;
  const button = h(
    "button.chip",
    { onclick },
    h("i.dot", { "data-kind": kind }),
    `${value} `,
    h("strong", number(count)),
  );
  controls.push(() => button.setAttribute("aria-pressed", state[filter] === value));
  return button;
}

function choice([filter, any]) {
  const counts = countsOf(filter);
  if (counts.length < 2) return null;
  const options = counts.map(([value, count]) =>
    h("option", `${filter === "basis" ? (BASES[value]?.label ?? value) : value} (${number(count)})`),
  );
  const onchange = () => go({ [filter]: counts[select.selectedIndex - 1]?.[0], ...leaveIfNarrow() });
  const select = h("select", { "aria-label": filter, onchange }, h("option", any), options);
  controls.push(() => {
    select.selectedIndex = counts.findIndex(([value]) => value === state[filter]) + 1;
    select.classList.toggle("chosen", select.selectedIndex > 0);
  });
  return select;
}

function filtersView() {
  const outcomes = countsOf("outcome").sort((one, other) => isFailure(other[0]) - isFailure(one[0]));
  const chips = (filter, counts) => counts.map(([value, count]) => chip(filter, value, count));
  return [chips("outcome", outcomes), chips("change", countsOf("change")), Object.entries(CHOICES).map(choice)];
}

// On a narrow screen an open test hides the list, and with it what a filter does.
const leaveIfNarrow = () => (byId("overview").offsetParent ? {} : { test: null });

/** Only opening or closing a test is a step for the browser's Back. */
function go(changes) {
  const next = { ...state, ...changes };
  try {
    history[(next.test ?? null) === (state.test ?? null) ? "replaceState" : "pushState"](null, "", address(next));
  } catch {
    // A sandboxed frame may not change its address, and the page works without.
  }
  show(next);
}

let scrolledTo = 0;

function show(next, isFirst = false) {
  const before = state;
  state = next;
  const hasNewFilters = isFirst || address({ ...before, test: null }) !== address({ ...state, test: null });
  const hasNewTest = isFirst || (before.test ?? null) !== (state.test ?? null);
  const [overview, article] = [byId("overview"), byId("test")];
  if (!before.test) scrolledTo = overview.scrollTop;
  if (hasNewFilters) resetList();
  if (byId("search").value !== (state.q ?? "")) byId("search").value = state.q ?? "";
  controls.forEach((update) => update());
  document.body.classList.toggle("open", Boolean(state.test));
  document.title = printable(`${state.test ?? byId("headline").firstChild.textContent} · gpudebug`);
  article.hidden = !state.test;
  drawList();
  if (hasNewFilters) overview.scrollTop = scrolledTo = 0;
  if (!hasNewTest) return;
  fill(article, state.test && testView(state.test));
  if (state.test) {
    article.scrollTop = 0;
    overview.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
    article.focus();
  } else if (document.activeElement !== byId("search")) {
    overview.scrollTop = scrolledTo;
    const rows = [...overview.querySelectorAll(".row")];
    (rows.find((row) => unquote(row.dataset.test) === before.test) ?? overview).focus();
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  try {
    localStorage.setItem("gpudebug-theme", theme);
  } catch {
    // Without storage the choice lasts as long as the page.
  }
}

function switchTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme || usual) === "dark" ? "light" : "dark";
  setTheme(next === usual ? "" : next);
}

const openTest = (test) => test && go({ test: test.nodeid });
const KEYS = {
  "/": () => {
    byId("search").focus();
    byId("search").select();
  },
  "?": () => byId("help").showModal(),
  j: () => openTest(neighbour(1)),
  k: () => openTest(neighbour(-1)),
  n: () => openTest(neighbour(1, true)),
  p: () => openTest(neighbour(-1, true)),
  c: () => byId("test").querySelector(".command button")?.click(),
  t: switchTheme,
  Escape: () => go(state.test ? { test: null } : Object.fromEntries(STATE_KEYS.map((key) => [key, null]))),
};
const SEARCH_KEYS = { Enter: () => openTest(list.found[0]?.tests[0]), Escape: () => byId("search").blur() };

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || byId("help").open) return;
  const action = (event.target === byId("search") ? SEARCH_KEYS : event.target.matches("select") ? {} : KEYS)[
    event.key
  ];
  if (!action) return;
  event.preventDefault();
  action();
});

// A link's own address has no filters, so that it can be shared. Following it here keeps them.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-test]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go({ test: unquote(link.dataset.test) });
});

byId("search").addEventListener("input", (event) => go({ q: event.target.value, ...leaveIfNarrow() }));
byId("theme").addEventListener("click", switchTheme);
byId("keys").addEventListener("click", KEYS["?"]);
addEventListener("hashchange", () => show(stateOf(location.hash)));

try {
  document.documentElement.dataset.theme = localStorage.getItem("gpudebug-theme") ?? "";
} catch {
  // The system's theme will do.
}
fill(byId("filters"), filtersView());
fill(byId("headline"), headlineView());
fill(byId("run"), runView());
show(stateOf(location.hash), true);
