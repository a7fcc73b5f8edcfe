// Lays a graph out from left to right, in the manner of Sugiyama.
//
// Columns of nodes alternate with columns of labels. An edge has a slot of its own in every column
// that it crosses, and bends only between columns. So it never runs behind a node, and its label
// lies on it and on no other.

const [SLOT_HEIGHT, SPACE, SWEEPS] = [4, 12, 4];
const [GUTTER_MIN, GUTTER_MAX] = [44, 150];

/** Gives each node an even `column`, and marks the edges that close a cycle as `backward`. */
function assignColumns(nodes, edges) {
  const leaving = Map.groupBy(edges, (edge) => edge.from);
  const reached = new Set(edges.map((edge) => edge.to));
  const [open, finished] = [new Set(), new Set()];
  const visit = (node) => {
    if (finished.has(node)) return;
    open.add(node);
    for (const edge of leaving.get(node) ?? []) {
      edge.backward = open.has(edge.to);
      if (!edge.backward) visit(edge.to);
    }
    open.delete(node);
    finished.add(node);
  };
  for (const node of [...nodes.filter((each) => !reached.has(each)), ...nodes]) visit(node);
  for (const node of nodes) node.column = 0;
  for (const node of [...finished].reverse()) {
    for (const { to, backward } of leaving.get(node) ?? []) {
      if (!backward) to.column = Math.max(to.column, node.column + 2);
    }
  }
  const last = Math.max(...nodes.map((node) => node.column + (node.isEnd ? 0 : 2)));
  for (const node of nodes) if (node.isEnd) node.column = last;
}

/** Gives an edge its `way`: its left node, its slots, and its right node unless it is a loop. */
function thread(edge) {
  const [left, right] = edge.backward ? [edge.to, edge.from] : [edge.from, edge.to];
  const slots = [];
  for (let column = left.column + 1; column < right.column - 1; column += 1) {
    slots.push({ column, width: 0, height: SLOT_HEIGHT });
  }
  slots.push(Object.assign(edge.label, { column: left.column + slots.length + 1 }));
  for (const slot of slots) Object.assign(slot, { before: [], after: [] });
  edge.way = left === right ? [left, ...slots] : [left, ...slots, right];
  edge.way.slice(1).forEach((item, index) => {
    item.before.push(edge.way[index]);
    edge.way[index].after.push(item);
  });
  return slots;
}

/** Puts each item as near to the middle of its neighbours on one side as the others allow. */
function settle(column, side) {
  const wish = (item) => {
    const near = item[side].length ? item[side] : [...item.before, ...item.after];
    return near.reduce((sum, { y }) => sum + y, 0) / near.length;
  };
  column.sort((one, other) => wish(one) - wish(other));
  // Items that would overlap join in a block, which sits at the mean of their wishes.
  const blocks = [];
  let stacked = 0;
  for (const item of column) {
    item.offset = stacked + item.height / 2;
    stacked += item.height + SPACE;
    const block = { items: [item], sum: wish(item) - item.offset };
    while (blocks.length && shiftOf(blocks.at(-1)) > shiftOf(block)) {
      const above = blocks.pop();
      block.items.push(...above.items);
      block.sum += above.sum;
    }
    blocks.push(block);
  }
  for (const block of blocks) for (const item of block.items) item.y = shiftOf(block) + item.offset;
}

const shiftOf = ({ sum, items }) => sum / items.length;

/**
 * Nodes and each edge's `label` have a `width` and a `height`; an `isEnd` node goes last.
 * All get the `x` of their left side and the `y` of their middle. Returns the whole's size.
 */
export function layOut(nodes, edges, widthAvailable) {
  assignColumns(nodes, edges);
  for (const node of nodes) Object.assign(node, { before: [], after: [] });
  const items = [...nodes, ...edges.flatMap(thread)];
  const columns = Object.values(Object.groupBy(items, (item) => item.column));
  for (const item of items) item.y = 0;
  for (let sweep = 0; sweep < SWEEPS; sweep += 1) {
    for (const column of columns) settle(column, "before");
    for (const column of columns.toReversed()) settle(column, "after");
  }
  const widths = columns.map((column) => Math.max(...column.map((item) => item.width)));
  const spare = widthAvailable - widths.reduce((sum, width) => sum + width, 0);
  const gutter = Math.min(Math.max(spare / (columns.length - 1), GUTTER_MIN), GUTTER_MAX);
  const top = Math.min(...items.map((item) => item.y - item.height / 2));
  let x = 0;
  columns.forEach((column, index) => {
    for (const item of column) Object.assign(item, { x, y: item.y - top, span: widths[index] });
    x += widths[index] + gutter;
  });
  return { width: x - gutter, height: Math.max(...items.map((item) => item.y + item.height / 2)) };
}
