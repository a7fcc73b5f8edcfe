// Everything that changes the broker goes through here, and reports how it went.

import { send } from "./api.js";
import { h, patch } from "./dom.js";
import * as format from "./format.js";
import * as json from "./json.js";
import { actions, button, table } from "./widgets.js";

const TOAST_MS = 6000;
const ROWS_SHOWN = 200;

export function toast(text, tone = "good") {
  const element = h(`p.notice.${tone}`, {}, text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** Runs `work`, which returns what to tell the user. */
export async function act(view, work) {
  try {
    toast(await work());
  } catch (error) {
    toast(error.message, "bad");
  }
  view.refresh();
}

export const field = (label, control, hint) =>
  h("label.field", {}, h("span", {}, label), control, hint && h("small", {}, hint));

export const input = (name, attributes) => h("input", { name, autocomplete: "off", ...attributes });

export const jsonInput = (name, placeholder, value) =>
  h("textarea", { name, placeholder, rows: 3, spellcheck: "false" }, value);

export const checkbox = (name, label, checked) =>
  h("label.check", {}, h("input", { type: "checkbox", name, checked }), label);

export function jsonObject(text, what) {
  let value;
  try {
    value = json.parse(text.trim() || "{}");
  } catch {
    value = null;
  }
  if (Object.getPrototypeOf(value ?? 0) !== Object.prototype) {
    throw new Error(`${what} must be a JSON object, such as {"name": "text", "size": 5}.`);
  }
  return value;
}

export const wholeInput = (name, attributes) =>
  input(name, { inputmode: "numeric", ...attributes });

/** Exact however large it is, and never 0 for an empty field. */
export function wholeNumber(text, what) {
  if (!/^[0-9]+$/.test(text.trim())) throw new Error(`${what} must be a whole number.`);
  return BigInt(text);
}

export const jsonText = (value) =>
  Object.keys(value ?? {}).length ? json.stringify(value, 2) : "";

/** Calls `submit` with the fields' values and the button's label, and shows what it throws. */
export function form(fields, buttons, submit) {
  const problem = h("div");
  const onsubmit = async (event) => {
    event.preventDefault();
    const pressed = event.submitter;
    pressed.disabled = true;
    patch(problem);
    try {
      await submit(Object.fromEntries(new FormData(event.target)), pressed.textContent);
    } catch (error) {
      patch(problem, h("p.notice.bad", { role: "alert" }, error.message));
    }
    pressed.disabled = false;
  };
  return h("form", { onsubmit }, fields, problem, actions(buttons));
}

export const submitButton = (label, kind = "primary") =>
  h(`button.${kind}`, { type: "submit" }, label);

/**
 * A form in a dialogue, which stays open until `submit` succeeds and returns what to tell.
 * The title names the subject, since the page behind it may change at any moment.
 */
export function ask(view, { title, fields, verb, danger, submit }) {
  const buttons = [button("Cancel", () => dialog.close()), submitButton(verb, danger && "danger")];
  const body = form(fields, buttons, async (values) => {
    toast(await submit(values));
    dialog.close();
    view.refresh();
  });
  const dialog = h("dialog", { onclose: () => dialog.remove() }, h("h2", {}, title), body);
  document.body.append(dialog);
  dialog.showModal();
}

const amount = (title, name) => ({
  title,
  numeric: true,
  cell: (row) => row[name] != null && format.count(row[name]),
});

/** Things that an act changes, as the `affected` of a dry run lists them. */
export function affectedTable(rows) {
  const columns = [
    { title: "Also affected", cell: (row) => `${row.kind} ${row.name}` },
    amount("Messages", "messages"),
    amount("Consumers", "consumers"),
    { title: "How", cell: (row) => row.effect },
  ];
  return rows.length > 0 && firstRows(columns, rows, rows.length);
}

function firstRows(columns, rows, total) {
  const unshown = total - Math.min(rows.length, ROWS_SHOWN);
  return [
    table(columns, rows.slice(0, ROWS_SHOWN)),
    unshown > 0 && h("p.muted", {}, `${format.count(unshown)} more are not listed.`),
  ];
}

/** For what takes nothing else with it. */
export function askToRemove(view, what, names, consequence) {
  ask(view, {
    title: `Remove ${what}?`,
    verb: "Remove",
    danger: true,
    fields: h("p.muted", {}, consequence),
    submit: () => send("DELETE", names).then(() => `Removed ${what}.`),
  });
}

/** Shows all that keep_while would remove, and what else would suffer, before it deletes. */
export async function askToDelete(view, what, names, { verb = "Delete", fields, afterwards } = {}) {
  let preview;
  try {
    preview = await send("DELETE", names, undefined, { dry_run: true });
  } catch (error) {
    // A connection that owns nothing is not in the tree.
    if (names[0] !== "connections") return toast(error.message, "bad");
    preview = { count: 0, messages: 0, removals: [], affected: [] };
  }
  const columns = ["Kind", "Name", "Why"].map((title) => ({
    title,
    cell: (removal) => removal[title.toLowerCase()],
  }));
  const things = format.counted(preview.count, "thing");
  const summary = `This removes ${things}, with ${format.counted(preview.messages, "message")}.`;
  return ask(view, {
    title: `${verb} ${what}?`,
    fields: [
      preview.count > 0 && [
        h("p", {}, summary),
        firstRows(columns, preview.removals, preview.count),
      ],
      affectedTable(preview.affected),
      fields,
    ],
    verb,
    danger: true,
    async submit({ force }) {
      await send("DELETE", names, undefined, { force: force && true });
      afterwards?.();
      return `The ${what} is gone.`;
    },
  });
}
