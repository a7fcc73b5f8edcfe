import { get, send } from "../api.js";
import { ask, field, wholeInput, wholeNumber } from "../dialogs.js";
import { h, patch } from "../dom.js";
import * as format from "../format.js";
import { filterControls, filterOf, preview } from "../messages.js";
import { pulse } from "../pulse.js";
import {
  actions,
  button,
  card,
  empty,
  facts,
  heading,
  muted,
  nameText,
  Pages,
  table,
} from "../widgets.js";

const PAGE_SIZE = 50;

const titleOf = ({ id, properties }) => `message ${properties.message_id ?? id}`;

const described = (exchange, row) =>
  facts({
    Exchange: exchange,
    Key: row.routing_key,
    Due: format.fullTime(row.due_ms),
    Body: preview(row),
  });

function reschedule(view, exchange, names, row) {
  const seconds = wholeInput("seconds", { required: true });
  ask(view, {
    title: `Reschedule ${titleOf(row)}`,
    verb: "Reschedule",
    fields: [described(exchange, row), field("Seconds from now", seconds, "0 sends it at once.")],
    async submit(values) {
      const body = { delay_ms: wholeNumber(values.seconds, "The seconds") * 1000n };
      const { due_ms: due } = await send("PUT", [...names, row.id], body);
      return `It is due at ${format.fullTime(due)}.`;
    },
  });
}

function discard(view, exchange, names, row) {
  ask(view, {
    title: `Discard ${titleOf(row)}?`,
    verb: "Discard",
    danger: true,
    fields: described(exchange, row),
    submit: () => send("DELETE", [...names, row.id]).then(() => `Discarded ${titleOf(row)}.`),
  });
}

export function delayed(view) {
  const pages = new Pages(() => refresh());
  const filters = filterControls(view.parameters, (filter) => {
    view.set(filter);
    pages.rewind();
  });
  const onchange = ({ target }) => view.go("delayed", { exchange: target.value });
  const [body, chooser] = [
    h("div"),
    h("select", { "aria-label": "Exchange", onchange, hidden: true }),
  ];
  const load = async () => {
    const query = { type: "x-delayed-message", page: 1, page_size: 1000, columns: "name" };
    const all = (await get(["exchanges", view.vhost], query)).items.map((row) => row.name);
    const chosen = view.parameters.exchange ?? all[0];
    const names = ["exchanges", view.vhost, chosen, "delayed"];
    if (!chosen) return {};
    const paging = { after: pages.start, limit: PAGE_SIZE, truncate: 400 };
    const [page, rights] = await Promise.all([
      get(names, { ...paging, ...filterOf(view.parameters) }),
      get(["rights", view.vhost], { name: chosen }),
    ]);
    return { all, chosen, names, page, mayChange: rights.named.includes("configure") };
  };
  const draw = ({ all, chosen, names, page, mayChange }) => {
    chooser.hidden = !page;
    if (!page) return patch(body, empty("This vhost has no exchange of type x-delayed-message."));
    patch(
      chooser,
      all.map((name) => h("option", { value: name, selected: name === chosen }, name)),
    );
    const buttons = (row) =>
      mayChange &&
      actions(
        button("Reschedule", () => reschedule(view, chosen, names, row)),
        button("Discard", () => discard(view, chosen, names, row), "wary"),
      );
    const columns = [
      { title: "Due", cell: (row) => format.time(row.due_ms) },
      {
        title: "In",
        numeric: true,
        cell: (row) => format.duration(Math.max(row.due_ms - pulse.now(), 0)),
      },
      { title: "Key", cell: (row) => nameText(row.routing_key) },
      { title: "Message id", cell: (row) => row.properties.message_id },
      { title: "Body", cell: preview },
      { title: "", cell: buttons },
    ];
    const nothing = page.next ? "None so far. Next searches on." : "No such message is waiting.";
    const total = muted(`${format.counted(page.total_count, "message")} in all`);
    return patch(
      body,
      table(columns, page.items, nothing),
      h("footer", {}, total, pages.steps(page.next)),
    );
  };
  const refresh = view.poll(load, draw);
  return [
    heading("Delayed messages", "They wait in an exchange until they are due."),
    card("Soonest first", body, actions(filters, chooser)),
  ];
}
