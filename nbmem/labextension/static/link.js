// Connects one notebook's kernel to its panel in the dock. It reads the kernel's messages itself, since the
// widget manager shows nothing after a page reload until the kernel is free.
import { PanelView, element, isDisabled, setDisabled } from "./view.js";

const PANEL_ID_PREFIX = "nbmem-panel-";
const START = "%load_ext nbmem\n%mempanel";
const ENDED = ["restarting", "autorestarting", "terminating", "dead"];
const TEXT = "margin:12px;overflow-wrap:anywhere";

const newState = () => ({
  panelId: null,
  sections: {},
  queued: [], // the keys of the buttons whose jobs the kernel has queued
  clicks: [], // those that the kernel has yet to take
  cells: {}, // the id of each cell, by the number that it had when it ran
});

export class Link {
  state = newState();
  listeners = new Set(); // They are called when the panel opens or closes.
  requests = new Map(); // the id of a cell, by that of its request

  constructor(notebook, { KernelMessage }) {
    Object.assign(this, { notebook, KernelMessage, start: new StartButton(this) });
    this.node = element("div", "", {}, this.start.node);
    const session = notebook.sessionContext;
    session.statusChanged.connect((_, status) => ENDED.includes(status) && this.forget());
    session.kernelChanged.connect(() => this.connect());
    session.iopubMessage.connect((_, message) => this.receive(message));
    // What the kernel sent while the page had no connection is lost.
    session.connectionStatusChanged.connect((_, status) => status === "connected" && this.catchUp());
    this.connect();
  }

  get kernel() {
    return this.notebook.sessionContext.session?.kernel;
  }

  connect() {
    this.storageKey = this.kernel && `nbmem:${this.kernel.id}`;
    this.open(JSON.parse(sessionStorage.getItem(this.storageKey)) ?? newState());
    sessionStorage.removeItem(this.storageKey); // Otherwise another view would repeat its clicks.
    this.kernel?.anyMessage.connect((_, { msg, direction }) => {
      if (direction === "send" && msg.metadata.cellId) this.requests.set(msg.header.msg_id, msg.metadata.cellId);
    });
    if (this.kernel?.connectionStatus === "connected") this.catchUp();
  }

  /** Called before the page goes, so that a reload can show the panel with no word from the kernel. */
  save() {
    if (!this.storageKey) return;
    try {
      sessionStorage.setItem(this.storageKey, JSON.stringify(this.state));
    } catch {
      // It is too large, so the panel has to wait for the kernel's next message.
    }
  }

  forget() {
    this.requests.clear();
    this.open(newState());
  }

  open(state) {
    this.state = state;
    this.view = state.panelId && new PanelView(this.click.bind(this), this.goToCell.bind(this));
    this.node.replaceChildren((this.view || this.start.reset()).node);
    this.draw();
    this.listeners.forEach((listener) => listener());
  }

  switchTo(panelId) {
    if (panelId !== this.state.panelId) this.open({ ...newState(), panelId, cells: this.state.cells });
  }

  /** Resolves to the ids of the kernel's widgets once it has done all that it was asked before, or to null. */
  async whenFree() {
    const reply = await this.kernel?.requestCommInfo({ target_name: "jupyter.widget" }).catch(() => null);
    return reply?.content.comms ? Object.keys(reply.content.comms) : null;
  }

  async catchUp() {
    const { state } = this;
    const sent = state.clicks.filter((click) => click.isSent);
    const ids = await this.whenFree();
    if (!ids || this.notebook.isDisposed) return;
    // If a panel has opened or closed meanwhile, that is newer than the reply.
    if (state === this.state) this.switchTo(ids.find((id) => id.startsWith(PANEL_ID_PREFIX)) ?? null);
    if (!this.view) return;
    state.clicks = state.clicks.filter((click) => !sent.includes(click));
    this.sendClicks();
    this.greet();
  }

  /** The kernel answers with the whole panel, and stops drawing it with widgets. */
  greet() {
    this.send({ hello: true });
  }

  receive({ header, parent_header: parent, content }) {
    if (header.msg_type === "execute_input" && this.requests.has(parent.msg_id)) {
      this.state.cells[content.execution_count] = this.requests.get(parent.msg_id);
      this.requests.delete(parent.msg_id);
    }
    if (header.msg_type === "comm_close" && content.comm_id === this.state.panelId) this.switchTo(null);
    const update = content.comm_id?.startsWith(PANEL_ID_PREFIX) && content.data?.content?.update;
    if (update) {
      const { order, sections, queued } = JSON.parse(update);
      this.switchTo(content.comm_id);
      const known = { ...this.state.sections, ...sections };
      this.state.sections = Object.fromEntries(order.map((name) => [name, known[name] ?? { html: "" }]));
      this.state.queued = queued;
      this.draw();
    }
  }

  draw() {
    if (!this.view) return;
    const { sections, queued, clicks } = this.state;
    const top = sections.top?.children && structuredClone(sections.top);
    if (top) {
      const inTop = (name) => top.children.find((part) => part.classes.includes(name));
      inTop("waiting").children.push(...clicks.filter((click) => !queued.includes(click.key)).map(notice));
      // A question is hidden once its answer is queued, since its own Cancel would not take that back.
      const outcomes = inTop("outcomes");
      outcomes.children = outcomes.children.filter((box) => !clicks.some((click) => click.boxKey === box.key));
    }
    this.view.queued = new Set([...queued, ...clicks.map((click) => click.key)]);
    this.view.show(Object.values(top ? { ...sections, top } : sections));
  }

  /** A click stays here until the kernel is free, since one that has been sent cannot be taken back. */
  click(button, boxKey) {
    const { state, view } = this;
    if (button.cancels) {
      state.clicks = state.clicks.filter((click) => click.key !== button.cancels);
    } else if (button.closes) {
      view.closed.add(boxKey);
      this.send({ click: button.key });
      this.whenFree().then(() => view.closed.delete(boxKey));
    } else if (!view.queued.has(button.key)) {
      state.clicks.push({ key: button.key, job: button.job, boxKey, date: new Date().toISOString() });
      this.whenFree().then((ids) => ids && this.sendClicks());
    }
    this.draw();
  }

  async sendClicks() {
    const { state } = this;
    const clicks = state.clicks.filter((click) => !click.isSent);
    if (!clicks.length) return;
    for (const click of clicks) {
      this.send({ click: click.key }, click.date);
      click.isSent = true;
    }
    this.draw();
    await this.whenFree();
    state.clicks = state.clicks.filter((click) => !clicks.includes(click));
    this.draw();
  }

  /** The kernel tells a double click by the message's date. */
  send(content, date) {
    const message = this.KernelMessage.createMessage({
      msgType: "comm_msg",
      channel: "shell",
      session: this.kernel.clientId,
      username: this.kernel.username,
      content: { comm_id: this.state.panelId, data: { method: "custom", content } },
    });
    message.header.date = date ?? message.header.date;
    this.kernel.sendShellMessage(message).done.catch(() => {}); // It fails if the kernel ends first.
  }

  /** Returns whether the cell is still there. It may have been run again, and so have another number. */
  goToCell(number) {
    const { content } = this.notebook;
    const id = this.state.cells[number];
    const at = content.widgets.findLastIndex(({ model }) => (id ? model.id === id : model.executionCount === number));
    if (at < 0) return false;
    const focused = document.activeElement;
    content.mode = "command";
    content.activeCellIndex = at;
    content.deselectAll();
    content.scrollToItem(at, "center").catch(() => {});
    focused?.focus({ preventScroll: true });
    return true;
  }
}

function notice({ key, job, isSent }) {
  const text = element("div", "notice notice-waiting", {}, `Queued: ${job}`);
  text.setAttribute("role", "status");
  const cancel = { key: `cancel ${key}`, label: "Cancel", tooltip: `Cancel ${job}`, cancels: key };
  const children = [{ html: text.outerHTML }, ...(isSent ? [] : [cancel])];
  return { key: `click ${key}`, classes: "queued-click buttons", children };
}

/** What the dock shows for a notebook with no panel. */
class StartButton {
  constructor(link) {
    this.link = link;
    this.button = element("button", "", { onclick: () => this.run() }, "Start nbmem");
    this.button.className = "jp-mod-styled jp-mod-accept";
    this.status = element("p");
    this.status.setAttribute("role", "status");
    const hint = element("p", "", {}, "See what holds this notebook's memory. Run %mempanel in a cell, or:");
    this.node = element("div", "", { style: TEXT }, hint, this.button, this.status);
  }

  reset(text = "") {
    setDisabled(this.button, false);
    this.status.textContent = text;
    return this;
  }

  async run() {
    const { kernel } = this.link;
    if (isDisabled(this.button)) return;
    if (!kernel) return this.reset("This notebook has no kernel. Select one first.");
    setDisabled(this.button, true);
    this.status.textContent = kernel.status === "busy" ? "It starts when the kernel is free." : "Starting...";
    // A silent request would skip IPython's events, by which nbmem learns that the code has ended.
    const request = kernel.requestExecute({ code: START, store_history: false, stop_on_error: false });
    const { content } = await request.done.catch(() => ({ content: {} }));
    const error = content.ename ? `${content.ename}: ${content.evalue}. ` : "";
    const remedy = "It needs a Python kernel that has nbmem installed.";
    this.reset(content.status === "error" ? `nbmem did not start. ${error}${remedy}` : "");
  }
}
