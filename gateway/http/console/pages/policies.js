import { create, get, send, session } from "../api.js";
import {
  ask,
  askToRemove,
  field,
  input,
  jsonInput,
  jsonObject,
  jsonText,
  toast,
} from "../dialogs.js";
import { h, patch } from "../dom.js";
import {
  actions,
  button,
  card,
  chips,
  empty,
  heading,
  liveTable,
  muted,
  nameText,
  numbers,
  select,
} from "../widgets.js";

const APPLY_TO = ["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"];
const KINDS = [
  { subject: "policies", title: "Policies", noun: "policy", tag: "policymaker" },
  {
    subject: "operator-policies",
    title: "Operator policies",
    noun: "operator policy",
    tag: "administrator",
    usual: { "apply-to": "queues" },
  },
];

const definitionField = (value) =>
  field("Definition", jsonInput("definition", '{"max-length": 1000}', jsonText(value)));

function edit(view, { subject, noun, usual }, row) {
  const priority = input("priority", { type: "number", required: true, value: row?.priority ?? 0 });
  ask(view, {
    title: row ? `Edit ${noun} ${row.name}` : `New ${noun}`,
    verb: "Save",
    fields: [
      !row && field("Name", input("name", { required: true })),
      field(
        "Pattern",
        input("pattern", { required: true, value: row?.pattern, placeholder: "^orders" }),
      ),
      field("Applies to", select({ name: "apply-to" }, APPLY_TO, (row ?? usual)?.["apply-to"])),
      field("Priority", priority, "Of those that match a name, only the highest applies."),
      definitionField(row?.definition),
    ],
    async submit({ name = row.name, ...values }) {
      const names = [subject, view.vhost, name];
      const body = { ...values, definition: jsonObject(values.definition, "The definition") };
      await (row ? send("PUT", names, body) : create(noun, names, body));
      return `The ${noun} ${name} is in force.`;
    },
  });
}

function policiesCard(view, kind) {
  const { subject, title, noun, tag } = kind;
  const remove = ({ name, pattern }) => {
    const consequence = `It stops applying at once to the names that match ${pattern}.`;
    askToRemove(view, `${noun} ${name}`, [subject, view.vhost, name], consequence);
  };
  const buttons = (row) =>
    actions(
      button("Edit", () => edit(view, kind, row)),
      button("Remove", () => remove(row), "wary"),
    );
  const columns = [
    { title: "Name", cell: (row) => nameText(row.name) },
    { title: "Pattern", cell: (row) => h("code", {}, row.pattern) },
    { title: "Applies to", cell: (row) => muted(row["apply-to"]) },
    numbers("Priority", (row) => row.priority),
    { title: "Definition", cell: (row) => chips(row.definition) },
    { title: "", cell: (row) => session.has(tag) && buttons(row) },
  ];
  return card(
    title,
    liveTable(view, () => get([subject, view.vhost]), columns, "This vhost has none."),
    session.has(tag) && button(`New ${noun}`, () => edit(view, kind)),
  );
}

async function editDefaults(view) {
  const own = await get(["default-policy"]).catch((error) => toast(error.message, "bad"));
  if (!own) return;
  ask(view, {
    title: "Defaults for the queues of all vhosts",
    verb: "Save",
    fields: [h("p.muted", {}, "They override the setting default_policy."), definitionField(own)],
    async submit({ definition }) {
      await send("PUT", ["default-policy"], jsonObject(definition, "The definition"));
      return "The defaults are in force.";
    },
  });
}

export function policies(view) {
  const defaults = h("div");
  view.poll(
    () => get(["default-policy"], { applied: true }),
    (values) => patch(defaults, chips(values).length ? h("p", {}, chips(values)) : empty("None.")),
  );
  return [
    heading("Policies", "They set limits and features for the names that match a pattern."),
    ...KINDS.map((kind) => policiesCard(view, kind)),
    card(
      "Defaults",
      defaults,
      session.has("administrator") && button("Edit defaults", () => editDefaults(view)),
    ),
  ];
}
