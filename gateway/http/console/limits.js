// The limits of vhosts and of users.

import { get, send } from "./api.js";
import { ask, askToRemove, field, input, wholeInput, wholeNumber } from "./dialogs.js";
import * as format from "./format.js";
import { actions, button, card, liveTable, nameText, select } from "./widgets.js";

const NAMES = {
  vhost: ["max-connections", "max-queues", "max-stored-bytes", "max-publish-rate"],
  user: ["max-connections", "max-channels"],
};

function edit(view, kind, row) {
  const owner = input("owner", { required: true, value: kind === "vhost" && view.vhost });
  ask(view, {
    title: row ? `Change ${row.limit} of ${kind} ${row.owner}` : `Set a limit of a ${kind}`,
    verb: "Save",
    fields: [
      !row && field(format.capital(kind), owner),
      !row && field("Limit", select({ name: "limit" }, NAMES[kind])),
      field("Value", wholeInput("value", { required: true, value: row?.value })),
    ],
    async submit(values) {
      const given = { ...row, ...values };
      const body = { value: wholeNumber(given.value, "The value") };
      await send("PUT", [`${kind}-limits`, given.owner, given.limit], body);
      return `${given.limit} of ${given.owner} is now ${format.count(body.value)}.`;
    },
  });
}

/** `kind` is "vhost" or "user". */
export function limitsCard(view, kind) {
  const load = async () =>
    (await get([`${kind}-limits`])).flatMap((row) =>
      Object.entries(row.value).map(([limit, value]) => ({ owner: row[kind], limit, value })),
    );
  const remove = ({ owner, limit }) => {
    const names = [`${kind}-limits`, owner, limit];
    askToRemove(view, `${limit} of ${kind} ${owner}`, names, "Its other limits stay.");
  };
  const columns = [
    { title: format.capital(kind), cell: (row) => nameText(row.owner) },
    { title: "Limit", cell: (row) => row.limit },
    { title: "Value", numeric: true, cell: (row) => format.count(row.value) },
    {
      title: "",
      cell: (row) =>
        actions(
          button("Edit", () => edit(view, kind, row)),
          button("Remove", () => remove(row), "wary"),
        ),
    },
  ];
  const keyOf = (row) => `${row.limit} ${row.owner}`;
  return card(
    "Limits",
    liveTable(view, load, columns, `No ${kind} has a limit.`, { keyOf }),
    button("Set a limit", () => edit(view, kind)),
  );
}
