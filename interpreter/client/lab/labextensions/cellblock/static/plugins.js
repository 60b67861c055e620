// Two JupyterLab plug-ins. Neither guards anything: without them, the page's policy still blocks outputs' scripts.

const STATUS_INTERVAL_MS = 10_000;
const MAX_FRAME_HEIGHT_PX = 20_000;
// HTML that does not work under the page's policy. An iframe's srcdoc would inherit that.
const NEEDS_SCRIPTS = /<script\b|\bsrcdoc\s*=/i;

export async function createPlugins(labPackage) {
  const names = ["apputils", "rendermime", "services", "statusbar"].map((name) => `@jupyterlab/${name}`);
  const lab = Object.assign({}, ...(await Promise.all([...names, "@lumino/widgets"].map(labPackage))));
  return [framedHtml(lab), sessionStatus(lab)];
}

// Shows a cell's HTML in a sandboxed frame if it has scripts, as maps and animations do.
function framedHtml({ IRenderMimeRegistry, RenderedHTML, htmlRendererFactory }) {
  return {
    id: "cellblock:framed-html",
    autoStart: true,
    requires: [IRenderMimeRegistry],
    activate(app, registry) {
      const frameUrl = `${app.serviceManager.serverSettings.baseUrl}cellblock/frame`;

      class FramedHtml extends RenderedHTML {
        async render(model) {
          const html = String(model.data[this.mimeType]);
          if (!model.trusted || !NEEDS_SCRIPTS.test(html)) return super.render(model);
          this.node.replaceChildren(createFrame(frameUrl, html));
        }
      }

      addEventListener("message", resizeFrame);
      registry.addFactory({ ...htmlRendererFactory, createRenderer: (options) => new FramedHtml(options) });
    },
  };
}

function createFrame(url, html) {
  const frame = document.createElement("iframe");
  frame.className = "cellblock-frame";
  frame.title = "Output";
  frame.sandbox = "allow-scripts";
  frame.style = "width: 100%; height: 2em; border: 0; background: white";
  // A frame loads again whenever Lab moves its cell.
  frame.addEventListener("load", () => frame.contentWindow.postMessage(html, "*"));
  frame.src = url;
  return frame;
}

function resizeFrame({ source, data }) {
  const frame = [...document.querySelectorAll(".cellblock-frame")].find((one) => one.contentWindow === source);
  if (frame && Number.isFinite(data?.height)) frame.style.height = `${Math.min(data.height, MAX_FRAME_HEIGHT_PX)}px`;
}

// Names the session in the status bar, and says why it cannot be reached. Lab's own polls fail in silence.
function sessionStatus({ IStatusBar, Notification, ServerConnection, Widget }) {
  return {
    id: "cellblock:status",
    autoStart: true,
    optional: [IStatusBar],
    activate(app, statusBar) {
      const settings = app.serviceManager.serverSettings;
      const item = new Widget();
      item.addClass("jp-StatusBar-TextItem");
      statusBar?.registerStatusItem("cellblock:status", { item, align: "left", rank: 0 });
      let problem = null;

      async function refresh() {
        const response = await ServerConnection.makeRequest(`${settings.baseUrl}cellblock/status`, {}, settings);
        const { name, state, server, message, reason } = await response.json();
        item.node.textContent = response.ok ? `Cellblock: ${name} (${state})` : "Cellblock: unavailable";
        item.node.title = response.ok ? server : message;
        if (problem && (response.ok || problem.reason !== reason)) {
          Notification.dismiss(problem.id);
          problem = null;
        }
        if (!response.ok) problem ??= { reason, id: Notification.error(message, { autoClose: false }) };
      }

      // Lab itself tells of a Jupyter server that is down.
      const repeat = () => refresh().catch(() => {}).then(() => setTimeout(repeat, STATUS_INTERVAL_MS));
      app.restored.then(repeat);
    },
  };
}
