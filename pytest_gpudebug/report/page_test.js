// One test: its verdict, and then its evidence.

const RUNGS = new Map([
  ["inductor", "lowering, fusion, kernels"],
  ["aot_eager_decomp_partition", "decompositions"],
  ["aot_eager", "AOTAutograd"],
  ["eager", "Dynamo's tracing"],
  ["uncompiled", "the control"],
]);
const RESULTS = {
  fail: "Failed in the same way",
  pass: "Passed",
  "other failure": "Failed in another way, which convicts nobody",
  void: "Shows nothing",
};

const resultBadge = (result) => badge(result === "fail" ? "FAIL" : result, result, RESULTS[result]);
const basisBadge = (basis) => BASES[basis] && badge(BASES[basis].label, basis, BASES[basis].meaning);
const causeBadge = (cause) => cause && badge(cause, cause === "inconclusive" ? "void" : "cause");
const outcomeKind = (outcome) => (isFailure(outcome) ? "fail" : outcome === "passed" ? "pass" : "void");

function ladderView({ ladder }) {
  const rung = ([name, result]) =>
    h(
      "li",
      { "data-kind": result, title: RESULTS[result] },
      h("strong", result === "fail" ? "FAIL" : result),
      h("code", name),
      h("span.soft", RUNGS.get(name) ?? "backend"),
    );
  return (
    !isEmpty(ladder) && [
      h("ol.ladder", Object.entries(ladder).map(rung)),
      h("p.soft.hint", "Each rung runs less of the compiler than the one before."),
    ]
  );
}

function sourceView({ excerpt, culprit }) {
  const { file, line, first, lines } = excerpt ?? {
    ...culprit,
    first: culprit.line,
    lines: culprit.source && [culprit.source],
  };
  if (!lines) return null;
  const role = culprit.line
    ? ["the guilty line", culprit.op, culprit.module, culprit.backward && "in the backward pass"]
    : ["where it failed"];
  const caption = h(
    "figcaption",
    h("span.id", `${file}:${line}`),
    h("span.soft", role.filter(Boolean).join(", ")),
    copyButton(`${file}:${line}`, "the place"),
  );
  return h(
    "figure",
    caption,
    codeBox(
      "python",
      codeLines(lines, "python", first, (_, number) => number === line),
    ),
  );
}

function trialsView(entry) {
  const logs = new Map(
    entry.artifacts
      .filter((file) => file.section === "trials")
      .map((file) => [+/(\d+)\.txt$/.exec(file.path)[1], file]),
  );
  const row = (trial, index) => {
    const log = logs.get(index + 1);
    const detail = log ? folded(trial.detail ?? "Output", () => fileView(log, entry)) : trial.detail;
    return [
      index + 1,
      resultBadge(trial.outcome),
      [trial.switches, detail && h("div.soft", detail)],
      trial.graphs,
      trial.seconds?.toFixed(2),
    ];
  };
  return (
    some(entry.trials) && h("div.trials", table(["#", "Result", "Run", "Graphs", "Seconds"], entry.trials.map(row)))
  );
}

function workaroundView(text) {
  const [, words, code] = /^([^\n]*)\n?(.*)$/s.exec(text);
  const lines =
    code &&
    codeBox(
      "python",
      codeLines(code.split("\n"), "python", 1, () => false),
    );
  return code ? h("figure", h("figcaption", h("span", words), copyButton(code, "the workaround")), lines) : words;
}

function basisView({ basis, like }) {
  if (!like) return null;
  const words =
    basis === "matched"
      ? "Not tested. This test only fails and runs like "
      : "A trial confirmed that it has the same cause as ";
  return h(basis === "matched" ? "p.notice" : "p.aside", words, testLink(like), ", which was diagnosed in full.");
}

function victimsOf(nodeid) {
  const victims = record.groups.filter((group) => group.test === nodeid).flatMap((group) => group.nodeids);
  return some(victims) && paged(victims, 5, (shown) => shown.map((victim) => h("div", testLink(victim))));
}

function growthOf(nodeid) {
  const rows = record.baseline?.growth?.filter((row) => row.nodeid === nodeid);
  return some(rows) && rows.map((row) => h("div", row.text));
}

function verdictView(entry) {
  const elsewhere = entry.facts?.elsewhere?.summary;
  const notes = entry.notes.filter((note) => note !== elsewhere);
  return [
    entry.summary &&
      h("p.verdict", { "data-kind": outcomeKind(entry.outcome) }, causeBadge(entry.cause), " ", entry.summary),
    basisView(entry),
    pairs([
      ["Failure", entry.failure && h("code", entry.failure)],
      ["Confirmed", entry.confirmed],
      ["Elsewhere", elsewhere && h("strong", elsewhere)],
      ["Fails after", entry.culprit.test && testLink(entry.culprit.test)],
      ["Its victims", victimsOf(entry.nodeid)],
      ["Growth", growthOf(entry.nodeid)],
      [
        "Notes",
        some(notes) &&
          h(
            "ul.notes",
            notes.map((note) => h("li", note)),
          ),
      ],
      ["Run again", entry.rerun && command(entry.rerun, "the command")],
      ["Bisect", entry.bisect && command(entry.bisect, "the bisect command")],
    ]),
  ];
}

function factsView({ facts, precision }) {
  const topics = Object.entries({ precision, ...facts }).filter(([, value]) => !isEmpty(value));
  return topics.map(([topic, value]) => folded(topic, () => h("div.facts", dataView(value))));
}

function entryView(entry) {
  const files = (section) => filesView(entry, section);
  const environment = record.shards?.find((shard) => shard.name === entry.shard)?.environment ?? record.environment;
  const parts = [
    ["Ladder", ladderView(entry)],
    ["Source", sourceView(entry)],
    ["Workaround", entry.workaround && workaroundView(entry.workaround)],
    ["Traceback", files("failure")],
    ["Mode output", files("modes")],
    ["Stacks", files("stacks")],
    ["Mismatch", files("mismatch")],
    ["Memory", files("memory")],
    ["Trials", trialsView(entry)],
    ["Graphs", files("graphs")],
    ["Generated code", files("generated")],
    ["CuTe", files("cute")],
    ["docc", files("docc")],
    ["Reproducer", files("reproducer")],
    ["tlparse", tlparseView(entry)],
    ["More evidence", files("other")],
    ["Facts", factsView(entry)],
    ["Files", fileList(entry)],
    ["Environment", environmentView({ ...environment, modes: entry.modes ?? environment?.modes })],
  ].filter(([, content]) => content && content.length !== 0);
  const sections = parts.map(([title, content]) =>
    h("section", { "aria-label": title, tabindex: -1 }, h("h2", title), content),
  );
  const jump = (section) => {
    section.scrollIntoView();
    section.focus({ preventScroll: true });
  };
  const jumps = parts.map(([title], index) => h("button", { onclick: () => jump(sections[index]) }, title));
  return h("div", verdictView(entry), h("nav.jumps", { "aria-label": "Sections" }, jumps), sections);
}

function bareView({ nodeid, outcome }) {
  const why = isFailure(outcome)
    ? "This test has no diagnosis: gpudebug did not watch it, or the run ended first. pytest's log has its traceback."
    : "This test kept no evidence.";
  return [
    h("p.aside", why),
    pairs([
      ["Its victims", victimsOf(nodeid)],
      ["Growth", growthOf(nodeid)],
    ]),
  ];
}

function testView(nodeid) {
  const back = h("a.back", { href: address({ ...state, test: null }) }, "← All groups");
  const test = tests.get(nodeid);
  if (!test) return [back, h("h1.id", nodeid), h("p.notice", "This report has no such test.")];
  const { entries, outcome, change } = test;
  const [{ symptom, basis, shard } = {}] = entries;
  const tags = [
    badge(outcome, outcomeKind(outcome)),
    change && badge(change, change),
    symptom && badge(symptom),
    basisBadge(basis),
    entries.length === 1 && shard && badge(shard),
  ];
  return [
    h(
      "div.inline",
      back,
      tags,
      copyButton(location.href.split("#")[0] + address({ test: nodeid }), "a link to this test", "Copy link"),
    ),
    h("h1.id", nodeid),
    some(entries)
      ? tabs(
          entries.map((entry, index) => `${entry.shard ?? index + 1}: ${entry.outcome}`),
          (index) => entryView(entries[index]),
        )
      : bareView(test),
  ];
}
