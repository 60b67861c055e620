// Draws the markers, lines and areas of a folium map. They are read out of its script, which is not run.

import { create, output } from "./document.js";

const HEIGHT = 420;
const CLOSEST_FIT_ZOOM = 13;
const SHAPE =
  /^ *var (\w+) = L\.(marker|circleMarker|circle|polyline|polygon|rectangle)\(\n\s*(\[.*\]),\n\s*(\{.*\})?/gm;
const GEO_JSON = /^ *(geo_json_\w+)_add\((\{.*\})\);$/gm;
const STYLER =
  /function (geo_json_\w+)_styler\(feature\) \{\s*switch\(feature\.([\w.]+)\) \{\n([^]*?)\n {12}\}\n/g;
const STYLE_CASE = /^ *(case .*|default):\s*\n\s*return (\{.*\});$/gm;
const TOOLTIP = /\b(\w+)\.bindTooltip\(\s*`([^`]*)`/g;
const POPUP = /= \$\(`([^`]*)`\)\[0\];\s*\w+\.setContent\(\w+\);\s*(\w+)\.bindPopup/g;
const STYLE_KEYS = "stroke color weight opacity dashArray fill fillColor fillOpacity radius".split(" ");
const MARKER = { radius: 7, color: "white", weight: 2, fillColor: "#2a6fb0", fillOpacity: 1 };
const LEFT_OUT = "its base map is on the network, and its legends, icons and plugins are scripts of its own";

/** Parsed where nothing loads. */
const parsed = (html) => create("template", { innerHTML: html }).content;

function style(json = "{}") {
  return Object.fromEntries(Object.entries(JSON.parse(json)).filter(([key]) => STYLE_KEYS.includes(key)));
}

/** The texts of tooltips and popups, by the name of their shape. */
function labels(script) {
  const popups = Array.from(script.matchAll(POPUP), ([, html, name]) => [name, html]);
  const tooltips = Array.from(script.matchAll(TOOLTIP), ([, name, html]) => [name, html]);
  return Map.groupBy([...tooltips, ...popups], ([name]) => name);
}

// As an element, since Leaflet would take a string for markup.
const labelled = (layer, lines) =>
  lines.length ? layer.bindTooltip(create("div", { innerText: lines.join("\n") })) : layer;

function shapes(script) {
  const named = labels(script);
  return Array.from(script.matchAll(SHAPE), ([, name, kind, place, options]) => {
    const layer =
      kind === "marker"
        ? L.circleMarker(JSON.parse(place), MARKER)
        : L[kind](JSON.parse(place), style(options));
    return labelled(
      layer,
      (named.get(name) ?? []).map(([, html]) => parsed(html).textContent.trim()),
    );
  });
}

/** folium writes a layer's styles as a `switch` on one field of a feature. */
function styler(field, cases) {
  const styles = new Map();
  for (const [, labels, json] of cases.matchAll(STYLE_CASE)) {
    const values =
      labels === "default" ? [undefined] : JSON.parse(`[${labels.slice(5).replaceAll(": case ", ",")}]`);
    for (const value of values) styles.set(value, style(json));
  }
  return (feature) =>
    styles.get(field.split(".").reduce((value, key) => value?.[key], feature)) ?? styles.get(undefined);
}

function areas(script) {
  const stylers = new Map(
    Array.from(script.matchAll(STYLER), ([, name, field, cases]) => [name, styler(field, cases)]),
  );
  const onEachFeature = ({ properties }, layer) =>
    labelled(
      layer,
      Object.entries(properties ?? {})
        .slice(0, 10)
        .map(([key, value]) => `${key}: ${value}`),
    );
  const pointToLayer = (_, place) => L.circleMarker(place, MARKER);
  return Array.from(script.matchAll(GEO_JSON), ([, name, json]) =>
    L.geoJSON(JSON.parse(json), { style: stylers.get(name), onEachFeature, pointToLayer }),
  );
}

export function draw(html) {
  const script = parsed(html).querySelector("iframe")?.getAttribute("srcdoc") ?? "";
  const layers = L.featureGroup([...areas(script), ...shapes(script)]);
  if (!layers.getLayers().length) throw new Error(`The map has nothing that can be drawn here: ${LEFT_OUT}.`);
  const paper = create("div", { className: "on-white", ariaLabel: "A map" });
  paper.style.height = `${HEIGHT}px`;
  output.replaceChildren(paper);
  const map = L.map(paper, { attributionControl: false, scrollWheelZoom: false }).setView([0, 0], 1);
  L.control.scale().addTo(map);
  map.fitBounds(layers.addTo(map).getBounds(), {
    padding: [24, 24],
    maxZoom: CLOSEST_FIT_ZOOM,
    animate: false,
  });
  return `Only the map's shapes are drawn: ${LEFT_OUT}.`;
}
