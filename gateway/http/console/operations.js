// What an operator can do to a topic.

import { get, send, session } from "./api.js";
import {
  act,
  affectedTable,
  ask,
  askToDelete,
  checkbox,
  field,
  input,
  jsonInput,
  jsonObject,
  jsonText,
  toast,
  wholeInput,
  wholeNumber,
} from "./dialogs.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { filterOf } from "./messages.js";
import { actions, button } from "./widgets.js";

const REPLICATOR_PREFIX = "replicator:";

export class Operations {
  constructor(view, name) {
    this.view = view;
    this.name = name;
    this.topic = ["topics", view.vhost, name];
    this.queue = ["queues", view.vhost, name];
  }

  onTopic(row) {
    const isQueue = ["classic", "quorum"].includes(row.type);
    const { view } = this;
    const admin = session.has("administrator");
    // Only an administrator may touch another connection's exclusive queue.
    const may = (right) => view.may(right) && (admin || !row.exclusive);
    const operates = admin || may("configure");
    const publish = h("a.button", { href: view.link("publish", { key: this.name }) }, "Publish");
    const whileActive = [
      view.mayAny("write") && publish,
      isQueue && may("read") && view.mayAny("write") && button("Replay", () => this.replay()),
      isQueue && may("read") && button("Purge", () => this.purge()),
      !isQueue && operates && button("Compact", () => this.compact()),
      operates && button("Unload", () => this.unload()),
      admin && button("Transfer", () => this.transfer()),
      operates && button("Fence", () => this.fence()),
    ];
    return actions(
      row.state === "ACTIVE" && whileActive,
      row.state === "FENCED" && operates && button("Unfence", () => this.unfence(), "primary"),
      may("configure") && button("Delete", () => this.delete(), "wary"),
    );
  }

  policyButton() {
    const may =
      session.has("administrator") || (session.has("policymaker") && this.view.may("configure"));
    return may && button("Edit policy", () => this.editPolicy());
  }

  #ask(verb, subject, explanation, fields, submit, danger) {
    const explained = [h("p.muted", {}, explanation), fields];
    ask(this.view, { title: `${verb} ${subject}`, verb, fields: explained, submit, danger });
  }

  #post(step, body) {
    return send("POST", [...this.topic, step], body);
  }

  fence() {
    const text =
      "Publishes are rejected as unavailable, and jobs skip it, until you lift the fence.";
    this.#ask(
      "Fence",
      this.name,
      text,
      field("Reason", input("reason")),
      async (body) => {
        await this.#post("fence", body);
        return "Fenced.";
      },
      true,
    );
  }

  unfence() {
    act(this.view, () => this.#post("unfence").then(() => "The fence is lifted."));
  }

  unload() {
    const seconds = input("seconds", { type: "number", min: 0, value: 0 });
    const fields = field("Seconds to wait for acknowledgements", seconds);
    this.#ask(
      "Unload",
      this.name,
      "It closes, and opens under a new epoch.",
      fields,
      async (values) => {
        await this.#post("unload", { drain_seconds: Number(values.seconds) });
        return "It is closing.";
      },
    );
  }

  transfer() {
    const fields = field(
      "To store",
      input("to"),
      "Leave it empty for the one with the fewest bundles.",
    );
    const text = "It moves to another store, with the other queues of its bundle.";
    this.#ask("Transfer", this.name, text, fields, async (body) => {
      return `It is moving to ${(await this.#post("transfer", body)).to}.`;
    });
  }

  compact() {
    this.#ask(
      "Compact",
      this.name,
      "Compaction keeps the newest message of each key.",
      null,
      async () => {
        await this.#post("compact");
        return "Compacted.";
      },
    );
  }

  async purge() {
    const stats = await get([...this.topic, "stats"]).catch((error) => toast(error.message, "bad"));
    if (!stats) return;
    const affected = stats.subscriptions
      .filter(({ name, durable }) => durable && !name.startsWith(REPLICATOR_PREFIX))
      .map(({ name, ready, consumers }) => {
        return { kind: "subscription", name, messages: ready, consumers, effect: "loses them" };
      });
    const ready = format.counted(stats.messages_ready, "ready message");
    const text = `This discards ${ready} for good. Those that consumers hold stay.`;
    const submit = () =>
      send("DELETE", [...this.queue, "contents"]).then(() => `Purged ${this.name}.`);
    this.#ask("Purge", this.name, text, affectedTable(affected), submit, true);
  }

  replay() {
    const filter = filterOf(this.view.parameters);
    const fields = [
      format.pairs(filter).map((pair) => h("p", {}, `Only those with ${pair}, as in the list.`)),
      field("How many", wholeInput("count", { placeholder: "all" })),
      field("To queue", input("to", { placeholder: "the one in which each died" })),
    ];
    this.#ask(
      "Replay",
      this.name,
      "Dead letters go back, to be tried again.",
      fields,
      async ({ count, to }) => {
        const most = count ? wholeNumber(count, "The count") : null;
        const body = { ...filter, count: most, to: to || null };
        const { replayed, kept } = await send("POST", [...this.queue, "replay"], body);
        for (const [why, many] of Object.entries(kept))
          toast(`${format.count(many)} stayed: ${why}`, "warn");
        return `${format.counted(replayed, "message")} replayed.`;
      },
    );
  }

  delete() {
    askToDelete(this.view, `queue ${this.name}`, this.topic, {
      fields: checkbox("force", "Even if it is in use"),
      afterwards: () => this.view.go("topics"),
    });
  }

  async editPolicy() {
    const names = [...this.topic, "policy"];
    const own = await get(names).catch((error) => toast(error.message, "bad"));
    if (!own) return;
    const fields = field("Policy", jsonInput("policy", '{"message-ttl": 60000}', jsonText(own)));
    const text = "It overrides the queue's arguments and any policy that matches its name.";
    this.#ask("Save", `the policy of ${this.name}`, text, fields, async ({ policy }) => {
      await send("PUT", names, jsonObject(policy, "The policy"));
      return "The policy is in force.";
    });
  }
}
