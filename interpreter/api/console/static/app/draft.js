// What is in a session's box, kept in the tab so that it outlasts a reload and a new sign-in.

const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export class Draft {
  text = "";
  language = "python";
  /** The last request that got no answer, and its Idempotency-Key. */
  unanswered = null;
  #name;

  constructor(sessionId) {
    this.#name = `cellblock-box ${sessionId}`;
    Object.assign(this, JSON.parse(sessionStorage.getItem(this.#name)));
  }

  update(changes) {
    Object.assign(this, changes);
    try {
      sessionStorage.setItem(this.#name, JSON.stringify(this));
    } catch {
      // Too large to keep. An older draft must not come back in its place.
      sessionStorage.removeItem(this.#name);
    }
  }

  isUnanswered(request) {
    return this.unanswered?.body === JSON.stringify(request);
  }

  /** The same key as last time if this request got no answer then, so that it runs only once. */
  keyFor(request) {
    if (!this.isUnanswered(request))
      this.update({ unanswered: { body: JSON.stringify(request), key: newKey() } });
    return this.unanswered.key;
  }
}
