// What an operator can do to a topic's subscriptions.

import { create, send } from "./api.js";
import { ask, checkbox, field, input, wholeInput, wholeNumber } from "./dialogs.js";
import { h } from "./dom.js";
import * as format from "./format.js";
import { actions, button } from "./widgets.js";

const WORDS = ["first", "last", "next"];
const PLACES = `a number, first, last, next, or a time in ${format.ZONE} such as 2030-01-31 09:30`;

const pathOf = (view, topic, name) => ["topics", view.vhost, topic, "subscriptions", name];
const explained = (text) => h("p.muted", {}, text);
const placeField = () =>
  field("Position", input("place", { value: "first", required: true }), `Give ${PLACES}.`);

/** What the API takes for a typed place, and how that was understood. */
function placeOf(typed) {
  // The list of messages shows a position after a number sign.
  const text = typed.trim().replace(/^#/, "");
  if (WORDS.includes(text)) return [{ position: text }, `the ${text} message`];
  if (/^[0-9]+$/.test(text)) return [{ position: BigInt(text) }, `position ${text}`];
  const ms = format.parseTime(text);
  if (Number.isNaN(ms)) throw new Error(`The position must be ${PLACES}.`);
  return [{ time_ms: ms }, format.fullTime(ms)];
}

export function subscribe(view, topic) {
  ask(view, {
    title: `Subscribe to ${topic}`,
    verb: "Subscribe",
    fields: [
      explained("A subscription keeps messages until its consumers acknowledge them."),
      field("Name", input("name", { required: true })),
      placeField(),
    ],
    async submit({ name, place }) {
      const [body, shown] = placeOf(place);
      await create("subscription", pathOf(view, topic, name), body);
      return `Subscription ${name} starts at ${shown}.`;
    },
  });
}

function seek(view, what, names) {
  ask(view, {
    title: `Move ${what}`,
    verb: "Seek",
    danger: true,
    fields: [
      explained(
        "Delivery goes on from there. All before it counts as acknowledged, " +
          "and is lost unless the queue or another subscription keeps it.",
      ),
      placeField(),
    ],
    async submit({ place }) {
      const [body, shown] = placeOf(place);
      await send("POST", [...names, "seek"], body);
      return `Moved to ${shown}.`;
    },
  });
}

function skip(view, what, names, { ready }) {
  ask(view, {
    title: `Skip messages in ${what}`,
    verb: "Skip",
    danger: true,
    fields: [
      explained(
        `The next of its ${format.counted(ready, "ready message")} are acknowledged unseen.`,
      ),
      field("How many", wholeInput("count", { value: 1, required: true }), "A number, or all."),
    ],
    async submit({ count }) {
      const body = { count: count.trim() === "all" ? "all" : wholeNumber(count, "The count") };
      const { skipped } = await send("POST", [...names, "skip"], body);
      return `${format.counted(skipped, "message")} skipped.`;
    },
  });
}

function fateOfBacklog(topic, subscription) {
  const backlog = format.counted(subscription.ready + subscription.unacknowledged, "message");
  const isLast = topic.subscriptions.filter((each) => each.durable).length === 1;
  if (topic.type === "stream" || isLast) return `Its backlog of ${backlog} stays in the queue.`;
  return `Its backlog of ${backlog} is lost, except for what retention or another subscription keeps.`;
}

function remove(view, what, names, topic, subscription) {
  const returns = subscription.name === "default" && topic.type !== "stream";
  ask(view, {
    title: `Remove ${what}?`,
    verb: "Remove",
    danger: true,
    fields: [
      explained(fateOfBacklog(topic, subscription)),
      returns && explained("The next consumer that names no subscription creates it again."),
      checkbox("force", `Even if it has consumers (now ${format.count(subscription.consumers)})`),
    ],
    async submit({ force }) {
      await send("DELETE", names, undefined, { force: force && true });
      return `Removed ${what}.`;
    },
  });
}

export function subscriptionActions(view, topic, subscription) {
  const names = pathOf(view, topic.name, subscription.name);
  const what = `subscription ${subscription.name} of ${topic.name}`;
  return (
    view.may("read") &&
    actions(
      button("Seek", () => seek(view, what, names)),
      button("Skip", () => skip(view, what, names, subscription)),
      button("Remove", () => remove(view, what, names, topic, subscription), "wary"),
    )
  );
}
