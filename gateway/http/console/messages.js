// Showing messages, and reading a topic's without consuming them.

import { exchangeName, get } from "./api.js";
import { h, patch } from "./dom.js";
import * as format from "./format.js";
import {
  actions,
  card,
  empty,
  facts,
  muted,
  nameText,
  Pages,
  searchBox,
  select,
} from "./widgets.js";

const PAGE_SIZE = 20;
const BYTES_SHOWN = 50_000;

const FILTERS = {
  message_id: "Message id",
  correlation_id: "Correlation id",
  routing_key: "Routing key",
  header: "Header, as name=value",
};

const isBinary = (message) =>
  message.payload_encoding === "base64" || /[\0-\x08\x0e-\x1a]/.test(message.payload);

const bytesOf = ({ payload, payload_encoding: encoding }) =>
  encoding === "base64"
    ? Uint8Array.from(atob(payload), (character) => character.charCodeAt(0))
    : new TextEncoder().encode(payload);

export function preview(message) {
  if (isBinary(message)) return muted("binary");
  return h("code.preview", {}, format.shorten(message.payload, 160));
}

/** Controls that pick messages out. `changed` gets the API's parameters, all but one null. */
export function filterControls(parameters, changed) {
  const names = Object.keys(FILTERS);
  const chosen = names.find((name) => parameters[name]);
  const tell = () => {
    const valueOf = (name) => (name === by.value && box.value) || null;
    changed(Object.fromEntries(names.map((name) => [name, valueOf(name)])));
  };
  const by = select({ "aria-label": "Find by", onchange: tell }, Object.entries(FILTERS), chosen);
  const box = searchBox("Value to find", parameters[chosen], tell);
  return [by, box];
}

export const filterOf = (parameters) =>
  Object.fromEntries(Object.entries(parameters).filter(([name, value]) => FILTERS[name] && value));

function details(message) {
  const { headers = {}, ...properties } = message.properties;
  const values = [
    ["exchange", exchangeName(message.exchange)],
    ...Object.entries(properties),
    ...Object.entries(headers).map(([name, value]) => [`header ${name}`, value]),
  ];
  const cut = message.payload_bytes > BYTES_SHOWN;
  const summary = [
    muted(`#${message.position}`),
    muted(format.time(message.time_ms)),
    nameText(message.routing_key),
    preview(message),
    muted(format.bytes(message.payload_bytes)),
  ];
  return h(
    "details.message",
    { "data-key": message.position },
    h("summary", {}, summary),
    facts(Object.fromEntries(values.map(([name, value]) => [name, format.plain(value)]))),
    isBinary(message)
      ? h("pre.hex", {}, format.hexDump(bytesOf(message)))
      : h("pre", {}, message.payload),
    cut && h("p.muted", {}, `Only the first ${format.bytes(BYTES_SHOWN)} are shown.`),
  );
}

/** The card, and a function that tells it the topic's subscriptions. */
export function browser(view, topic) {
  const list = h("div");
  const pages = new Pages(() => {
    for (const message of list.querySelectorAll("details")) message.open = false;
    reload();
  });
  const source = select({ "aria-label": "Read from", onchange: () => pages.rewind() }, []);
  const filters = filterControls(view.parameters, (filter) => {
    view.set(filter);
    pages.rewind();
  });
  const load = () => {
    const query = { subscription: source.value, after: pages.start, ...filterOf(view.parameters) };
    const sizes = { count: PAGE_SIZE, truncate: BYTES_SHOWN };
    return get([...topic, "browse"], { ...query, ...sizes }).catch((error) => error);
  };
  const draw = (page) => {
    if (page instanceof Error) return patch(list, empty(page.message));
    const nothing = page.next
      ? `None among these ${format.count(page.examined)}. Next searches on.`
      : "No messages.";
    // A message that is being read stays until it is closed, even if it has been consumed.
    const listed = new Set(page.items.map((message) => String(message.position)));
    const open = [...list.querySelectorAll("details[open]")];
    const gone = open.filter((message) => !listed.has(message.dataset.key));
    for (const message of gone) message.classList.add("gone");
    return patch(
      list,
      gone,
      page.items.length ? page.items.map(details) : empty(nothing),
      h("footer", {}, muted("Browsing consumes nothing."), pages.steps(page.next)),
    );
  };
  const reload = view.poll(load, draw);
  const offer = (subscriptions) => {
    const chosen = source.value;
    const options = subscriptions
      .filter((each) => each.durable)
      .map(({ name }) => h("option", { value: name, "data-key": name }, `Ready for ${name}`));
    patch(source, h("option", { value: "" }, "All stored"), options);
    source.value = subscriptions.some(({ name }) => name === chosen) ? chosen : "";
  };
  return { element: card("Messages", list, actions(filters, source)), offer };
}
