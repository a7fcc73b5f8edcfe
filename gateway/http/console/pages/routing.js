// A picture of exchanges, bindings and queues. Messages flow from left to right.

import { find, get } from "../api.js";
import { h, patch, svg } from "../dom.js";
import * as format from "../format.js";
import { layOut } from "../layout.js";
import { card, empty, heading, muted, searchBox } from "../widgets.js";

const [BINDINGS_MAX, NODES_MAX, EXCHANGES_MAX] = [200, 60, 1000];
const [WIDTH, HEIGHT, PADDING] = [184, 48, 48];
const [LINES_MAX, LINE_HEIGHT, CHARACTERS_MAX, CHARACTER_WIDTH] = [5, 14, 28, 7];
// An edge that leads back meets its nodes this far below those that lead on.
const BACKWARD_OFFSET = 13;
const ALTERNATE = "if nothing matches";

function conditionOf({ routing_key: key, arguments: given }, type) {
  if (type === "fanout") return "";
  const { "x-match": mode = "all", ...headers } = given;
  const pairs = format.pairs(headers);
  if (type === "headers") return pairs.join(mode.startsWith("any") ? " or " : " and ");
  return [key || '""', ...pairs].join(" ");
}

/** Nodes and edges, with one edge for all the bindings between two nodes. */
function graphOf(links) {
  const [nodes, edges] = [new Map(), new Map()];
  const node = (kind, name) => {
    const id = `${kind} ${name}`;
    const shape = { width: WIDTH, height: HEIGHT, isEnd: kind === "queue" };
    if (!nodes.has(id)) nodes.set(id, { id, kind, name, ...shape });
    return nodes.get(id);
  };
  let drawn = 0;
  for (const link of links) {
    if (nodes.size >= NODES_MAX) break;
    const [from, to] = [
      node("exchange", link.source),
      node(link.destination_type, link.destination),
    ];
    const id = JSON.stringify([from.id, to.id, link.alternate]);
    if (!edges.has(id)) edges.set(id, { id, from, to, alternate: link.alternate, links: [] });
    edges.get(id).links.push(link);
    if (!link.alternate) drawn += 1;
  }
  return { nodes: [...nodes.values()], edges: [...edges.values()], drawn };
}

function labelOf({ from, links, alternate }) {
  const { type, arguments: given = {} } = from.facts ?? {};
  const routesAs = given["x-delayed-type"] ?? type;
  const all = alternate ? [ALTERNATE] : links.map((link) => conditionOf(link, routesAs));
  const texts = [...new Set(all)].filter(Boolean);
  const wrapped = texts.flatMap((text) =>
    text.length > CHARACTERS_MAX ? text.split(/ (?=and |or )/) : text,
  );
  const lines = wrapped.slice(0, LINES_MAX).map((text) => format.shorten(text, CHARACTERS_MAX));
  if (wrapped.length > LINES_MAX) lines[LINES_MAX - 1] = `${wrapped.length - LINES_MAX + 1} more`;
  const width = Math.max(0, ...lines.map((line) => line.length * CHARACTER_WIDTH + 12));
  return { title: texts.join("\n"), lines, width, height: lines.length * LINE_HEIGHT + 6 };
}

function bend(x1, y1, x2, y2) {
  const middle = (x1 + x2) / 2;
  return `C${middle},${y1} ${middle},${y2} ${x2},${y2}`;
}

/** The line of an edge, and the head of its arrow. */
function pathsOf({ way, from, to, backward }) {
  const yOf = (item) => item.y + (backward && item.kind ? BACKWARD_OFFSET : 0);
  const start = [way[0].x + WIDTH, yOf(way[0])];
  let [x, y] = start;
  let line = `M${x},${y}`;
  for (const item of way.slice(1)) {
    line += bend(x, y, item.x, yOf(item));
    [x, y] = [item.kind ? item.x : item.x + item.span, yOf(item)];
    line += `H${x}`;
  }
  if (from === to) line += `v-16H${way[1].x}${bend(way[1].x, y - 16, start[0], from.y - 8)}`;
  return [line, backward ? `M${start}l8,-4v8z` : `M${x},${y}l-8,-4v8z`];
}

function drawLabel({ lines, x, y, span, width, height }) {
  const [middle, top] = [x + span / 2, y - height / 2];
  return [
    svg("rect", { x: middle - width / 2, y: top, width, height, rx: 5 }),
    lines.map((line, index) =>
      svg("text", { x: middle, y: top + (index + 1) * LINE_HEIGHT }, line),
    ),
  ];
}

function drawEdge(edge, focus) {
  const { id, from, to, label, alternate } = edge;
  const [line, arrow] = pathsOf(edge);
  const faded = focus !== null && focus !== from.id && focus !== to.id;
  return svg(
    "g",
    { class: `edge${alternate ? " alternate" : ""}${faded ? " faded" : ""}`, "data-key": id },
    svg("title", {}, `${from.name} to ${to.name}\n${label.title}`),
    svg("path", { class: "way", d: line }),
    svg("path", { class: "arrow", d: arrow }),
    label.lines.length > 0 && drawLabel(label),
  );
}

function noteOf({ kind, facts }) {
  if (facts === null) return "does not exist";
  if (!facts || kind === "exchange") return facts?.type;
  if (facts.state !== "ACTIVE") return facts.state;
  return `${format.compact(facts.messages)} waiting · ${format.counted(facts.consumers, "consumer")}`;
}

function drawNode(view, node, setFocus) {
  const { id, kind, name, x, y, facts } = node;
  const troubled = facts === null || (facts?.state ?? "ACTIVE") !== "ACTIVE";
  const attributes = {
    class: `node ${kind}${troubled ? " troubled" : ""}`,
    href: view.link(kind === "queue" ? "topic" : "exchange", { name }),
    "data-key": id,
    onmouseenter: () => setFocus(id),
    onmouseleave: () => setFocus(null),
  };
  const rx = kind === "queue" ? 7 : HEIGHT / 2;
  return svg(
    "a",
    attributes,
    svg("title", {}, name),
    svg("rect", { x, y: y - HEIGHT / 2, width: WIDTH, height: HEIGHT, rx }),
    svg("text", { x: x + 18, y: y - 3 }, format.shorten(name, 21)),
    svg("text", { x: x + 18, y: y + 13, class: "note" }, noteOf(node)),
  );
}

/** The steps to alternate exchanges, in the shape of bindings. */
function alternatesOf(exchanges, policies) {
  const key = "alternate-exchange";
  return exchanges.flatMap(({ name, arguments: given, policy }) => {
    const destination =
      given[key] ?? policies.find((each) => each.name === policy)?.definition[key];
    const link = { source: name, destination, destination_type: "exchange", alternate: true };
    return destination ? [link] : [];
  });
}

async function load(view) {
  const { filter = "" } = view.parameters;
  const page = (subject, size, more) =>
    get([subject, view.vhost], { page: 1, page_size: size, ...more });
  const [bindings, queue, exchange, policies] = await Promise.all([
    page("bindings", BINDINGS_MAX, { implicit: false, name: filter }),
    page("topics", BINDINGS_MAX, { columns: "name,state,messages,consumers" }),
    page("exchanges", EXCHANGES_MAX, { columns: "name,type,arguments,policy" }),
    get(["policies", view.vhost]),
  ]);
  const sources = new Set(bindings.items.map((binding) => binding.source));
  const alternates = alternatesOf(exchange.items, policies).filter(
    ({ source, destination }) =>
      sources.has(source) ||
      `${source}\n${destination}`.toLowerCase().includes(filter.toLowerCase()),
  );
  const graph = graphOf([...alternates, ...bindings.items]);
  await Promise.all(
    graph.nodes.map(async (node) => {
      const listed = { queue, exchange }[node.kind].items.find((row) => row.name === node.name);
      const subject = node.kind === "queue" ? "topics" : "exchanges";
      node.facts = listed ?? (await find([subject, view.vhost, node.name]).catch(() => undefined));
    }),
  );
  for (const edge of graph.edges) edge.label = labelOf(edge);
  return { ...graph, total: bindings.filtered_count };
}

export function routing(view) {
  const [picture, summary] = [h("div.picture"), h("footer")];
  let graph;
  let focus = null;
  const setFocus = (id) => {
    focus = id;
    draw();
  };
  const draw = () => {
    const { nodes, edges, drawn, total } = graph;
    const shown =
      drawn < total
        ? `${drawn} of ${format.count(total)} bindings; filter to see others`
        : format.counted(total, "binding");
    patch(
      summary,
      muted(`${shown}. The default exchange reaches every queue by its name, and is left out.`),
    );
    if (!nodes.length) return patch(picture, empty("No such bindings."));
    graph.size ??= layOut(nodes, edges, picture.clientWidth - PADDING);
    const parts = [
      edges.map((edge) => drawEdge(edge, focus)),
      nodes.map((node) => drawNode(view, node, setFocus)),
    ];
    return patch(picture, svg("svg", graph.size, parts));
  };
  const refresh = view.poll(
    () => load(view),
    (loaded) => {
      graph = loaded;
      draw();
    },
  );
  const filter = searchBox("Filter by name or key", view.parameters.filter, (text) => {
    view.set({ filter: text });
    refresh();
  });
  return [
    heading("Routing", "From exchanges, along bindings, to queues."),
    card("Bindings", [picture, summary], filter),
  ];
}
