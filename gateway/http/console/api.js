// The HTTP API. The login lasts as long as the browser's tab.

import * as json from "./json.js";
import { reworded } from "./problems.js";

const LOGIN = "keepwhile-login";

export class ApiError extends Error {
  constructor(status, answer) {
    super(reworded(answer?.reason ?? `The broker answered with status ${status}.`));
    this.status = status;
    this.answer = answer ?? {};
  }
}

export const session = {
  user: null,
  has: (tag) => session.user.tags.some((own) => own === tag || own === "administrator"),
  remembered: () => sessionStorage.getItem(LOGIN) !== null,
  remember(name, password) {
    const bytes = new TextEncoder().encode(`${name}:${password}`);
    sessionStorage.setItem(LOGIN, btoa(String.fromCharCode(...bytes)));
  },
  forget: () => sessionStorage.removeItem(LOGIN),
  end() {
    session.forget();
    // The address names what this user looked at, which is not for the next one.
    history.replaceState(null, "", location.pathname);
    location.reload();
  },
};

export function search(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

function address(names, parameters) {
  // A browser would drop these from the path, and the request would reach another subject.
  if (names.some((name) => ["", ".", ".."].includes(name ?? ""))) {
    throw new Error('A browser cannot address an empty name, "." or "..". Use the command line.');
  }
  return `api/${names.map(encodeURIComponent).join("/")}${search(parameters)}`;
}

/** A file is sent as it is, and any other body as JSON. */
async function request(method, names, body, parameters = {}) {
  const target = address(names, parameters);
  const response = await fetch(target, {
    method,
    body: body instanceof Blob ? body : body && json.stringify(body),
    headers: {
      Authorization: `Basic ${sessionStorage.getItem(LOGIN)}`,
      "Content-Type": "application/json",
      "X-Requested-With": "console",
    },
  }).catch(() => {
    throw new ApiError(0, { reason: "The broker does not answer." });
  });
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const answer = isJson ? json.parse(await response.text()) : null;
  if (response.ok) return { status: response.status, answer };
  if (answer?.error === "not_authorized" && session.user) session.end();
  throw new ApiError(response.status, answer);
}

export const send = async (...what) => (await request(...what)).answer;
export const get = (names, parameters) => send("GET", names, undefined, parameters);

/** Null if there is no such thing. */
export async function find(names, parameters) {
  try {
    return await get(names, parameters);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

/** Refuses a name that is taken, whose owner a plain PUT would accept or overwrite. */
export async function create(kind, names, body) {
  const name = names.at(-1);
  if (name !== name.trim()) throw new Error("A name must not begin or end with a space.");
  const present = await find(names);
  if (present || (await request("PUT", names, body)).status !== 201) {
    const owner = present?.type ? `${kind} of type ${present.type}` : kind;
    throw new Error(`The name ${name} is taken by another ${owner}. Nothing was created.`);
  }
}

/** The default exchange's name is empty, which a path cannot carry. */
export const exchangeName = (name) => name || "amq.default";
