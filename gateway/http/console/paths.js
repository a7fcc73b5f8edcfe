// A message's way through exchanges and bindings.

import { exchangeName } from "./api.js";
import { h } from "./dom.js";
import { badge, chips, muted, nameLink, table } from "./widgets.js";

export function subjectLink(view, kind, name) {
  if (kind === "queue") return nameLink(view.link("topic", { name }), name);
  if (kind !== "exchange") return name;
  return nameLink(view.link("exchange", { name: exchangeName(name) }), exchangeName(name));
}

const condition = (hop) =>
  hop.alternate
    ? muted("as its alternate")
    : [h("code", {}, hop.routing_key), " ", chips(hop.arguments)];

export function hopsTable(view, hops) {
  const columns = [
    { title: "From", cell: (hop) => subjectLink(view, "exchange", hop.source) },
    { title: "Binding", cell: condition },
    { title: "To", cell: (hop) => subjectLink(view, hop.destination_type, hop.destination) },
    { title: "Match", cell: (hop) => (hop.matched ? badge("matched") : hop.why) },
  ];
  return hops.length > 0 && table(columns, hops);
}
