// The record as tests in groups, the filters, and the address that holds them.

const record = JSON.parse(byId("record").textContent);
const isFailure = (outcome) => outcome === "failed" || outcome === "error";

/** By id. A test has several entries if several shards ran it. */
const tests = new Map();
for (const [nodeid, outcome] of Object.entries(record.results ?? {}))
  tests.set(nodeid, { nodeid, outcome, entries: [] });
for (const entry of record.tests) {
  const { nodeid, outcome } = entry;
  if (!tests.has(nodeid)) tests.set(nodeid, { nodeid, outcome, entries: [] });
  const test = tests.get(nodeid);
  if (entry.symptom && !test.entries[0]?.symptom) {
    test.outcome = outcome;
    test.entries.unshift(entry);
  } else test.entries.push(entry);
}
for (const change of ["new", "fixed"]) {
  for (const nodeid of record.baseline?.[change] ?? []) if (tests.has(nodeid)) tests.get(nodeid).change = change;
}

/** Every test is in a block: a group, or those with no diagnosis, with evidence or with one outcome. */
const blocks = record.groups.map((group) => ({ group, tests: [...new Set(group.nodeids)].map((id) => tests.get(id)) }));
{
  for (const block of blocks) for (const test of block.tests) test.block ??= block;
  const others = new Map([
    ["undiagnosed", { title: "Failed, with no diagnosis", atFirst: 10, tests: [] }],
    ["evidence", { title: "Did not fail, and kept evidence", atFirst: 5, tests: [] }],
  ]);
  for (const test of tests.values()) {
    if (test.block) continue;
    const hasEvidence = test.entries.some((entry) => some(entry.artifacts));
    const key = isFailure(test.outcome) ? "undiagnosed" : hasEvidence ? "evidence" : test.outcome;
    if (!others.has(key)) others.set(key, { title: key[0].toUpperCase() + key.slice(1), atFirst: 3, tests: [] });
    (test.block = others.get(key)).tests.push(test);
  }
  blocks.push(...[...others.values()].filter((block) => some(block.tests)));
}

/** The entry that puts a test in a group. */
const entryIn = (test, group) => test.entries.find((entry) => entry.group === group?.id) ?? test.entries[0];

const BASES = {
  diagnosed: { label: "diagnosed", meaning: "Its own trials found the cause." },
  confirmed: { label: "confirmed", meaning: "Another test's cause was tried on this one, and holds." },
  matched: { label: "only matched", meaning: "Not tested: it fails and runs like a test that was diagnosed." },
};

/** For each filter, the values that a test has. */
const FILTERS = {
  outcome: (test) => [test.outcome],
  change: (test) => [test.change],
  cause: (test) => test.entries.map((entry) => entry.cause),
  symptom: (test) => test.entries.map((entry) => entry.symptom),
  basis: (test) => test.entries.map((entry) => entry.basis),
  shard: (test) => test.entries.map((entry) => entry.shard),
};

/** The values of a filter with the number of tests for each, the commonest first. */
function countsOf(filter) {
  const counts = new Map();
  for (const test of tests.values()) {
    FILTERS[filter](test).forEach((value, index, all) => {
      if (value && all.indexOf(value) === index) counts.set(value, (counts.get(value) ?? 0) + 1);
    });
  }
  return [...counts].sort((one, other) => other[1] - one[1]);
}

function wordsOf(test) {
  const parts = test.entries.flatMap(({ cause, symptom, summary, failure, shard, notes, culprit }) => [
    ...[cause, symptom, summary, failure, shard, culprit.op, culprit.subsystem, culprit.file, culprit.source],
    ...notes,
  ]);
  return (test.words ??= printable([test.nodeid, ...parts].join("\n")).toLowerCase());
}

const isFiltered = (state) => Boolean(state.q?.trim()) || Object.keys(FILTERS).some((name) => state[name]);

/** The blocks that have a test which the filters let through, each with those tests. */
function matching(state) {
  const words = (state.q ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const filters = Object.keys(FILTERS).filter((name) => state[name]);
  const has = (test, word) =>
    /^-./.test(word) ? !wordsOf(test).includes(word.slice(1)) : wordsOf(test).includes(word);
  const fits = (test) =>
    filters.every((name) => FILTERS[name](test).includes(state[name])) && words.every((word) => has(test, word));
  return blocks.map((block) => ({ block, tests: block.tests.filter(fits) })).filter((each) => some(each.tests));
}

// As Python's `quote` with "surrogatepass": the built-in functions refuse half of a surrogate pair.
function quote(text) {
  const percent = (...bytes) => bytes.map((byte) => `%${byte.toString(16).toUpperCase().padStart(2, "0")}`).join("");
  return text.replace(/[^\w.~/:-]/gu, (character) => {
    const code = character.codePointAt(0);
    if (code >= 0xd800 && code <= 0xdfff) return percent(0xed, 0x80 | ((code >> 6) & 63), 0x80 | (code & 63));
    return percent(...new TextEncoder().encode(character));
  });
}

function unquote(text) {
  const half = (_, high, low) =>
    String.fromCharCode(0xd000 | ((parseInt(high, 16) & 63) << 6) | (parseInt(low, 16) & 63));
  try {
    return decodeURIComponent(text.replace(/%ED%([AB][0-9A-F])%([89AB][0-9A-F])/gi, half));
  } catch {
    return text;
  }
}

const STATE_KEYS = ["test", "q", ...Object.keys(FILTERS)];

const address = (state) =>
  `#${STATE_KEYS.filter((key) => state[key])
    .map((key) => `${key}=${quote(state[key])}`)
    .join("&")}`;

function stateOf(hash) {
  const found = hash
    .slice(1)
    .split("&")
    .map((part) => /^(\w+)=(.*)$/s.exec(part));
  return Object.fromEntries(
    found.filter((each) => STATE_KEYS.includes(each?.[1])).map(([, key, text]) => [key, unquote(text)]),
  );
}

let state = {};

/** A link that keeps the filters, or plain text if the run had no such test. */
const testLink = (nodeid) =>
  tests.has(nodeid)
    ? h("a.id", { href: address({ test: nodeid }), "data-test": quote(nodeid) }, nodeid)
    : h("span.id", nodeid);
