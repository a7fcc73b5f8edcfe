import { get } from "../api.js";
import { h, patch } from "../dom.js";
import { eventColumns } from "../events.js";
import * as format from "../format.js";
import {
  actions,
  card,
  heading,
  muted,
  Pages,
  searchBox,
  select,
  table,
  tile,
} from "../widgets.js";

const PAGE_SIZE = 50;
const COUNTED = ["unroutable", "refused", "rejected", "expired", "overflowed", "dead-lettered"];
const FATES = [...COUNTED, "dropped", "duplicate", "purged", "cancelled", "deleted"];

export function why(view) {
  const [figures, notices, body] = [h("div.tiles"), h("div"), h("div")];
  view.poll(
    () => get(["rejections", "totals"], { vhost: view.vhost }),
    (answer) => {
      const total = (fate) => tile(format.capital(fate), format.count(answer.totals[fate] ?? 0));
      patch(figures, COUNTED.map(total));
      patch(
        notices,
        answer.notices.map((text) => h("p.muted", {}, format.withLocalTimes(text))),
      );
    },
  );
  const pages = new Pages(() => refresh());
  const load = () => {
    const { vhost, message_id, text, queue, fate } = view.parameters;
    const paging = { before: pages.start, limit: PAGE_SIZE + 1 };
    return get(["why"], { vhost, message_id, text, queue, fate, ...paging });
  };
  const refresh = view.poll(load, (events) => {
    const shown = events.slice(0, PAGE_SIZE);
    const steps = pages.steps(events.length > PAGE_SIZE && shown.at(-1).id);
    patch(
      body,
      table(eventColumns(view), shown, "No such failure is remembered."),
      h("footer", {}, muted("The newest come first."), steps),
    );
  });
  const changer = (name) => (value) => {
    view.set({ [name]: value, message_id: null });
    pages.rewind();
  };
  const onchange = ({ target }) => changer("fate")(target.value);
  const { text, message_id: id, queue, fate } = view.parameters;
  const filters = actions(
    searchBox("Id, key, name or cause", text ?? id, changer("text")),
    searchBox("Queue", queue, changer("queue")),
    select({ "aria-label": "Fate", onchange }, [["", "Any fate"], ...FATES], fate),
  );
  return [
    heading("Rejections", "Why a message did not arrive, and why a queue or an exchange went."),
    figures,
    notices,
    card("Recent events", body, filters),
  ];
}
