// Every page, by its name in the address. Those with a label are in the menu, in this order.
// A page needs one of its `tags`, and its `right` on some name.

import { bridges } from "./pages/bridges.js";
import { connections } from "./pages/connections.js";
import { definitions } from "./pages/definitions.js";
import { delayed } from "./pages/delayed.js";
import { exchange, exchanges } from "./pages/exchanges.js";
import { jobs } from "./pages/jobs.js";
import { mqtt } from "./pages/mqtt.js";
import { overview } from "./pages/overview.js";
import { policies } from "./pages/policies.js";
import { publish } from "./pages/publish.js";
import { routing } from "./pages/routing.js";
import { topic } from "./pages/topic.js";
import { topics } from "./pages/topics.js";
import { trace } from "./pages/trace.js";
import { users } from "./pages/users.js";
import { vhosts } from "./pages/vhosts.js";
import { why } from "./pages/why.js";

const ADMINISTRATOR = { tags: ["administrator"] };

const page = (draw, label, icon, needs) => [draw.name, { draw, label, icon, ...needs }];
const under = (draw, list) => [draw.name, { draw, under: list }];

export const PAGES = new Map([
  page(overview, "Overview", "M2 11h3l2.5-7 4 12 2.5-7h4"),
  page(topics, "Queues", "M3 5h14M3 10h14M3 15h9"),
  under(topic, "topics"),
  page(exchanges, "Exchanges", "M3 7h13l-3-3M17 13H4l3 3"),
  under(exchange, "exchanges"),
  page(routing, "Routing", "M2 10h16M6 10c4 0 3-6 7-6h5M6 10c4 0 3 6 7 6h5"),
  page(publish, "Publish", "M17 3 3 9l6 2 2 6zM17 3l-8 8", { right: "write" }),
  page(delayed, "Delayed", "M10 3a7 7 0 1 0 .01 0M10 6v4l3 2", { right: "read" }),
  page(trace, "Trace", "M8.5 3a5.5 5.5 0 1 0 .01 0M12.5 12.5 17 17"),
  page(why, "Rejections", "M10 3 2 17h16zM10 9v3M10 14.5v.1"),
  page(connections, "Connections", "M7 2v4M13 2v4M5 6h10v3a5 5 0 0 1-10 0zM10 14v4"),
  page(mqtt, "MQTT", "M4 4a12 12 0 0 1 12 12M4 10a6 6 0 0 1 6 6M4 16h.1"),
  page(bridges, "Bridges", "M2 15h16M4 15V6M16 15V6M4 7c3 6 9 6 12 0", {
    tags: ["monitoring", "policymaker"],
  }),
  page(policies, "Policies", "M3 6h14M3 14h14M7 3.5v5M13 11.5v5"),
  page(users, "Users", "M10 3a3.2 3.2 0 1 0 .01 0M3.5 17a6.5 5 0 0 1 13 0", ADMINISTRATOR),
  page(vhosts, "Vhosts", "M3 3h14v6H3zM3 11h14v6H3zM6 6h.1M6 14h.1", ADMINISTRATOR),
  page(definitions, "Definitions", "M5 2h7l4 4v12H5zM8 10h5M8 14h5", ADMINISTRATOR),
  page(jobs, "Jobs", "M16.5 7A7 7 0 1 0 17 11M17 3v4h-4", { tags: ["monitoring"] }),
]);
