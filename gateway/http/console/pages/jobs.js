import { get, send, session } from "../api.js";
import { act, ask } from "../dialogs.js";
import { h } from "../dom.js";
import * as format from "../format.js";
import {
  actions,
  badge,
  button,
  card,
  chips,
  heading,
  liveTable,
  muted,
  numbers,
} from "../widgets.js";

const described = (name, text) => [
  h("span.name", {}, name),
  h("small", {}, text?.split("\n\n")[0].replaceAll("`", "")),
];

function run(view, name) {
  act(view, async () => {
    const { topics, effects, last_error: error } = await send("POST", ["jobs", name, "run"]);
    if (error) throw new Error(`${name} failed: ${error}`);
    return `${name} looked at ${format.counted(topics, "topic")}, with ${format.counted(effects, "effect")}.`;
  });
}

function enable(view, name) {
  ask(view, {
    title: `Enable ${name}?`,
    verb: "Enable",
    fields: h("p.muted", {}, "The store migrates its data, and the flag can never be disabled."),
    submit: () => send("PUT", ["feature-flags", name, "enable"]).then(() => "Enabled."),
  });
}

export function jobs(view) {
  const admin = session.has("administrator");
  const listed = (title, subject, columns) =>
    card(
      title,
      liveTable(view, () => get([subject]), columns),
    );
  const trouble = (job) => [
    chips(job.refusals),
    job.last_error && h("span.badge.bad", {}, job.last_error),
  ];
  return [
    heading("Jobs", "The scheduler's housekeeping, which touches ACTIVE queues only."),
    listed("Jobs", "jobs", [
      { title: "Job", cell: (job) => described(job.name, job.description) },
      { title: "Every", numeric: true, cell: (job) => `${job.interval_seconds} s` },
      numbers("Runs", (job) => job.runs),
      numbers("Effects", (job) => job.effects),
      { title: "Last run", cell: (job) => muted(format.time(job.last_run_ms)) },
      {
        title: "Took",
        numeric: true,
        cell: (job) => job.runs > 0 && `${job.last_duration_ms.toFixed(1)} ms`,
      },
      { title: "Refusals", cell: trouble },
      { title: "", cell: (job) => admin && actions(button("Run now", () => run(view, job.name))) },
    ]),
    listed("Feature flags", "feature-flags", [
      { title: "Flag", cell: (flag) => described(flag.name, flag.desc) },
      { title: "Stability", cell: (flag) => muted(flag.stability) },
      { title: "State", cell: (flag) => badge(flag.state) },
      {
        title: "",
        cell: (flag) =>
          admin &&
          flag.state !== "enabled" &&
          actions(button("Enable", () => enable(view, flag.name))),
      },
    ]),
    listed("Stores", "stores", [
      {
        title: "Store",
        cell: (store) => [h("span.name", {}, store.name), " ", store.tree && badge("has the tree")],
      },
      numbers("Queues", (store) => store.topics),
      numbers("Bundles", (store) => store.bundles),
      numbers("Term", (store) => store.term),
    ]),
  ];
}
