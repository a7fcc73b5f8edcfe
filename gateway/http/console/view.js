// One visit to a page: its parameters, and the polls that end with it.

import { find, search } from "./api.js";
import { h, patch } from "./dom.js";

const PAUSE_MS = 2000;
// A poll rests this many times as long as it took, so a costly one takes little of the broker.
const REST = 8;

export class View {
  #polls = [];
  #problems = new Map();
  #ended = false;
  #rights = { named: [], any: [] };
  problems = h("div");

  constructor(page, parameters) {
    this.page = page;
    this.parameters = parameters;
    this.vhost = parameters.vhost;
  }

  /** Learns what the user may do in the vhost, and to the page's subject. */
  async loadRights() {
    const { name } = this.parameters;
    this.#rights = (await find(["rights", this.vhost], { name })) ?? this.#rights;
  }

  /** Whether the user may "configure", "write" or "read" the page's subject. */
  may(right) {
    return this.#rights.named.includes(right);
  }

  mayAny(right) {
    return this.#rights.any.includes(right);
  }

  link(page, parameters = {}) {
    return `#/${page}${search({ vhost: this.vhost, ...parameters })}`;
  }

  go(page, parameters) {
    location.hash = this.link(page, parameters);
  }

  /** Changes parameters in the address bar too, so that a reload or a copied link keeps them. */
  set(changes) {
    Object.assign(this.parameters, changes);
    if (!this.#ended) history.replaceState(null, "", this.link(this.page, this.parameters));
  }

  /**
   * Draws what `load` gives, now and then again and again; with `once`, only when asked.
   * Returns the function that asks. Of overlapping loads, only the latest is drawn.
   */
  poll(load, draw, { pause = () => PAUSE_MS, once = false } = {}) {
    let timer;
    let latest = 0;
    const run = async () => {
      clearTimeout(timer);
      if (this.#ended) return;
      const [mine, begun] = [++latest, performance.now()];
      const [loaded] = await Promise.allSettled([load()]);
      if (mine !== latest || this.#ended) return;
      const failed = loaded.status === "rejected";
      const rest = failed ? 0 : REST * (performance.now() - begun);
      if (!once) timer = setTimeout(whenVisible, Math.max(pause(), rest));
      this.#report(run, loaded.reason?.message);
      if (!failed) draw(loaded.value);
    };
    const whenVisible = () => {
      if (document.hidden && !this.#ended) timer = setTimeout(whenVisible, PAUSE_MS);
      else run();
    };
    this.#polls.push(run);
    run();
    return run;
  }

  refresh() {
    for (const run of this.#polls) run();
  }

  end() {
    this.#ended = true;
  }

  #report(poll, problem) {
    this.#problems.set(poll, problem);
    const texts = [...new Set(this.#problems.values())].filter(Boolean);
    patch(
      this.problems,
      texts.map((text) => h("p.notice.bad", { role: "alert" }, text)),
    );
  }
}
