import { find, get } from "../api.js";
import { bindingsCard } from "../bindings.js";
import { charts, History } from "../chart.js";
import { h, patch } from "../dom.js";
import { eventColumns } from "../events.js";
import * as format from "../format.js";
import { browser } from "../messages.js";
import { Operations } from "../operations.js";
import { subscribe, subscriptionActions } from "../subscriptions.js";
import {
  actions,
  badge,
  button,
  card,
  chips,
  facts,
  goneHeading,
  heading,
  muted,
  nameText,
  numbers,
  table,
  tile,
} from "../widgets.js";

const SUBSCRIPTIONS_SHOWN = 200;

/** Only an ACTIVE topic has stats, but one in any state has a row. */
async function describe(names) {
  try {
    return await find([...names, "stats"]);
  } catch (error) {
    if (error.status !== 503) throw error;
    return find(names);
  }
}

function tiles(row, history) {
  const perSecond = (name) => [format.rate(history.latest(name)), muted("/s")];
  return [
    tile("Ready", format.count(row.messages_ready), format.bytes(row.message_bytes_ready)),
    tile(
      "Unacknowledged",
      format.count(row.messages_unacknowledged),
      format.counted(row.consumers, "consumer"),
    ),
    tile("Published", perSecond("publish"), `${format.compact(row.message_stats.publish)} in all`),
    tile(
      "Delivered",
      perSecond("deliver_get"),
      `${format.compact(row.message_stats.redeliver)} redelivered`,
    ),
    row.subscriptions && tile("Stored", format.count(row.stored), format.bytes(row.stored_bytes)),
  ];
}

function subscriptionTable(view, row) {
  const columns = [
    {
      title: "Name",
      cell: (each) => [nameText(each.name), each.lagging && badge("lagging")],
    },
    {
      title: "Type",
      cell: (each) => muted(each.compacted ? `${each.type}, compacted` : each.type),
    },
    numbers("Ready", (each) => each.ready),
    numbers("Unacked", (each) => each.unacknowledged),
    numbers("Size", (each) => each.backlog_bytes, null, format.bytes),
    numbers("Consumers", (each) => each.consumers),
    { title: "Oldest", cell: (each) => format.time(each.oldest_ms) },
    { title: "", cell: (each) => each.durable && subscriptionActions(view, row, each) },
  ];
  const all = row.subscriptions ?? [];
  const unshown = all.length - SUBSCRIPTIONS_SHOWN;
  const nothing = row.subscriptions
    ? "No subscriptions."
    : `Unavailable while the queue is ${row.state}.`;
  return [
    table(columns, all.slice(0, SUBSCRIPTIONS_SHOWN), nothing),
    unshown > 0 && h("footer", {}, muted(`${format.count(unshown)} more are not shown.`)),
  ];
}

function settings(row) {
  const some = (values) => (Object.keys(values ?? {}).length ? chips(values) : muted("none"));
  const lifetime = [
    row.durable ? "durable" : "transient",
    row.exclusive && "exclusive",
    row.auto_delete && "auto-delete",
  ];
  return facts({
    Lifetime: lifetime.filter(Boolean).join(", "),
    Arguments: some(row.arguments),
    ...(row.subscriptions && {
      "In force": some(row.policy),
      Rejected: some(row.rejections),
      Discarded: some(row.discards),
    }),
  });
}

export function topic(view) {
  const { name } = view.parameters;
  const names = ["topics", view.vhost, name];
  const [history, operations] = [new History(), new Operations(view, name)];
  const [plots, messages] = [charts(history), view.may("read") && browser(view, names)];
  const [top, subscriptions, configuration, events] = [h("div.page"), h("div"), h("div"), h("div")];
  const details = h(
    "div.page",
    { hidden: true },
    plots.element,
    card(
      "Subscriptions",
      subscriptions,
      view.may("read") && button("Subscribe", () => subscribe(view, name)),
    ),
    messages && messages.element,
    h(
      "div.halves",
      {},
      bindingsCard(view, ["queues", view.vhost, name, "bindings"], { destination: name }),
      card("Settings", configuration, operations.policyButton()),
    ),
  );
  patch(top, heading(name, ""));
  view.poll(
    () => describe(names),
    (row) => {
      details.hidden = !row;
      if (!row) return patch(top, goneHeading(name, "topic"));
      history.add(row, row.message_stats);
      const subtitle = [badge(row.state), ` ${row.type} · epoch ${row.epoch} · on ${row.owner}`];
      patch(
        top,
        heading(name, subtitle, operations.onTopic(row)),
        h("div.tiles", {}, tiles(row, history)),
        row.state !== "ACTIVE" && h("p.notice.warn", {}, `${row.state}: ${row.cause}`),
        row.throttle &&
          h("p.notice.warn", {}, `Over its backlog quota, with the action "${row.throttle}".`),
      );
      patch(subscriptions, subscriptionTable(view, row));
      patch(configuration, settings(row));
      if (messages) messages.offer(row.subscriptions?.slice(0, SUBSCRIPTIONS_SHOWN) ?? []);
      return plots.draw();
    },
    { pause: () => 1000 },
  );
  // This outlives the topic, and then tells why it went.
  view.poll(
    () => get(["why"], { vhost: view.vhost, queue: name, limit: 8 }),
    (rows) =>
      patch(events, table(eventColumns(view), rows, "Nothing was refused or discarded lately.")),
  );
  const more = h("a", { href: view.link("why", { queue: name }) }, "More");
  return [top, details, card("Recent events", events, actions(more))];
}
