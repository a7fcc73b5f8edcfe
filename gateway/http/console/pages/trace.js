// One message's story, and the traces that make stories whole.

import { exchangeName, get, send, session } from "../api.js";
import { act, ask, field, input } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { clientOf, eventColumns } from "../events.js";
import * as format from "../format.js";
import { filterControls, filterOf } from "../messages.js";
import { subjectLink } from "../paths.js";
import {
  actions,
  badge,
  button,
  card,
  empty,
  heading,
  liveTable,
  muted,
  select,
  table,
} from "../widgets.js";

// A story searches whole queues, so it is repeated at leisure.
const STORY_PAUSE_MS = 5000;

function storyOf(view, { summary, steps, now, notices }) {
  const places = [
    {
      title: "Now in",
      cell: (row) => subjectLink(view, row.queue ? "queue" : "exchange", row.queue ?? row.exchange),
    },
    { title: "Subscription", cell: (row) => row.subscription },
    { title: "State", cell: (row) => [badge(row.state), " ", muted(clientOf(row.client))] },
    { title: "Message", cell: (row) => h("code", {}, row.message_id) },
    { title: "Position", numeric: true, cell: (row) => row.position },
  ];
  return [
    h("p.summary", {}, format.withLocalTimes(summary)),
    steps.length > 0 && table(eventColumns(view), steps),
    now.length > 0 && table(places, now),
    h(
      "footer.notes",
      {},
      notices.map((text) => h("p.muted", {}, format.withLocalTimes(text))),
    ),
  ];
}

function storyCard(view) {
  const body = h("div");
  const load = () => {
    const filter = filterOf(view.parameters);
    return Object.keys(filter).length ? get(["story"], { vhost: view.vhost, ...filter }) : null;
  };
  const draw = (story) =>
    patch(body, story ? storyOf(view, story) : empty("Say which message you are looking for."));
  const refresh = view.poll(load, draw, { pause: () => STORY_PAUSE_MS });
  const filters = filterControls(view.parameters, (filter) => {
    view.set(filter);
    // The story of another message must not stand beside this filter.
    patch(body, empty("Searching…"));
    refresh();
  });
  return card("Story", body, actions(filters));
}

const subjectOf = (kind, name) => (kind === "vhost" ? {} : { [kind]: exchangeName(name) });

function start(view) {
  const whole = session.has("monitoring") || session.has("policymaker");
  const kinds = ["queue", "exchange", ...(whole ? [["vhost", "the whole vhost"]] : [])];
  const minutes = input("minutes", {
    type: "number",
    min: 1,
    max: 1440,
    value: 10,
    required: true,
  });
  ask(view, {
    title: `Start a trace in vhost ${view.vhost}`,
    verb: "Start",
    fields: [
      field("Trace", select({ name: "kind" }, kinds)),
      field("Named", input("name")),
      field("Minutes", minutes, "It records every step of its messages, and then stops by itself."),
    ],
    async submit(values) {
      if (values.kind === "queue" && !values.name) throw new Error("Give the queue's name.");
      const body = { ...subjectOf(values.kind, values.name), seconds: values.minutes * 60 };
      const started = await send("POST", ["traces", view.vhost, "start"], body);
      return `It is on until ${format.fullTime(started.until_ms)}.`;
    },
  });
}

function tracesCard(view) {
  const stop = ({ kind, name }) =>
    act(view, async () => {
      await send("POST", ["traces", view.vhost, "stop"], subjectOf(kind, name));
      return "Stopped. What it has recorded can still be searched.";
    });
  const columns = [
    { title: "Of", cell: ({ kind, name }) => [muted(`${kind} `), subjectLink(view, kind, name)] },
    { title: "State", cell: (row) => badge(row.on ? "on" : "ended") },
    { title: "From", cell: (row) => format.time(row.started_ms) },
    { title: "Until", cell: (row) => format.time(row.until_ms) },
    { title: "Started by", cell: (row) => row.user },
    { title: "", cell: (row) => row.on && actions(button("Stop", () => stop(row))) },
  ];
  const keyOf = (row) => `${row.kind} ${row.name}`;
  const nothing = "Without a trace, only failures are recorded.";
  const mayStart = view.mayAny("read") || session.has("monitoring");
  return card(
    "Traces",
    liveTable(view, () => get(["traces", view.vhost]), columns, nothing, { keyOf }),
    mayStart && button("Start a trace", () => start(view)),
  );
}

export const trace = (view) => [
  heading("Where is my message?", "What happened to it, and where it is now."),
  storyCard(view),
  tracesCard(view),
];
