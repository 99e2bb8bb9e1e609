// The view's state lives in the URL's fragment, which works from a file and on any server.

import { element, notice } from "dom.js";

export const ALL = "all";
export const link = (values) => `#${new URLSearchParams(values)}`;

/** One drawing's choices, and the menus that change them. */
export class State {
  #asked = new URLSearchParams(location.hash.slice(1));
  #menus = [];
  #titles = [];
  #missing = [];
  #chosen = {};

  view(names) {
    const asked = this.#asked.get("view");
    const usual = this.#asked.size === 0 ? names[0] : "overview"; // Filters alone are the overview's.
    this.#chosen.view = names.includes(asked) ? asked : usual;
    return this.#chosen.view;
  }

  /** Adds a menu, and returns its value: the URL's if it is on offer, or else the default. */
  choose(name, label, values, { title = String, initial = values[0] } = {}) {
    const asked = this.#asked.get(name);
    const found = values.find((value) => String(value) === asked);
    const chosen = found ?? initial;
    if (asked !== null && found === undefined)
      this.#missing.push(`${label.toLowerCase()} ${asked}`);
    if (chosen === undefined) return undefined;
    this.#chosen[name] = chosen;

    const options = values.map((value) =>
      element("option", { value, selected: value === chosen ? "" : null }, title(value)),
    );
    const change = (event) => {
      // Later menus may lose their values through this choice, which needs no notice.
      history.pushState({ followed: true }, "", this.with({ [name]: event.target.value }));
      dispatchEvent(new HashChangeEvent("hashchange"));
    };
    const menu = element("select", { name, change }, options);
    if (chosen !== ALL) this.#titles.push(title(chosen));
    this.#menus.push(element("label", {}, element("span", {}, label), menu));
    return chosen;
  }

  /** Adds a menu of the values that `rows` have under `name`, and returns the rows that match. */
  filter(rows, name, label, values, options) {
    const chosen = this.choose(name, label, values, options);
    return rows.filter((row) => chosen === ALL || row[name] === chosen);
  }

  asked(name) {
    return this.#asked.get(name);
  }

  get chosen() {
    return this.#chosen;
  }

  with(changes) {
    return link({ ...this.#chosen, ...changes });
  }

  controls() {
    const stale = this.#missing.length > 0 && !history.state?.followed;
    // On a phone the menus are folded away until they are asked for, so that a figure comes first.
    const open = innerWidth > 600 || document.querySelector("details")?.open ? "" : null;
    const summary = element("summary", {}, `Filters: ${this.#titles.join(", ")}`);
    const menus = element("div", { class: "filters" }, this.#menus);
    return [
      this.#menus.length > 0 && element("details", { open }, summary, menus),
      stale && notice(`This link asks for ${this.#missing.join(", ")}, which is not here.`),
    ];
  }
}
