// Every node is made here, from text. The Content-Security-Policy forbids parsing text as HTML.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Leaves equal text alone, so that a selection in it survives. An element without text is hidden. */
export function showText(node, text) {
  if (node.textContent !== (text ?? "")) node.textContent = text ?? "";
  node.hidden = !text;
}

/** Moves only the children that are out of place. The focus stays, or goes to what has taken its child's place. */
export function arrange(parent, children) {
  const [wanted, focused] = [new Set(children), document.activeElement];
  const place = [...parent.children].findIndex((child) => child.contains(focused));
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (place < 0 || document.activeElement === focused) return;
  const heir = children[Math.min(place, children.length - 1)];
  (focused.isConnected ? focused : (heir?.querySelector("a") ?? heir))?.focus({ preventScroll: true });
}

export const linkTo = (view) => `#${new URLSearchParams({ view })}`;

/**
 * Makes a list one stop for Tab, however long it is, with the arrows, Home and End to move in it.
 * Call what it returns after the items have changed.
 */
export function moveWithArrows(list, selector) {
  const items = () => [...list.querySelectorAll(selector)];
  function stopAt(item) {
    for (const other of items()) other.tabIndex = other === item ? 0 : -1;
  }
  list.addEventListener("focusin", ({ target }) => stopAt(target));
  list.addEventListener("keydown", (event) => {
    const all = items();
    const at = all.indexOf(event.target);
    const next = all[{ ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: all.length - 1 }[event.key]];
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
  return () => stopAt(items().find((item) => item.getAttribute("tabindex") === "0") ?? items()[0]);
}
