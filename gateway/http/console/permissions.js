// Who may do what in the chosen vhost.

import { find, get, send } from "./api.js";
import { ask, askToRemove, field, input } from "./dialogs.js";
import { h } from "./dom.js";
import { capital } from "./format.js";
import { actions, button, card, liveTable, muted, nameText } from "./widgets.js";

const KINDS = {
  permissions: {
    title: "Permissions",
    subjects: ["user"],
    rights: ["configure", "write", "read"],
    explanation: "Each is a regular expression for names of queues and exchanges.",
    consequence: "The user is shut out of the vhost, and their connections to it close.",
  },
  "topic-permissions": {
    title: "Topic permissions",
    subjects: ["user", "exchange"],
    rights: ["write", "read"],
    explanation: "Each is a regular expression for routing keys.",
    consequence: "The user may then use every routing key that their other permissions allow.",
  },
};

function edit(view, kind, row) {
  const { title, subjects, rights, explanation } = KINDS[kind];
  const subject = (name) =>
    field(
      capital(name),
      input(name, { required: true, readonly: Boolean(row), value: row?.[name] }),
    );
  ask(view, {
    title: `${title} in vhost ${view.vhost}`,
    verb: "Save",
    fields: [
      subjects.map(subject),
      h("p.muted", {}, `${explanation} .* allows all, and an empty one nothing.`),
      rights.map((right) => field(capital(right), input(right, { value: row?.[right] ?? ".*" }))),
    ],
    async submit({ user, ...body }) {
      const names = [kind, view.vhost, user];
      const present = row ? [] : [(await find(names)) ?? []].flat();
      if (present.some((each) => each.exchange === body.exchange)) {
        throw new Error(`User ${user} has such permissions already. Edit those.`);
      }
      await send("PUT", names, body);
      return `The permissions of ${user} are in force.`;
    },
  });
}

export function permissionsCard(view, kind) {
  const { title, subjects, rights, consequence } = KINDS[kind];
  const namesOf = (row) => subjects.map((name) => row[name]);
  const remove = (row) => {
    const what = `the ${title.toLowerCase()} of ${namesOf(row).join(" on ")} in vhost ${view.vhost}`;
    askToRemove(view, what, [kind, view.vhost, ...namesOf(row)], consequence);
  };
  const columns = [
    ...subjects.map((name) => ({ title: capital(name), cell: (row) => nameText(row[name]) })),
    ...rights.map((right) => ({
      title: capital(right),
      cell: (row) => (row[right] ? h("code", {}, row[right]) : muted("nothing")),
    })),
    {
      title: "",
      cell: (row) =>
        actions(
          button("Edit", () => edit(view, kind, row)),
          button("Remove", () => remove(row), "wary"),
        ),
    },
  ];
  const load = () => get(["vhosts", view.vhost, kind]);
  const keyOf = (row) => JSON.stringify(namesOf(row));
  return card(
    title,
    liveTable(view, load, columns, `Nobody has any in vhost ${view.vhost}.`, { keyOf }),
    actions(
      muted(`in vhost ${view.vhost}`),
      button("Grant", () => edit(view, kind)),
    ),
  );
}
