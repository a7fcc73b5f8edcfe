import { exchangeName, get, send } from "../api.js";
import { checkbox, field, form, input, jsonInput, jsonObject, submitButton } from "../dialogs.js";
import { h, patch } from "../dom.js";
import { hopsTable, subjectLink } from "../paths.js";
import { card, heading, notice } from "../widgets.js";

const DRY_RUN = "Try the route";

const listed = (view, kind, names) =>
  names.map((name, index) => [index > 0 && ", ", subjectLink(view, kind, name)]);

const takers = (view, { queues, delayed_by: delayers = [] }, took, delays) => [
  queues.length > 0 && [` ${took} `, listed(view, "queue", queues), "."],
  delayers.length > 0 && [` ${delays} `, listed(view, "exchange", delayers), "."],
];

function routeOf(view, answer) {
  const way = answer.routed
    ? takers(view, answer, "It would reach", "It would be delayed by")
    : " It would be unroutable.";
  return [
    notice(answer.routed ? "good" : "warn", "Nothing was published.", way),
    hopsTable(view, answer.path),
    answer.notices.map((text) => h("p.muted", {}, text)),
  ];
}

function outcomeOf(view, answer) {
  const { message_id: id, routed, duplicate, rejections = [] } = answer;
  const trace = h("a", { href: view.link("trace", { message_id: id }) }, "Trace it");
  const told = (tone, ...text) => notice(tone, `Message ${id} `, text, " ", trace);
  const taken = takers(view, answer, "It was taken by", "It is delayed by");
  if (rejections.length) {
    const refusals = rejections.map(({ queue, reason }, index) => [
      index > 0 && ", ",
      subjectLink(view, "queue", queue),
      reason === "maxlen" ? " (full)" : ` (${reason})`,
    ]);
    const warning = answer.queues.length > 0 && " Sending it again would duplicate it there.";
    return told("bad", "was refused by ", refusals, ".", taken, warning);
  }
  if (!routed) return told("warn", "was unroutable: no binding matches it.");
  if (duplicate) return told("warn", "is a duplicate, which a deduplicating queue has dropped.");
  return told("good", "was accepted.", taken);
}

/** A queue's refusal is an answer too, since others may have taken the message. */
function refusalOf(error) {
  if (!error.answer?.rejections) throw error;
  return error.answer;
}

export function publish(view) {
  const [known, outcome] = [h("datalist", { id: "exchanges" }), h("div.page")];
  view.poll(
    () => get(["exchanges", view.vhost], { page: 1, page_size: 200, columns: "name" }),
    ({ items }) =>
      patch(
        known,
        items.map(({ name }) => h("option", { value: exchangeName(name) })),
      ),
    { once: true },
  );
  const fields = [
    h(
      "div.halves",
      {},
      field(
        "Exchange",
        input("exchange", {
          list: "exchanges",
          value: view.parameters.exchange,
          placeholder: "amq.default",
        }),
      ),
      field(
        "Routing key",
        input("key", {
          value: view.parameters.key,
          placeholder: "with amq.default, a queue's name",
        }),
      ),
    ),
    field("Body", h("textarea", { name: "payload", rows: 7, spellcheck: "false" })),
    field("Headers", jsonInput("headers", '{"x-delay": 5000}')),
    h(
      "div.halves",
      {},
      field("Message id", input("id", { placeholder: "made up, so that you can trace it" })),
      field("Content type", input("type", { placeholder: "application/json" })),
    ),
    checkbox("persistent", "Persistent", true),
    known,
    outcome,
  ];
  const submit = async ({ exchange, key, payload, headers, id, type, persistent }, pressed) => {
    patch(outcome);
    const properties = {
      message_id: id || null,
      content_type: type || null,
      headers: jsonObject(headers, "Headers"),
      delivery_mode: persistent ? 2 : 1,
    };
    const names = ["exchanges", view.vhost, exchangeName(exchange)];
    const body = { routing_key: key, payload, properties };
    if (pressed === DRY_RUN) {
      patch(outcome, routeOf(view, await send("POST", [...names, "dry-run"], body)));
    } else {
      const sent = send("POST", [...names, "publish"], body, { explain: true });
      patch(outcome, outcomeOf(view, await sent.catch(refusalOf)));
    }
  };
  const buttons = [submitButton("Publish"), submitButton(DRY_RUN, "plain")];
  return [
    heading("Publish", "Send a test message, or only see where it would go."),
    card("Message", form(fields, buttons, submit)),
  ];
}
