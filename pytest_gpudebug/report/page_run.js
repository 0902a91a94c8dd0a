// What concerns the whole run: its headline, the baseline, memory, shards and the environment.

const isRecord = (value) => value?.constructor === Object;
const isEmpty = (value) => value == null || value === "" || (typeof value === "object" && !some(Object.keys(value)));
const IN_BYTES = /^(peak|retained|bytes|allocated|reserved|requested|\w+_bytes)$/;

/** Any data of the record, so that the facts of other plugins and of later releases show too. */
function dataView(value, key = "") {
  if (isEmpty(value)) return null;
  if (isRecord(value)) return pairs(Object.entries(value).map(([name, each]) => [name, dataView(each, name)]));
  if (typeof value === "number" && IN_BYTES.test(key)) return size(value);
  if (typeof value === "number") return String(Number.isInteger(value) ? value : +value.toPrecision(6));
  if (!Array.isArray(value)) return key === "debugger" ? command(value, "the debugger command") : String(value);
  if (value.every((each) => typeof each === "number")) return `[${value.join(", ")}]`;
  if (!value.every(isRecord)) return paged(value, 20, (items) => items.map((each) => h("div", dataView(each))));
  return paged(value, 20, (rows) => {
    const names = [...new Set(rows.flatMap((row) => Object.keys(row).filter((name) => !isEmpty(row[name]))))];
    return table(
      names,
      rows.map((row) => names.map((name) => dataView(row[name], name))),
    );
  });
}

function environmentView({ packages, hardware, ...rest } = {}) {
  const { variables, settings, modes, ...versions } = rest;
  return h(
    "div.facts",
    dataView({ ...versions, ...packages, ...hardware, modes: modes?.join(", "), settings, variables }),
  );
}

const countsText = (counts) =>
  Object.entries(counts ?? {})
    .map(([outcome, count]) => `${number(count)} ${outcome}`)
    .join(", ");

function unfinishedView({ counts, running }) {
  return h(
    "div.notice",
    h("strong", "The run was killed, or is still going."),
    counts && ` So far: ${countsText(counts) || "no test has ended"}.`,
    [...new Set(running ?? [])].map((nodeid) => h("div", "It was in ", testLink(nodeid))),
  );
}

function titleOfRun() {
  const failures = [...tests.values()].filter((test) => isFailure(test.outcome));
  const grouped = failures.filter((test) => test.block.group).length;
  if (!some(failures)) return record.unfinished ? "No failures so far" : "No failures";
  if (!grouped) return plural(failures.length, "failure");
  const share = grouped < failures.length ? `, ${number(grouped)} of them` : "";
  return `${plural(failures.length, "failure")}${share} in ${plural(record.groups.length, "group")}`;
}

function headlineView() {
  const { run = {}, environment = {}, baseline, unfinished } = record;
  const facts = [
    record.results && plural(tests.size, "test"),
    run.seconds != null &&
      duration(run.seconds) + (run.diagnosis_seconds ? ` (diagnosis ${duration(run.diagnosis_seconds)})` : ""),
    run.sandbox && `sandbox: ${run.sandbox}`,
    environment.torch && `torch ${environment.torch}`,
    environment.hardware?.gpus?.[0],
    run.commit && `commit ${run.commit.slice(0, 10)}`,
    run.began?.replace("T", " ").replace(/:\d\dZ$/, " UTC"),
    record.shards && plural(record.shards.length, "shard"),
  ];
  const jump = (id, text) => h("button.small", { onclick: () => byId(id).scrollIntoView() }, text);
  const compared =
    baseline &&
    countsText({
      new: baseline.new?.length ?? 0,
      fixed: baseline.fixed?.length ?? 0,
      grown: baseline.growth?.length ?? 0,
    });
  return [
    h("h1", titleOfRun()),
    h(
      "p.soft.dotted",
      facts.filter(Boolean).map((fact) => h("span", fact)),
    ),
    baseline &&
      h(
        "p.inline",
        baseline.is_regression ? badge("regression", "fail") : badge("no regression", "pass"),
        `Against the baseline: ${compared}`,
        jump("baseline", "Details"),
      ),
    unfinished && unfinishedView(unfinished),
  ];
}

function baselineView(baseline) {
  const names = {
    new: "New failures",
    fixed: "Fixed",
    unchanged: "Failed before too",
    gone: "Failed before, and did not run",
  };
  const links = (nodeids) => paged(nodeids, 50, (shown) => shown.map((nodeid) => h("div", testLink(nodeid))));
  const value = (each) => dataView(each) ?? h("span.soft", "none");
  return [
    Object.entries(names).map(
      ([key, name]) =>
        some(baseline[key]) && folded(`${name} (${number(baseline[key].length)})`, () => links(baseline[key])),
    ),
    some(baseline.growth) && [
      h("h3", "Growth"),
      paged(baseline.growth, 20, (rows) =>
        table(
          ["Test", "What grew"],
          rows.map((row) => [testLink(row.nodeid), row.text]),
        ),
      ),
    ],
    h("h3", "Changes in the environment"),
    some(baseline.changes)
      ? table(
          ["What", "Baseline", "This run"],
          baseline.changes.map((row) => [row.what, value(row.old), value(row.new)]),
        )
      : h("p.soft", "None."),
  ];
}

function memoryRanking() {
  const measured = record.tests.filter((entry) => entry.facts?.memory?.peak !== undefined);
  const row = ({ nodeid, facts: { memory } }) => [
    testLink(nodeid),
    memory.device,
    size(memory.peak),
    size(memory.retained),
  ];
  const ranked = (figure) => [...measured].sort((one, other) => other.facts.memory[figure] - one.facts.memory[figure]);
  const draw = (index) =>
    paged(ranked(index ? "retained" : "peak"), 5, (rows) =>
      table(["Test", "Device", "Peak", "Left behind"], rows.map(row)),
    );
  return some(measured) && tabs(["Highest peaks", "Most left behind"], draw);
}

function shardView({ name, run, environment }) {
  const about = [countsText(run?.counts), run?.seconds != null && duration(run.seconds)].filter(Boolean).join(", in ");
  return folded([h("strong", name), " ", h("span.soft", about)], () => environmentView(environment));
}

function runView() {
  const section = (id, title, content) => content && h("section", { id }, h("h2", title), content);
  return [
    section("baseline", "Against the baseline", record.baseline && baselineView(record.baseline)),
    section("memory", "Memory", memoryRanking()),
    section("shards", "Shards", record.shards?.map(shardView)),
    section("environment", "Environment", environmentView({ commit: record.run?.commit, ...record.environment })),
  ];
}
