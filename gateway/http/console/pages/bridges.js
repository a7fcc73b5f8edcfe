import { create, get, send, session } from "../api.js";
import { ask, askToRemove, field, input, jsonInput, jsonObject, jsonText } from "../dialogs.js";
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
  nameText,
  numbers,
} from "../widgets.js";

// The components that have a form, each with its name and a value to start from.
const FORMS = {
  shovel: [
    "shovel",
    { "src-uri": "amqp://host", "src-queue": "", "dest-uri": "amqp://", "dest-queue": "" },
  ],
  "federation-upstream": ["upstream", { uri: "amqp://host" }],
  "mqtt-bridge": [
    "MQTT bridge",
    { uri: "mqtt://host:1883", topics: [{ pattern: "#", direction: "out" }] },
  ],
};

function edit(view, component, row) {
  const [noun, example] = FORMS[component];
  const value = jsonInput("value", null, jsonText(row?.value ?? example));
  value.rows = 12;
  ask(view, {
    title: row ? `Edit ${noun} ${row.name}` : `New ${noun}`,
    verb: "Save",
    fields: [
      !row && field("Name", input("name", { required: true })),
      field("Value", value, row && "A URI without a password keeps the one that it has."),
    ],
    async submit({ name = row.name, value: text }) {
      const names = ["parameters", component, view.vhost, name];
      const body = { value: jsonObject(text, "The value") };
      await (row ? send("PUT", names, body) : create(noun, names, body));
      return `The ${noun} ${name} was saved.`;
    },
  });
}

function statusCard(view) {
  const problem = ({ last_error: error, last_error_ms: ms }) =>
    error && h("small", {}, `${format.time(ms)} ${error}`);
  const columns = [
    { title: "Name", cell: (row) => [nameText(row.name), h("small", {}, row.kind)] },
    { title: "From", cell: (row) => h("code", {}, row.source) },
    { title: "To", cell: (row) => h("code", {}, row.destination) },
    { title: "State", cell: (row) => [badge(row.state), problem(row)] },
    numbers("Moved", (row) => row.moved),
    numbers("Pending", (row) => row.pending),
    { title: "Lag", numeric: true, cell: (row) => row.lag !== null && format.count(row.lag) },
  ];
  const keyOf = (row) => `${row.kind} ${row.name}`;
  const load = () => get(["bridges", view.vhost]);
  return card("Links", liveTable(view, load, columns, "This vhost has no bridges.", { keyOf }));
}

function parametersCard(view) {
  const remove = ({ component, name }) => {
    const names = ["parameters", component, view.vhost, name];
    askToRemove(view, `${component} ${name}`, names, "Its links stop moving messages.");
  };
  const buttons = (row) =>
    actions(
      FORMS[row.component] && button("Edit", () => edit(view, row.component, row)),
      button("Remove", () => remove(row), "wary"),
    );
  const columns = [
    { title: "Name", cell: (row) => nameText(row.name) },
    { title: "Kind", cell: (row) => muted(row.component) },
    { title: "Value", cell: (row) => chips(row.value) },
    { title: "", cell: buttons },
  ];
  const load = async () => (await get(["parameters"])).filter((row) => row.vhost === view.vhost);
  const keyOf = (row) => `${row.component} ${row.name}`;
  const makers = Object.entries(FORMS).map(([component, [noun]]) =>
    button(`New ${noun}`, () => edit(view, component)),
  );
  return card("Parameters", liveTable(view, load, columns, "None.", { keyOf }), actions(makers));
}

export const bridges = (view) => [
  heading("Bridges", "Shovels, federation and MQTT bridges move messages between brokers."),
  statusCard(view),
  session.has("policymaker") && parametersCard(view),
];
