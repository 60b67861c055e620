// <cellblock-transcript session="…" token="…">: a session, live. docs/console.md is its manual.

import { Api } from "./shared/api.js";
import { button, fill, h } from "./shared/dom.js";
import { spoken } from "./shared/words.js";
import { Entries } from "./transcript/entries.js";
import { Feed } from "./transcript/feed.js";

const EVENTS_SHOWN = 20_000;
const ENTRIES_SHOWN = 200;
const EARLIER_FACTOR = 4;
const NEAR_END_PX = 40;

class Transcript extends HTMLElement {
  static observedAttributes = ["session", "token"];
  #session;
  #api = new Api(null);
  #feed;
  #entries;
  #reach = 1;
  #skippedEvents = 0;
  #isPaintDue = false;
  #isAtEnd = true;
  #scrolledTo = 0;
  #banner = h("p.banner", { role: "status", hidden: true });
  #announcer = h("p.unseen", { role: "status" });
  #earlier = button("Show earlier", () => this.#showEarlier(), ".link.earlier", { hidden: true });
  #content = h("div.content");
  #scroller = h("div.scroller", { tabindex: 0, role: "region", "aria-label": "Transcript" }, this.#content);

  constructor() {
    super();
    const sheet = (name) => h("link", { rel: "stylesheet", href: new URL(name, import.meta.url) });
    const sheets = ["shared/base.css", "transcript/transcript.css"].map(sheet);
    this.attachShadow({ mode: "open" }).append(...sheets, this.#banner, this.#scroller, this.#announcer);
    this.#scroller.addEventListener("scroll", () => this.#onScroll());
    const sizes = new ResizeObserver(() => this.#keepToEnd());
    sizes.observe(this.#content);
    sizes.observe(this.#scroller);
    // Properties that were set before this module had loaded hide the accessors.
    for (const name of Transcript.observedAttributes.filter((name) => Object.hasOwn(this, name))) {
      const value = this[name];
      delete this[name];
      this[name] = value;
    }
  }

  get session() {
    return this.#session;
  }

  set session(session) {
    if (session === this.#session) return;
    this.#session = session;
    this.#reach = 1;
    this.#startAnew();
  }

  /** A new token takes over at the cursor. */
  set token(token) {
    this.#api.token = token;
    this.#follow();
  }

  attributeChangedCallback(name, _, value) {
    this[name] = value;
  }

  connectedCallback() {
    this.#follow();
  }

  disconnectedCallback() {
    this.#feed?.stop();
  }

  /** Shows an execution that this page has sent, while it is still queued. */
  expect(execution) {
    this.#entries?.expect(execution, { isOwn: true });
    this.#isAtEnd = true;
    this.#paintSoon();
  }

  /** The code of the cells and commands that are shown, oldest first. */
  get sources() {
    return this.#entries?.sources ?? [];
  }

  #startAnew() {
    this.#feed?.stop();
    this.#entries = null;
    fill(this.#content);
    this.#feed = new Feed(this.#session, EVENTS_SHOWN * this.#reach, {
      onStart: (session, cursor) => {
        this.#skippedEvents = cursor;
        this.#entries = new Entries(this.#api, session.id, ENTRIES_SHOWN * this.#reach);
        fill(this.#content, this.#earlier, this.#entries.element);
      },
      onConnect: ({ mayRun, waiting }) => {
        this.#content.classList.toggle("read-only", !mayRun);
        for (const job of waiting) this.#entries.expect(job, { isOwn: false });
      },
      onEvent: (event) => this.#take(event),
      onState: (state, message) => this.#setState(state, message),
    });
    this.#follow();
  }

  #follow() {
    if (this.isConnected && this.#session && this.#api.token) this.#feed.follow(this.#api);
    else this.#feed?.stop();
  }

  #showEarlier() {
    this.#reach *= EARLIER_FACTOR;
    this.#isAtEnd = false;
    this.#startAnew();
    this.#scroller.focus();
  }

  #take(event) {
    this.#entries.take(event);
    if (this.getAttribute("state") !== "live") return;
    if (event.status) this.#announcer.textContent = `Ended: ${spoken(event.status)}`;
    this.#paintSoon();
    this.dispatchEvent(new CustomEvent("cellblock-event", { detail: event }));
  }

  #setState(state, message) {
    if (state === this.getAttribute("state") && !message) return;
    this.setAttribute("state", state);
    fill(this.#banner, message).hidden = !message;
    // What is loaded is drawn once, at its end.
    if (state !== "loading") this.#paintSoon();
    this.dispatchEvent(new CustomEvent("cellblock-state", { detail: { state, message } }));
  }

  #paintSoon() {
    if (this.#isPaintDue) return;
    this.#isPaintDue = true;
    requestAnimationFrame(() => {
      this.#isPaintDue = false;
      this.#entries?.paint();
      this.#earlier.hidden = !(this.#skippedEvents || this.#entries?.hasDroppedSome);
      this.#keepToEnd();
    });
  }

  #onScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.#isAtEnd = scrollTop > 0 || this.#isAtEnd;
    else if (scrollTop < this.#scrolledTo) this.#isAtEnd = false;
    this.#scrolledTo = scrollTop;
  }

  #keepToEnd() {
    if (!this.#isAtEnd) return;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#scrolledTo = this.#scroller.scrollTop;
  }
}

customElements.define("cellblock-transcript", Transcript);
