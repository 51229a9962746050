// The browser of groups: one step at a time, a search over all sampled steps, or the first against the last.

const PAGE = 4;
const SOURCES = { training: "Training", evaluation: "Held-out" };

function groupsSection(runs) {
  const logs = runs.flatMap((run) =>
    Object.entries(SOURCES)
      .filter(([key]) => run[key].length)
      .map(([key, label]) => ({ label: runs.length > 1 ? `${run.name}: ${label}` : label, steps: run[key] })),
  );
  // Evaluation trains nothing, so its advantages mean nothing.
  for (const { groups } of runs.flatMap((run) => run.evaluation)) {
    for (const member of groups.flatMap((group) => group.members)) member.advantage = null;
  }
  if (!logs.length)
    return section(
      "groups",
      "Groups",
      "No completions were logged. Sampled ones appear here unless log_rollouts is none.",
    );

  const source = h(
    "select",
    { ariaLabel: "Source" },
    logs.map((log) => h("option", log.label)),
  );
  const view = h("select", { ariaLabel: "View" }, h("option", "One step"), h("option", "First against last"));
  const step = h("select", { ariaLabel: "Step" });
  const search = h("input", {
    type: "search",
    ariaLabel: "Search",
    placeholder: "Search the prompts and completions of these steps",
  });
  const [status, list] = [h("p.note.status"), h(".groups")];

  const show = () => {
    const { steps } = logs[source.selectedIndex];
    const query =
      search.value.trim() && new RegExp(`(${search.value.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const isPaired = view.selectedIndex === 1;
    step.disabled = isPaired || Boolean(query);
    const chosen = isPaired ? [steps[0], steps.at(-1)] : query ? steps.toReversed() : [steps[step.selectedIndex]];
    const cards = isPaired ? pairCards(...chosen, query) : groupCards(chosen, query);
    status.textContent = [
      `${counted(cards.length, isPaired ? "pair" : "group")}${query ? " found" : ""}.`,
      `This file holds ${counted(steps.length, "step")} of the log${steps.length > 1 ? `, spread from the first (${whole(steps[0].step)}) to the last (${whole(steps.at(-1).step)})` : ""}.`,
      chosen.some((each) => !each.whole) ? "Only the first groups of a large step are held." : "",
    ].join(" ");
    fill(list);
    extend(list, cards);
  };
  const open = () => {
    const { steps } = logs[source.selectedIndex];
    fill(
      step,
      steps.map((each) => h("option", `Step ${whole(each.step)}`)),
    ).selectedIndex = steps.length - 1;
    show();
  };
  source.onchange = open;
  view.onchange = step.onchange = search.oninput = show;
  open();
  return section("groups", "Groups", "", h(".controls", source, view, step, search), status, list);
}

/** Cards are built a page at a time, so that typing in the search box stays quick. */
function extend(list, cards) {
  list.append(...cards.slice(0, PAGE).map((build) => build()));
  const rest = cards.slice(PAGE);
  const onclick = ({ target }) => {
    target.remove();
    extend(list, rest);
  };
  if (rest.length) list.append(h("button", { onclick }, `Show more (${whole(rest.length)} left)`));
}

const mentions = (turns, query) => !query || turns.some(([, text]) => query.test(text));
const matching = (group, query) =>
  group.members.filter((member) => mentions(group.prompt, query) || mentions(member.turns, query));

function groupCards(steps, query) {
  return steps.flatMap(({ step, groups }) =>
    groups
      .filter((group) => matching(group, query).length)
      .map(
        (group) => () =>
          h("article.card.group", groupHead(step, group), promptView(group, query), membersView(group, query)),
      ),
  );
}

/** Groups with the same prompt face each other, and come first. The rest are paired in order. */
function pairCards(first, last, query) {
  const key = (group) => JSON.stringify(group.prompt);
  const later = [...last.groups];
  const twins = first.groups.map((group) => {
    const place = later.findIndex((other) => key(other) === key(group));
    return place < 0 ? null : later.splice(place, 1)[0];
  });
  const earlier = first.groups.filter((_, place) => !twins[place]);
  const pairs = [
    ...first.groups.map((group, place) => [group, twins[place], true]).filter(([, twin]) => twin),
    ...Array.from({ length: Math.max(earlier.length, later.length) }, (_, place) => [
      earlier[place],
      later[place],
      false,
    ]),
  ];
  return pairs
    .filter((pair) => pair.slice(0, 2).some((group) => group && matching(group, query).length))
    .map(([before, after, isSame]) => () => {
      const side = ({ step }, group) =>
        h(
          ".side",
          group && [
            groupHead(step, group),
            !isSame && promptView(group, query),
            membersView(group, query, group.members),
          ],
        );
      return h(
        "article.card.group",
        isSame && promptView(before, query),
        h(".sides", side(first, before), side(last, after)),
      );
    });
}

function groupHead(step, { group, members, size }) {
  const isFlat =
    size > 1 && size === members.length && members.every((member) => member.rewards.length && member.advantage === 0);
  const count =
    size > members.length ? `the first ${members.length} of ${whole(size)} completions` : counted(size, "completion");
  return h(
    "header",
    h("b", `Step ${whole(step)}`),
    h("span.note", `group ${group}, ${count}`),
    isFlat && h("span.chip", "no advantage"),
  );
}

function promptView({ prompt }, query) {
  const earlier = prompt.slice(0, -1);
  const context =
    earlier.length > 0 && folded(counted(earlier.length, "earlier turn"), () => turnsView(earlier, query));
  if (context && query && mentions(earlier, query)) context.open = true;
  return prompt.length > 0 && h(".prompt", context, turnsView(prompt.slice(-1), query));
}

/** The best first. Completions that are alike in every way are shown once, with a count. */
function membersView(group, query, members = matching(group, query)) {
  const counts = new Map();
  for (const key of members.map((member) => JSON.stringify(member))) counts.set(key, (counts.get(key) ?? 0) + 1);
  const distinct = [...counts].map(([key, count]) => ({ ...JSON.parse(key), count }));
  return distinct
    .sort((a, b) => b.advantage - a.advantage)
    .map(({ turns, rewards, advantage, finish, unclosed, failures, notes, extras, count }) =>
      h(
        ".member",
        h(
          ".scores",
          advantage != null &&
            rewards.length > 0 &&
            h(
              `span.chip.${advantage > 0 ? "good" : advantage < 0 ? "bad" : "even"}`,
              "advantage ",
              h("b", `${advantage > 0 ? "+" : ""}${number(advantage)}`),
            ),
          rewards
            .filter(([name]) => !failures.some(([failed]) => failed === name))
            .map(([name, value]) => h("span.chip", `${name} `, h("b", value == null ? "missing" : number(value)))),
          failures.map(([name]) => h("span.chip.bad", `${name} `, h("b", "failed"))),
          finish && finish !== "stop" && h("span.chip.mixed", finish === "length" ? "cut off" : finish),
          unclosed && h("span.chip.mixed", "never left its reasoning"),
          count > 1 && h("span.note", `× ${count}`),
        ),
        h(
          "",
          turnsView(turns, query),
          [...failures, ...notes].map(([name, text]) => h("pre.note", `${name}: ${text}`)),
          extras && h("pre.note", extras),
        ),
      ),
    );
}

function turnsView(turns, query) {
  const marked = (text) =>
    query ? text.split(query).map((piece, place) => (place % 2 ? h("mark", piece) : piece)) : text;
  const isBare = turns.length === 1 && turns[0][0] === "assistant";
  return h(
    ".turns",
    turns.map(([role, text]) =>
      h(
        ["call", "tool"].includes(role) ? ".turn.tool" : role === "reasoning" ? ".turn.reasoning" : ".turn",
        !isBare && h("span.role", role),
        h("pre", marked(text)),
      ),
    ),
  );
}
