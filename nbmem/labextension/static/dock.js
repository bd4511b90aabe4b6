// Shows each notebook's panel, an ordinary ipywidgets view, in the right sidebar of JupyterLab 4 and
// Notebook 7. It is written by hand against the module federation protocol, so there is nothing to build.
(() => {
  const DOCK_TYPE = "application/vnd.nbmem.panel+json";
  const WIDGET_TYPE = "application/vnd.jupyter.widget-view+json";
  const PANEL_ID_PREFIX = "nbmem-panel-";
  const RANK = -100; // ahead of the widget renderer, whose output is in the same bundle
  const WIDTH = "300px";
  const ICON = `<svg xmlns="http://www.w3.org/2000/svg" width="20" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" fill-rule="evenodd"
      d="M2 6h20v10h-2v3h-2v-3h-3v3h-2v-3h-2v3H9v-3H6v3H4v-3H2zm3 3v4h3V9zm5.5 0v4h3V9zM16 9v4h3V9z"/></svg>`;

  /** The sidebar. It shows the view that belongs to the active notebook. */
  class Dock {
    constructor(shell, { Panel, Widget, LabIcon }) {
      this.shell = shell;
      this.views = new Map();
      this.hint = new Widget();
      this.hint.node.textContent = "Run %mempanel in a notebook to see its memory here.";
      this.hint.node.style.padding = "12px";
      this.panel = new Panel();
      this.panel.id = "nbmem-dock";
      this.panel.title.caption = "Memory";
      this.panel.title.icon = new LabIcon({ name: "nbmem:memory", svgstr: ICON });
      Object.assign(this.panel.node.style, {
        minWidth: WIDTH,
        overflowY: "auto",
        background: "var(--jp-layout-color1)",
        color: "var(--jp-ui-font-color1)",
        fontSize: "var(--jp-ui-font-size1)",
      });
      this.panel.addWidget(this.hint);
      // The first click can move another button under the pointer.
      const dropSecondClick = (event) =>
        event.detail > 1 && event.target.closest(".nbmem-action") && event.stopPropagation();
      this.panel.node.addEventListener("click", dropSecondClick, true);
      shell.currentChanged?.connect(() => this.follow());
    }

    follow() {
      const active = this.shell.currentWidget;
      this.views.forEach((view, notebook) => view.setHidden(notebook !== active));
      this.hint.setHidden(this.views.has(active));
    }

    add(notebook, view) {
      this.views.set(notebook, view);
      this.panel.addWidget(view);
      this.follow();
    }

    remove(notebook) {
      const view = this.views.get(notebook);
      this.views.delete(notebook);
      view?.dispose();
      this.follow();
    }

    reveal() {
      if (!this.panel.parent) this.shell.add(this.panel, "right", { rank: 900 });
      if (this.panel.isVisible) return;
      const typing = document.activeElement;
      this.shell.activateById(this.panel.id);
      if (!this.panel.isVisible) this.shell.expandRight(this.panel.id); // Notebook 7
      // Notebook 7's sidebar takes no account of its content's least width.
      const sidebar = this.shell.rightHandler?.panel;
      if (sidebar) {
        sidebar.node.style.minWidth = `calc(${WIDTH} + 2px)`;
        sidebar.parent.fit();
      }
      typing?.focus({ preventScroll: true });
    }
  }

  /** Keeps one notebook's view in the dock for as long as its kernel has a panel. */
  class Link {
    constructor(dock, notebook) {
      this.dock = dock;
      this.notebook = notebook;
      this.rendermime = notebook.content.rendermime;
      // Stands in until the widget manager has a kernel. What it renders would wait for ever.
      this.placeholder = this.rendermime.getFactory(WIDGET_TYPE);
      this.panelId = null;
      const session = notebook.sessionContext;
      session.statusChanged.connect((_, status) => this.onStatus(status));
      session.kernelChanged.connect(() => this.reconnect());
      notebook.disposed.connect(() => this.drop());
      this.reconnect();
    }

    get kernel() {
      return this.notebook.sessionContext.session?.kernel;
    }

    onStatus(status) {
      if (["restarting", "autorestarting", "terminating", "dead"].includes(status)) this.drop();
      if (status === "idle") this.unmark();
    }

    /** After a page reload the kernel is asked, since the cell's output may be cleared or out of sight. */
    async reconnect() {
      this.drop();
      const reply = await this.kernel?.requestCommInfo({ target_name: "jupyter.widget" }).catch(() => null);
      const id = Object.keys(reply?.content.comms ?? {}).find((each) => each.startsWith(PANEL_ID_PREFIX));
      if (id) await this.show(id);
    }

    /** Resolves to whether the panel is in the dock. It is not if its kernel has ended. */
    async show(id) {
      const view = id === this.panelId ? null : await this.render(id).catch(() => null);
      if (id === this.panelId) {
        view?.dispose(); // it was asked for twice at once
      } else if (view) {
        this.attach(id, view);
      } else {
        return false;
      }
      this.dock.reveal();
      return true;
    }

    attach(id, view) {
      this.drop();
      this.panelId = id;
      this.dock.add(this.notebook, view);
      // The kernel has closed the panel.
      view.widgets[0].disposed.connect(() => setTimeout(() => view.isDisposed || this.drop()));
      view.node.addEventListener("click", (event) => this.markIfBusy(event.target));
    }

    async until(test) {
      while (!this.notebook.isDisposed && !test()) await new Promise((resume) => setTimeout(resume, 100));
    }

    async render(id) {
      const data = { [WIDGET_TYPE]: { model_id: id, version_major: 2, version_minor: 0 } };
      await this.until(() => this.rendermime.getFactory(WIDGET_TYPE) !== this.placeholder);
      const view = this.rendermime.createRenderer(WIDGET_TYPE);
      await view.renderModel(this.rendermime.createModel({ data, trusted: true }));
      // The widget manager may still be fetching the kernel's widgets. The class marks its failure.
      await this.until(() => view.widgets.length || view.hasClass("jupyter-widgets"));
      if (view.widgets.length && !this.notebook.isDisposed) return view;
      view.dispose();
      return null;
    }

    /** A kernel without subshells does not see a click until the cell ends, so it cannot say "queued". */
    markIfBusy(target) {
      const button = target.closest(".nbmem-action");
      if (!button || this.kernel?.status !== "busy") return;
      button.classList.add("nbmem-unseen");
      const notice = document.createElement("div");
      notice.className = "nbmem-notice nbmem-notice-waiting nbmem-unseen";
      notice.setAttribute("role", "status");
      notice.textContent = `Queued: ${button.textContent}. It runs when the kernel is free.`;
      button.closest(".nbmem-panel").querySelector(".nbmem-waiting").append(notice);
    }

    unmark() {
      for (const marked of this.dock.views.get(this.notebook)?.node.querySelectorAll(".nbmem-unseen") ?? []) {
        marked.matches("button") ? marked.classList.remove("nbmem-unseen") : marked.remove();
      }
    }

    drop() {
      this.panelId = null;
      this.dock.remove(this.notebook);
    }
  }

  /** What the `%mempanel` cell shows: a note, or the saved report if that panel is gone. */
  function outputRenderer(link, { Panel, Widget }) {
    const output = new Panel();
    output.renderModel = async (model) => {
      const report = link.rendermime.createRenderer("text/html");
      await report.renderModel(model);
      [...output.widgets].forEach((old) => old.dispose());
      output.addWidget(report);
      link.show(model.data[DOCK_TYPE].model_id).then((isDocked) => {
        if (!isDocked || output.isDisposed) return;
        const note = new Widget();
        note.node.textContent = "The memory panel is in the right sidebar.";
        note.node.style.cssText = "color:var(--jp-ui-font-color2);font-size:var(--jp-ui-font-size1)";
        report.dispose();
        output.addWidget(note);
      });
    };
    return output;
  }

  const plugin = (library) => ({
    id: "nbmem:dock",
    description: "Docks nbmem's panel in the right sidebar.",
    autoStart: true,
    activate(app) {
      const dock = new Dock(app.shell, library);
      app.docRegistry.addWidgetExtension("Notebook", {
        createNew(notebook) {
          const link = new Link(dock, notebook);
          const createRenderer = () => outputRenderer(link, library);
          link.rendermime.addFactory({ safe: false, mimeTypes: [DOCK_TYPE], createRenderer }, RANK);
        },
      });
    },
  });

  let sharedModules;
  const load = async (name) => (await Object.values(sharedModules[name])[0].get())();
  (window._JUPYTERLAB ??= {}).nbmem = {
    init(scope) {
      sharedModules = scope;
    },
    async get() {
      const { Panel, Widget } = await load("@lumino/widgets");
      const { LabIcon } = await load("@jupyterlab/ui-components");
      return () => ({ __esModule: true, default: plugin({ Panel, Widget, LabIcon }) });
    },
  };
})();
