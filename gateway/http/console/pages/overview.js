import { get, session } from "../api.js";
import { charts } from "../chart.js";
import { h, patch } from "../dom.js";
import { eventColumns } from "../events.js";
import * as format from "../format.js";
import { pulse } from "../pulse.js";
import { badge, card, heading, muted, nameLink, numbers, table, tile } from "../widgets.js";

const ROWS = 6;
// Sorting asks the store about every topic, so beyond this many it happens only on request.
const SORTED_MAX = 2000;

function tiles() {
  const {
    object_totals: totals,
    queue_totals: backlog,
    message_stats: stats,
    ...rest
  } = pulse.overview;
  const troubled = Object.entries(rest.topic_states).filter(
    ([state, many]) => many && state !== "ACTIVE",
  );
  const states = troubled.map(([state, many]) => `${format.count(many)} ${state.toLowerCase()}`);
  const [rejected, discarded] = [rest.rejections, rest.discards].map((each) =>
    format.sum(Object.values(each)),
  );
  const perSecond = (name) => [format.rate(pulse.history.latest(name)), muted("/s")];
  return [
    tile("Published", perSecond("publish"), `${format.compact(stats.publish)} in all`),
    tile("Delivered", perSecond("deliver_get"), `${format.compact(stats.redeliver)} redelivered`),
    tile(
      "Backlog",
      format.count(backlog.messages),
      `${format.count(backlog.messages_unacknowledged)} unacknowledged`,
    ),
    tile("Queues", format.count(totals.queues), states.join(", ") || "all active"),
    tile(
      "Connections",
      format.count(totals.connections),
      format.counted(totals.consumers, "consumer"),
    ),
    tile("Rejected", format.count(rejected), `${format.count(discarded)} discarded`),
  ];
}

function backlogs(view) {
  const body = h("div");
  const load = () => {
    const sort = pulse.overview.object_totals.queues <= SORTED_MAX ? "messages" : null;
    return get(["topics", view.vhost], { page_size: ROWS, sort, sort_reverse: Boolean(sort) }).then(
      (list) => ({ sort, rows: list.items }),
    );
  };
  view.poll(load, ({ sort, rows }) => {
    const max = Math.max(1, ...rows.map((row) => row.messages));
    const columns = [
      {
        title: sort ? "Largest backlog" : "First by name",
        cell: ({ name }) => nameLink(view.link("topic", { name }), name),
      },
      { title: "State", cell: (row) => badge(row.state, row.cause) },
      { title: "", cell: (row) => h("progress.amber", { max, value: row.messages }) },
      numbers("Messages", (row) => row.messages),
      numbers("In/s", (row) => row.message_stats.publish_details.rate, null, format.rate),
    ];
    patch(body, table(columns, rows, "No queues yet. Declare one from any client."));
  });
  return card(
    "Queues",
    body,
    h("a", { href: view.link("topics", { sort: "messages", falling: 1 }) }, "All by backlog"),
  );
}

function processes(view) {
  const body = h("div");
  const columns = [
    { title: "Name", cell: (row) => h("span.name", { title: `pid ${row.pid}` }, row.name) },
    { title: "State", cell: (row) => badge(row.running ? "running" : "silent") },
    { title: "", cell: (row) => h("progress.teal", { max: 100, value: row.cpu_percent ?? 0 }) },
    numbers(
      "CPU",
      (row) => row.cpu_percent,
      null,
      (percent) => `${Math.round(percent)}%`,
    ),
    numbers("Memory", (row) => row.rss_bytes, null, format.bytes),
    numbers("Clients", (row) => row.connections),
  ];
  view.poll(
    () => get(["processes"]),
    (rows) => patch(body, table(columns, rows)),
  );
  return card("Processes", body);
}

function trouble(view) {
  const body = h("div");
  view.poll(
    () => get(["rejections"], { vhost: view.vhost, limit: 4 }),
    (events) =>
      patch(body, table(eventColumns(view), events, "Nothing was refused or discarded lately.")),
  );
  return card("Did not arrive", body, h("a", { href: view.link("trace") }, "Find a message"));
}

export function overview(view) {
  const [figures, plots] = [h("div.tiles"), charts(pulse.history)];
  pulse.listener = () => {
    patch(figures, tiles());
    plots.draw();
  };
  const { cluster_name: cluster, product_version: version } = pulse.overview;
  return [
    heading("Overview", `Cluster ${cluster} · version ${version}`),
    figures,
    plots.element,
    h("div.halves", {}, backlogs(view), session.has("monitoring") && processes(view)),
    trouble(view),
  ];
}
