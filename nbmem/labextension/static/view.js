// Draws the parts that the kernel sends (see ipython/panel/parts.py). Paging, filtering and sorting happen
// here, so they work while the kernel is busy.

export function element(tag, classes = "", properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.className = classNames(classes);
  node.append(...children);
  return node;
}

const classNames = (classes) => classes.replace(/\S+/g, "nbmem-$&");
const kindOf = (part) => ("html" in part ? TextView : "label" in part ? ButtonView : part.rows ? PagesView : BoxView);

/** A disabled button would lose the focus. */
export const setDisabled = (button, isDisabled) => button.setAttribute("aria-disabled", isDisabled);
export const isDisabled = (button) => button.getAttribute("aria-disabled") === "true";

class TextView {
  node = element("div");

  show({ html, classes = "" }) {
    this.node.className = classNames(`text ${classes}`);
    if (html === this.html) return; // Setting it again would close a <details>.
    this.node.innerHTML = this.html = html;
    for (const link of this.node.querySelectorAll(".nbmem-cell")) {
      Object.assign(link, { tabIndex: 0, title: `Go to cell ${link.dataset.cell}` });
      link.setAttribute("role", "link");
    }
  }
}

class ButtonView {
  node = element("button", "", { type: "button" });

  constructor(panel) {
    this.panel = panel;
    this.node.onclick = (event) => {
      // The first half of a double click can move another button under the pointer.
      if (event.detail < 2 && !isDisabled(this.node)) panel.onClick(this.part, this.boxKey);
    };
  }

  show(part, boxKey) {
    Object.assign(this, { part, boxKey });
    const isQueued = this.panel.queued.has(part.key);
    this.node.className = classNames(`${part.classes ?? ""} ${part.job ? "action" : ""} ${isQueued ? "queued" : ""}`);
    if (this.node.textContent !== part.label) this.node.textContent = part.label;
    this.node.title = part.tooltip ?? "";
    setDisabled(this.node, Boolean(part.disabled));
  }
}

class BoxView {
  node = element("div");
  views = new Map();

  constructor(panel) {
    this.panel = panel;
  }

  /** `boxKey` is that of the nearest box that has one. */
  show(part, boxKey) {
    const old = this.views;
    this.views = new Map();
    part.children.forEach((child, position) => {
      if (this.panel.closed.has(child.key)) return;
      const View = kindOf(child);
      const key = `${View.name} ${child.key || position}`;
      const view = old.get(key) ?? new View(this.panel, child);
      old.delete(key);
      this.views.set(key, view);
      view.show(child, part.key || boxKey);
    });
    old.forEach((view) => view.node.remove());
    // A node that is already in its place is left alone, since moving it would take its focus.
    [...this.views.values()].forEach(({ node }, at) => {
      if (this.node.children[at] !== node) this.node.insertBefore(node, this.node.children[at] ?? null);
    });
    this.node.className = classNames(part.classes);
  }
}

class PagesView {
  page = 0;

  constructor(panel, part) {
    const turnBy = (label, step) => {
      const onclick = () => isDisabled(button) || this.turnTo(this.page + step);
      const button = element("button", "", { type: "button", onclick }, label);
      return button;
    };
    this.list = new BoxView(panel);
    [this.back, this.position, this.next] = [turnBy("Previous", -1), element("div", "position"), turnBy("Next", 1)];
    this.pager = element("div", "", {}, this.back, this.position, this.next);
    this.node = element("div", "column", {}, this.list.node, this.pager);
    const orders = Object.keys(part.orders);
    if (orders.length) {
      const oninput = () => this.turnTo(0);
      this.filter = element("input", "", { type: "text", placeholder: "Filter", ariaLabel: "Filter", oninput });
      this.order = element("select", "", { ariaLabel: "Sort by", oninput }, ...orders.map((each) => new Option(each)));
      this.node.prepend(element("div", "controls", {}, this.filter, this.order));
    }
  }

  show(part) {
    this.part = part;
    this.turnTo(this.page);
  }

  chosenRows() {
    const { rows, words, orders } = this.part;
    if (!this.filter) return rows;
    const wanted = this.filter.value.toLowerCase().split(/\s+/);
    const matching = orders[this.order.value].filter((at) => wanted.every((word) => words[at].includes(word)));
    return matching.map((at) => rows[at]);
  }

  turnTo(page) {
    const [rows, length] = [this.chosenRows(), this.part.length];
    const lastPage = Math.floor(Math.max(0, rows.length - 1) / length);
    this.page = Math.min(page, lastPage);
    const first = this.page * length;
    const visible = rows.slice(first, first + length);
    const none = this.part.rows.length ? [{ html: "Nothing matches.", classes: "quiet" }] : [];
    this.list.show({ classes: "column", children: visible.length ? visible : none });
    const [from, to, all] = [first + 1, first + visible.length, rows.length].map((n) => n.toLocaleString("en"));
    this.position.textContent = `${from} to ${to} of ${all}`;
    setDisabled(this.back, this.page === 0);
    setDisabled(this.next, this.page === lastPage);
    this.pager.className = classNames(lastPage ? "buttons pager" : "hidden");
  }
}

/** One notebook's panel. `onClick` gets a button's part and the key of its box, and `onCell` a cell's number. */
export class PanelView {
  queued = new Set(); // the keys of buttons whose jobs wait
  closed = new Set(); // the keys of notices that the user has closed, though the kernel may not know yet

  constructor(onClick, onCell) {
    this.onClick = onClick;
    this.root = new BoxView(this);
    this.node = this.root.node;
    const follow = ({ type, key, target }) => {
      if (!target.matches(".nbmem-cell") || (type === "keydown" && key !== "Enter")) return;
      if (onCell(Number(target.dataset.cell))) return;
      target.classList.add("nbmem-gone");
      target.title = "That cell is no longer in this notebook.";
    };
    this.node.addEventListener("click", follow);
    this.node.addEventListener("keydown", follow);
  }

  show(sections) {
    const focused = document.activeElement;
    const places = [];
    for (let node = focused; this.node.contains(node?.parentElement); node = node.parentElement) {
      places.push([node.parentElement, [...node.parentElement.children].indexOf(node)]);
    }
    this.root.show({ classes: "panel column", children: sections });
    if (places.length && document.activeElement !== focused) refocus(focused, places);
  }
}

/** Focus what has taken the place of `old`. For a row that is the whole row, so a repeated key frees nothing. */
function refocus(old, places) {
  const standIns = places.flatMap(([parent, position]) => [
    parent.querySelector(`[data-cell="${old.dataset.cell}"]`),
    parent.children[position],
    parent.lastElementChild,
  ]);
  const target = [old, ...standIns].find((each) => each?.offsetHeight);
  if (!target) return;
  if (target.tabIndex < 0) target.tabIndex = -1;
  target.focus({ preventScroll: true });
}
