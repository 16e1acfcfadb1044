// Elements are built here and nowhere from markup, so whatever a handler or a client wrote stays text.

export const byId = (id) => document.getElementById(id);

export function html(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Replaces only the parts that differ, so that the focus, a selection or an open menu outlives a refresh. */
export function show(parent, ...children) {
  children.forEach((child, index) => {
    const [old, fresh] = [parent.childNodes[index], typeof child === "string" ? new Text(child) : child];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old instanceof Element && old.cloneNode().isEqualNode(fresh.cloneNode())) show(old, ...fresh.childNodes);
    else old.replaceWith(fresh);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** `choices` are pairs of value and label. */
export function offer(select, choices) {
  const chosen = select.value;
  show(select, ...choices.map(([value, label]) => html("option", { value }, label)));
  if (select.value !== chosen && choices.some(([value]) => value === chosen)) select.value = chosen;
}
