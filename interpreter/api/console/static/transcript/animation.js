// A player for the pictures in matplotlib's `to_jshtml`, whose own player is a script.

import { button, h } from "../shared/dom.js";

const FRAME = /frames\[\d+\] = "(data:image\/(?:png|jpeg|svg\+xml);base64,[^"]*)"/g;
const INTERVAL = /new Animation\(frames, img_id, slider_id, ([\d.]+)/;
const SHORTEST_INTERVAL_MS = 20;

/** Null if the HTML has no pictures. */
export function animationPlayer(html) {
  const frames = Array.from(html.matchAll(FRAME), ([, url]) => url.replaceAll("\\\n", ""));
  if (!frames.length) return null;
  const interval = Math.max(Number(html.match(INTERVAL)?.[1]) || 0, SHORTEST_INTERVAL_MS);
  const [picture, place] = [h("img", { alt: "An animation" }), h("small")];
  const oninput = () => show(slider.valueAsNumber);
  const slider = h("input.grow", { type: "range", max: frames.length - 1, "aria-label": "Frame", oninput });
  const play = button("Play", toggle);
  let timer = null;

  function show(index) {
    [slider.value, picture.src, place.textContent] = [
      index,
      frames[index],
      `${index + 1} of ${frames.length}`,
    ];
  }

  function toggle() {
    clearInterval(timer);
    const step = () => (picture.isConnected ? show((slider.valueAsNumber + 1) % frames.length) : toggle());
    timer = timer === null ? setInterval(step, interval) : null;
    play.textContent = timer === null ? "Play" : "Pause";
  }

  show(0);
  return h("div.animation", {}, picture, h("div", {}, play, slider, place));
}
