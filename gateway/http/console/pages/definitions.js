import { get, send } from "../api.js";
import { checkbox, field, form, input, submitButton } from "../dialogs.js";
import { h, patch } from "../dom.js";
import * as json from "../json.js";
import { card, heading, notice, select } from "../widgets.js";

const pathOf = (vhost) => (vhost ? ["definitions", vhost] : ["definitions"]);
const scopeField = (view, label) => {
  const scopes = [
    ["", "The whole broker"],
    [view.vhost, `Only vhost ${view.vhost}`],
  ];
  return field(label, select({ name: "vhost" }, scopes));
};

async function download({ vhost }) {
  const text = json.stringify(await get(pathOf(vhost)), 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  h("a", { href, download: "definitions.json" }).click();
  URL.revokeObjectURL(href);
}

function exportCard(view) {
  const fields = [
    scopeField(view, "Export from"),
    h("p.muted", {}, "The whole broker's file holds the hashes of passwords, so keep it safe."),
  ];
  return card("Export", form(fields, submitButton("Download"), download));
}

function importCard(view) {
  const outcome = h("div.page");
  const fields = [
    field("File", input("file", { type: "file", required: true })),
    scopeField(view, "Import into"),
    checkbox("skip", "Leave out what Keepwhile does not support"),
    h("p.muted", {}, "Users, permissions, vhosts and policies that exist are replaced."),
    outcome,
  ];
  const submit = async ({ file, vhost, skip }) => {
    patch(outcome);
    const report = await send("POST", pathOf(vhost), file, { skip_unsupported: skip && true });
    patch(
      outcome,
      notice("good", `${file.name} was imported.`),
      report?.skipped.map((text) => notice("warn", `Left out: ${text}`)),
      report?.warnings.map((text) => notice("warn", text)),
    );
  };
  return card("Import", form(fields, submitButton("Import"), submit));
}

export const definitions = (view) => [
  heading("Definitions", "All but the messages, as a file in RabbitMQ's format."),
  h("div.halves", {}, exportCard(view), importCard(view)),
];
