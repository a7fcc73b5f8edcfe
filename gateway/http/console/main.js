// The login, the frame around the pages, and the choice of page by the address's fragment.

import { get, session } from "./api.js";
import { field, form, input, submitButton } from "./dialogs.js";
import { h, patch, svg } from "./dom.js";
import * as format from "./format.js";
import * as json from "./json.js";
import { PAGES } from "./pages.js";
import { pulse } from "./pulse.js";
import { View } from "./view.js";
import { actions, button, notice, select } from "./widgets.js";

const THEME = "keepwhile-theme";

const app = document.getElementById("app");
const brand = () => h("div.brand", {}, h("img", { src: "icon.svg", alt: "" }), "Keepwhile");

function switchTheme() {
  const root = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? preferred) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function showLogin(problem) {
  const fields = [
    field("User", input("user", { required: true, autofocus: true, autocomplete: "username" })),
    field("Password", input("password", { type: "password", autocomplete: "current-password" })),
  ];
  const login = form(fields, submitButton("Log in"), ({ user, password }) => {
    session.remember(user, password);
    return enter();
  });
  app.replaceChildren(
    h("div.login", {}, brand(), problem && h("p.notice.bad", {}, problem), login),
  );
}

const isAllowed = (view, { tags, right }) =>
  (!tags || tags.some(session.has)) && (!right || view.mayAny(right));

function menu(view) {
  const current = PAGES.get(view.page).under ?? view.page;
  const offered = [...PAGES].filter(([, page]) => page.label && isAllowed(view, page));
  return offered.map(([name, { label, icon }]) =>
    h(
      "a",
      { href: view.link(name), "data-key": name, "aria-current": name === current && "page" },
      svg("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: icon })),
      label,
    ),
  );
}

function showFrame(vhosts) {
  const [links, chooser, alarms, content] = [h("nav"), h("div"), h("div"), h("div.page")];
  let view;
  const offerVhosts = () => {
    const page = PAGES.get(view.page).under ?? view.page;
    const onchange = ({ target }) => view.go(page, { vhost: target.value });
    const choice = select({ onchange }, [...new Set([...vhosts, view.vhost])], view.vhost);
    patch(chooser, field("Virtual host", choice));
  };
  const route = async () => {
    const [, name, query] = location.hash.match(/^#\/([a-z]*)\??(.*)$/) ?? [];
    const page = PAGES.has(name) ? name : "overview";
    const vhost = view?.vhost ?? (vhosts.includes("/") ? "/" : (vhosts[0] ?? "/"));
    view?.end();
    pulse.listener = null;
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    view = new View(page, { vhost, ...Object.fromEntries(new URLSearchParams(query)) });
    const { draw, label } = PAGES.get(page);
    document.title = `${label ?? view.parameters.name} · Keepwhile`;
    chooser.replaceChildren();
    offerVhosts();
    content.replaceChildren();
    const visit = view;
    const problem = await visit.loadRights().catch((error) => error.message);
    if (visit !== view) return;
    patch(links, menu(view));
    const parts = isAllowed(view, PAGES.get(page))
      ? draw(view)
      : [notice("warn", "Your permissions do not reach this page.")];
    content.replaceChildren(
      ...[problem && notice("bad", problem), view.problems, ...parts].filter(Boolean),
    );
    pulse.listener?.();
    scrollTo(0, 0);
  };
  const frame = new View("", {});
  const account = h(
    "div.account",
    {},
    h("span.name", { title: "You" }, session.user.name),
    h("small", {}, `Times are in ${format.ZONE}.`),
    actions(button("Theme", switchTheme), button("Log out", session.end)),
  );
  app.replaceChildren(
    h("aside", {}, brand(), chooser, links, account),
    h("main", {}, frame.problems, alarms, content),
  );
  addEventListener("hashchange", route);
  route();
  const beat = (overview) => {
    pulse.beat(overview);
    patch(
      alarms,
      overview.alarms.map((alarm) => h("p.notice.bad", {}, `Publishers are blocked: ${alarm}`)),
    );
  };
  frame.poll(() => get(["overview"]), beat, {
    pause: () => (view.page === "overview" ? 1000 : 3000),
  });
  frame.poll(
    () => get(["vhosts"], { columns: "name" }),
    (rows) => {
      vhosts = rows.map((row) => row.name);
      offerVhosts();
    },
    { pause: () => 10_000 },
  );
}

async function enter() {
  try {
    const user = await get(["whoami"]);
    const [vhosts, first] = await Promise.all([
      get(["vhosts"], { columns: "name" }),
      get(["overview"]),
    ]);
    session.user = user;
    pulse.beat(first);
    showFrame(vhosts.map((vhost) => vhost.name));
  } catch (error) {
    if (error.status === 401) session.forget();
    throw error;
  }
}

if (localStorage.getItem(THEME))
  document.documentElement.dataset.theme = localStorage.getItem(THEME);
if (!json.isSupported) patch(app, notice("bad", "This browser is too old to read 64-bit numbers."));
else if (session.remembered()) enter().catch((error) => showLogin(error.message));
else showLogin();
