// JupyterLab's entry to the plug-ins. It is the container that a bundler would write, so there is no build step.
(() => {
  const pluginsUrl = new URL("plugins.js", document.currentScript.src).href;
  let sharedScope;

  // Lab's own copy of one of its packages.
  async function labPackage(name) {
    const versions = Object.values(sharedScope[name]);
    return (await (versions.find((version) => version.loaded) ?? versions[0]).get())();
  }

  (window._JUPYTERLAB ??= {}).cellblock = {
    init(scope) {
      sharedScope = scope;
    },
    async get() {
      const plugins = await (await import(pluginsUrl)).createPlugins(labPackage);
      return () => ({ __esModule: true, default: plugins });
    },
  };
})();
