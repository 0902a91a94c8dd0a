// The groups and their tests. Only the first of each are drawn, so that a run of any size opens at once.

const GROUPS_AT_FIRST = 40;
const MEMBERS_AT_FIRST = 3;
const STEP = 100;

const list = { found: [], groups: GROUPS_AT_FIRST, limits: new Map() };

function resetList() {
  Object.assign(list, { found: matching(state), groups: GROUPS_AT_FIRST, limits: new Map() });
}

function limitOf(block) {
  return list.limits.get(block) ?? (block.group ? MEMBERS_AT_FIRST : isFiltered(state) ? 30 : block.atFirst);
}

/** The first items, and the open test's with its neighbours, however far down that is. */
function visible(items, limit, current) {
  const at = items.findIndex(current);
  return items.filter((_, index) => index < limit || (at >= 0 && Math.abs(index - at) <= 2));
}

function rowView(test, group) {
  const entry = entryIn(test, group);
  const [, file, name] = /^(.*?::)?(.*)$/s.exec(test.nodeid);
  const attributes = {
    href: address({ test: test.nodeid }),
    "data-test": quote(test.nodeid),
    "aria-current": test.nodeid === state.test ? "true" : null,
  };
  return h(
    "a.row",
    attributes,
    h("i.dot", { "data-kind": outcomeKind(test.outcome), title: test.outcome }),
    h("span.id", h("span.soft", file), h("span.name", name)),
    [
      test.change && badge(test.change, test.change),
      entry?.shard && h("span.badge.roomy", entry.shard),
      basisBadge(entry?.basis),
    ],
  );
}

/** The button goes as the list is drawn again, so the first row that it adds takes the focus. */
function moreButton(text, extend) {
  const onclick = (event) => {
    const rows = () => [...byId("list").querySelectorAll(".row")];
    const before = rows().filter((row) => row.compareDocumentPosition(event.target) & Node.DOCUMENT_POSITION_FOLLOWING);
    extend();
    drawList();
    rows()[before.length]?.focus({ preventScroll: true });
  };
  return h("button.more", { onclick }, text);
}

function rowsView({ block, tests: members }) {
  const shown = visible(members, limitOf(block), (test) => test.nodeid === state.test);
  const rest = members.length - shown.length;
  const extend = () => list.limits.set(block, limitOf(block) + Math.max(STEP, limitOf(block)));
  return [shown.map((test) => rowView(test, block.group)), rest > 0 && moreButton(`${number(rest)} more`, extend)];
}

function tallyView({ block: { group, tests: all }, tests: members }) {
  const total =
    (members.length < all.length ? `${number(members.length)} of ` : "") +
    plural(all.length, group.test ? "victim" : "test");
  const part = ([basis, { label, meaning }]) =>
    some(group[basis]) && badge(`${number(group[basis].length)} ${label}`, basis, meaning);
  const fresh = all.filter((test) => test.change === "new").length;
  return h(
    "div.inline",
    causeBadge(group.cause),
    h("span.soft", total),
    all.length > 1 && [Object.entries(BASES).map(part), fresh > 0 && badge(`${number(fresh)} new`, "new")],
  );
}

function groupView(found) {
  const {
    group,
    tests: [head],
  } = found.block;
  const { culprit, facts, failure } = entryIn(head, group);
  const source = culprit.source
    ? [h("span.soft", `${culprit.line} | `), coloured(culprit.source.trim(), "python")]
    : failure;
  const { nodeid } = found.tests[0];
  return h(
    `section.group${group.under ? ".under" : ""}`,
    h(
      "div.about",
      tallyView(found),
      h("h2", h("a", { href: address({ test: nodeid }), "data-test": quote(nodeid), tabindex: -1 }, group.summary)),
      source && h("code.roomy", source),
      facts?.elsewhere && h("div.roomy.elsewhere", facts.elsewhere.summary),
    ),
    rowsView(found),
  );
}

function othersView(found) {
  const title = h("h2", found.block.title, " ", h("span.soft", number(found.tests.length)));
  return h("section.group.others", h("div.about", title), rowsView(found));
}

function drawList() {
  const groups = list.found.filter((each) => each.block.group);
  const shown = visible(groups, list.groups, (each) => each.block === tests.get(state.test)?.block);
  const rest = groups.length - shown.length;
  const count = new Set(list.found.flatMap((each) => each.tests)).size;
  fill(
    byId("list"),
    isFiltered(state) &&
      h(
        "p.inline.found",
        { role: "status" },
        count ? `${plural(count, "test")} found` : "No test fits",
        h("a", { href: address({ test: state.test }) }, "Clear the filters"),
      ),
    shown.map(groupView),
    rest > 0 && moreButton(plural(rest, "more group"), () => (list.groups += Math.max(STEP, list.groups))),
    list.found.filter((each) => !each.block.group).map(othersView),
  );
}

/** The test before or after the open one, or with `byGroup` the first of the block before or after. */
function neighbour(step, byGroup) {
  const current = tests.get(state.test);
  if (!byGroup) {
    const order = [...new Set(list.found.flatMap((each) => each.tests))];
    return order.includes(current) ? order[order.indexOf(current) + step] : order[0];
  }
  const at = list.found.findIndex((each) => each.block === current?.block);
  const ahead = at < 0 ? list.found : step > 0 ? list.found.slice(at + 1) : list.found.slice(0, at).reverse();
  return ahead.map((each) => each.tests.find((test) => test.block === each.block)).find(Boolean);
}
