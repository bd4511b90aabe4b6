// Shows each notebook's panel in the right sidebar of JupyterLab 4 and Notebook 7. `link.js` talks to the
// kernel, and `view.js` draws. They are written by hand against the module federation protocol, so there is
// nothing to build.
(() => {
  const DOCK_TYPE = "application/vnd.nbmem.panel+json";
  const COMMAND = "nbmem:open";
  const RANK = -100; // ahead of the widget renderer, whose output is in the same bundle
  const WIDTH = "300px";
  const ICON = `<svg xmlns="http://www.w3.org/2000/svg" width="20" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" fill-rule="evenodd"
      d="M2 6h20v10h-2v3h-2v-3h-3v3h-2v-3h-2v3H9v-3H6v3H4v-3H2zm3 3v4h3V9zm5.5 0v4h3V9zM16 9v4h3V9z"/></svg>`;

  /** The sidebar. It shows the panel of the active notebook. */
  class Dock {
    links = new Map();

    constructor(shell, { Widget, LabIcon }) {
      this.shell = shell;
      this.hint = document.createElement("p");
      this.hint.textContent = "Open a notebook to see its memory here.";
      this.hint.style.margin = "12px";
      this.widget = new Widget();
      this.widget.id = "nbmem-dock";
      this.widget.title.caption = "Memory";
      this.widget.title.icon = new LabIcon({ name: "nbmem:memory", svgstr: ICON });
      Object.assign(this.widget.node.style, {
        minWidth: WIDTH,
        overflowY: "auto",
        background: "var(--jp-layout-color1)",
        color: "var(--jp-ui-font-color1)",
        fontSize: "var(--jp-ui-font-size1)",
      });
      shell.currentChanged?.connect(() => this.follow());
      window.addEventListener("pagehide", () => this.links.forEach((link) => link.save()));
      this.follow();
    }

    get activeLink() {
      return this.links.get(this.shell.currentWidget);
    }

    follow() {
      const node = this.activeLink?.node ?? this.hint;
      if (!node.parentElement) this.widget.node.replaceChildren(node);
    }

    add(notebook, link) {
      this.links.set(notebook, link);
      notebook.disposed.connect(() => {
        link.state.clicks = []; // They must not run whenever the notebook is next opened.
        link.save();
        this.links.delete(notebook);
        this.follow();
      });
      link.listeners.add(() => link.view && link === this.activeLink && this.reveal());
      if (!this.widget.parent) this.shell.add(this.widget, "right", { rank: 900 });
      this.follow();
    }

    reveal() {
      if (this.widget.isVisible || !this.widget.parent) return;
      const typing = document.activeElement;
      this.shell.activateById(this.widget.id);
      if (!this.widget.isVisible) this.shell.expandRight(this.widget.id); // Notebook 7
      // Notebook 7's sidebar takes no account of its content's least width.
      const sidebar = this.shell.rightHandler?.panel;
      if (sidebar) {
        sidebar.node.style.minWidth = `calc(${WIDTH} + 2px)`;
        sidebar.parent.fit();
      }
      typing?.focus({ preventScroll: true });
    }
  }

  /** What the `%mempanel` cell shows: a note while its panel is open, and otherwise the saved report. */
  function outputRenderer(link, rendermime, { Panel, Widget }) {
    const [output, note, report] = [new Panel(), new Widget(), rendermime.createRenderer("text/html")];
    note.node.textContent = "The memory panel is in the right sidebar.";
    note.node.style.cssText = "color:var(--jp-ui-font-color2);font-size:var(--jp-ui-font-size1)";
    let panelId;
    const update = () => {
      const [shown, hidden] = link.state.panelId === panelId ? [note, report] : [report, note];
      hidden.parent = null;
      output.addWidget(shown);
    };
    output.renderModel = async (model) => {
      panelId = model.data[DOCK_TYPE].model_id;
      await report.renderModel(model);
      if (output.isDisposed) return;
      link.listeners.add(update);
      update();
    };
    output.disposed.connect(() => link.listeners.delete(update));
    return output;
  }

  function activate(app, palette, library) {
    const dock = new Dock(app.shell, library);
    app.commands.addCommand(COMMAND, {
      label: "Show Memory Panel (nbmem)",
      describedBy: { args: {} },
      isEnabled: () => Boolean(dock.activeLink),
      execute() {
        dock.reveal();
        if (dock.activeLink && !dock.activeLink.view) dock.activeLink.start.run();
      },
    });
    palette?.addItem({ command: COMMAND, category: "Notebook Operations" });
    // The user may count on a click to make room for a cell that they run after it.
    library.NotebookActions.executionScheduled.connect((_, { notebook }) => dock.links.get(notebook.parent)?.sendClicks());
    app.docRegistry.addWidgetExtension("Notebook", {
      createNew(notebook) {
        const link = new library.Link(notebook, library);
        const { rendermime } = notebook.content;
        const createRenderer = () => outputRenderer(link, rendermime, library);
        rendermime.addFactory({ safe: false, mimeTypes: [DOCK_TYPE], createRenderer }, RANK);
        notebook.sessionContext.iopubMessage.connect((_, { content }) => {
          if (!content.data?.[DOCK_TYPE] || !rendermime.getFactory(DOCK_TYPE)) return;
          link.greet();
          dock.reveal(); // Running `%mempanel` again brings back a sidebar that was closed.
        });
        dock.add(notebook, link);
        if (app.shell.rightHandler) {
          // Notebook 7 has no row of icons beside its sidebar.
          const looks = { icon: dock.widget.title.icon, tooltip: "Memory", onClick: () => dock.reveal() };
          notebook.toolbar.addItem("nbmem", new library.ToolbarButton(looks));
        }
      },
    });
  }

  let sharedModules;
  const linkUrl = new URL("link.js", document.currentScript.src);
  const load = async (name) => (await Object.values(sharedModules[name])[0].get())();
  (window._JUPYTERLAB ??= {}).nbmem = {
    init(scope) {
      sharedModules = scope;
    },
    async get() {
      const { Panel, Widget } = await load("@lumino/widgets");
      const { LabIcon, ToolbarButton } = await load("@jupyterlab/ui-components");
      const { ICommandPalette } = await load("@jupyterlab/apputils");
      const { NotebookActions } = await load("@jupyterlab/notebook");
      const { KernelMessage } = await load("@jupyterlab/services");
      const { Link } = await import(linkUrl);
      const library = { Panel, Widget, LabIcon, ToolbarButton, NotebookActions, KernelMessage, Link };
      const plugin = {
        id: "nbmem:dock",
        description: "Docks nbmem's panel in the right sidebar.",
        autoStart: true,
        optional: [ICommandPalette],
        activate: (app, palette) => activate(app, palette, library),
      };
      return () => ({ __esModule: true, default: plugin });
    },
  };
})();
