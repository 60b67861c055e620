// Inside a sandboxed frame: shows what the page sends, and tells it the height and the links that are clicked.

import { create, head, output, root } from "./document.js";

// Each kind's module has a `draw`, which may return a remark, and may throw the reason why it cannot.
const MODULES = { html: "markup", markdown: "markup", latex: "markup", svg: "markup" };
let port, module, librariesLoaded;
let drawing = Promise.resolve();

async function load(libraries) {
  for (const library of libraries) {
    if (library.type.startsWith("text/css"))
      head.append(create("style", { textContent: await library.text() }));
    else
      await new Promise((onload) =>
        head.append(create("script", { src: URL.createObjectURL(library), onload })),
      );
  }
}

async function draw({ kind, content, libraries }) {
  try {
    if (libraries.length) await (librariesLoaded ??= load(libraries));
    module ??= await import(`./${MODULES[kind] ?? kind}.js`);
    port.postMessage({ remark: (await module.draw(content, kind)) ?? "" });
    reportHeight();
  } catch (error) {
    port.postMessage({ failure: error.message ?? "It could not be drawn." });
  }
}

function hear({ data }) {
  if (data.scheme) root.style.colorScheme = data.scheme;
  else drawing = drawing.then(() => draw(data));
}

function reportHeight() {
  if (!output.firstChild) return;
  const scrollbar = innerHeight - root.clientHeight;
  port.postMessage({ height: Math.ceil(output.getBoundingClientRect().height) + scrollbar });
}

function followLink(event) {
  const link = event.target.closest?.("a, area");
  if (!link || (event.type === "keydown" && event.key !== "Enter")) return;
  event.preventDefault();
  if (event.isTrusted) port.postMessage({ link: link.getAttribute("data-link") });
}

addEventListener("message", ({ source, ports }) => {
  if (source !== parent || port) return;
  [port] = ports;
  port.onmessage = hear;
  port.postMessage({});
  new ResizeObserver(reportHeight).observe(output);
  addEventListener("resize", reportHeight);
});
addEventListener("click", followLink, true);
addEventListener("keydown", followLink, true);
