// Builds elements. Strings always become text nodes, so no name is ever read as HTML.

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

export const heading = (text) => element("h2", {}, text);
export const paragraph = (...children) => element("p", {}, children);
export const notice = (...children) => element("p", { class: "notice" }, children);

/** Large figures, each {value, label, detail, tone}. The detail may be a list of lines. */
export function cards(items) {
  const card = ({ value, label, detail, tone }) =>
    element(
      "div",
      { class: "card" },
      element("strong", { class: tone }, value),
      label,
      [detail].flat().map((line) => line && element("small", {}, line)),
    );
  return element("div", { class: "cards" }, items.map(card));
}
