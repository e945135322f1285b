// Builds the page from elements and text nodes. No string is ever parsed as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Unchanged text is not rewritten, so that it stays selected and is not read aloud again. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Returns a function that shows a list of items in `parent`. `create(key)` gives `{node, update(item)}`.
 * A row lives as long as its key does, so focus survives each refresh.
 */
export function keyedList(parent, keyOf, create) {
  let rows = new Map();
  return (items) => {
    const wanted = new Map(items.map(keyOf).map((key) => [key, rows.get(key) ?? create(key)]));
    for (const [key, row] of rows) if (!wanted.has(key)) row.node.remove();
    rows = wanted;
    [...rows.values()].forEach(({ node }, index) => {
      if (parent.children[index] !== node) parent.insertBefore(node, parent.children[index] ?? null);
    });
    for (const item of items) rows.get(keyOf(item)).update?.(item);
  };
}

/** The daemon marks settings and commands with backticks. */
export function setMarkedText(node, text) {
  const pieces = text.split("`");
  if (node.textContent === pieces.join("")) return;
  node.replaceChildren(...pieces.map((piece, index) => (index % 2 ? element("code", "", piece) : piece)));
}

const COLOURS = 8;

/** Returns a function from a model's id to the class of its colour, which it keeps while the page is open. */
export function palette() {
  const indices = new Map();
  return (id) => {
    if (!indices.has(id)) indices.set(id, indices.size % COLOURS);
    return `colour-${indices.get(id)}`;
  };
}
