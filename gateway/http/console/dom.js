// Elements are only ever built from nodes, never parsed from HTML, so users' text stays text.

const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onmouseenter", "onmouseleave"];

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element[name] = value;
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

/** `h("td.number", {title}, child...)`. Children that are false, null or empty are left out. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  if (classes.length) element.classList.add(...classes);
  return element;
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Whether the user's latest act was to move the pointer.
let pointing = false;
for (const type of ["pointermove", "click", "keydown"]) {
  addEventListener(type, () => (pointing = type === "pointermove"), true);
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key}`;

const isAimedAt = (parent) =>
  pointing && parent.nodeName === "TBODY" && parent.querySelector("td:hover button");

/**
 * Gives `parent` these children, changing only what differs, so focus and selection survive.
 * An element with a `data-key` stands for one subject, and never turns into another's.
 */
export function patch(parent, ...children) {
  const wanted = present(children).map((child) =>
    child instanceof Node ? child : new Text(child),
  );
  if (isAimedAt(parent)) return holdStill(parent, wanted);
  const spare = Map.groupBy(parent.childNodes, identity);
  const nodes = wanted.map((node) => {
    const old = spare.get(identity(node))?.shift();
    if (old) morph(old, node);
    return old ?? node;
  });
  for (const surplus of [...spare.values()].flat()) surplus.remove();
  return nodes.forEach((node, index) => {
    const there = parent.childNodes[index] ?? null;
    if (there !== node) parent.insertBefore(node, there);
  });
}

/** No row moves under a pointer that is on a button. One that has gone stays, disabled. */
function holdStill(body, wanted) {
  const latest = new Map(wanted.map((row) => [identity(row), row]));
  for (const row of body.children) {
    if (latest.has(identity(row))) {
      morph(row, latest.get(identity(row)));
    } else {
      row.classList.add("gone");
      for (const button of row.querySelectorAll("button")) button.disabled = true;
    }
  }
}

function morph(old, node) {
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const { name } of [...old.attributes]) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = node[name];
  patch(old, [...node.childNodes]);
}
