// The events of `why` and of traces, as the columns of a table.

import { exchangeName } from "./api.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { subjectLink } from "./paths.js";
import { badge, muted } from "./widgets.js";

const REJECTIONS = { maxlen: "the queue was full", unavailable: "the queue was unavailable" };

export const clientOf = (client) =>
  client && [client.user, client.protocol, client.connection].filter(Boolean).join(" · ");

function detailsOf({ fate, detail, subscription, client, path }) {
  const hop = ({ source, routing_key: key, destination, alternate }) =>
    `${exchangeName(source)} → ${destination}${alternate ? " (its alternate)" : key && ` (${key})`}`;
  return [
    (fate === "rejected" && REJECTIONS[detail]) || detail,
    path.map((each) => h("small", {}, hop(each))),
    subscription && h("small", {}, `subscription ${subscription}`),
    client && h("small", {}, clientOf(client)),
  ];
}

function messagesOf(view, { messages, count, unnamed }) {
  const ids = messages.map((each) => each.message_id).filter((id) => id != null);
  if (!ids.length) return count > 0 && muted(format.counted(count, "message"));
  const link = { href: view.link("trace", { message_id: ids[0] }), title: ids.join("\n") };
  return [
    h("a", link, h("code", {}, ids[0])),
    count > 1 && muted(` and ${format.count(count - 1)} more`),
    unnamed > 0 && h("small", {}, `${format.count(unnamed)} have no known id`),
  ];
}

export const eventColumns = (view) => [
  { title: "Time", cell: (event) => muted(format.time(event.time_ms)) },
  { title: "Fate", cell: (event) => badge(event.fate) },
  { title: "Where", cell: ({ kind, name }) => [muted(`${kind} `), subjectLink(view, kind, name)] },
  { title: "Messages", cell: (event) => messagesOf(view, event) },
  { title: "Details", cell: detailsOf },
];
