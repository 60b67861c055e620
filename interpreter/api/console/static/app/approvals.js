// What waits for an approver, oldest first. A click that was meant for one card never lands on another.

import { fill, h, keyedList } from "../shared/dom.js";
import { approvalCard } from "./approval-card.js";

export function approvalsView(context) {
  const list = h("ul.stack");
  const remark = h("p.empty");
  const tally = h("span.badge.waiting", { hidden: true });
  const element = h(
    "div.page.approvals",
    {},
    h("div.stack", {}, h("h1", {}, "Pending approvals"), list, remark),
  );
  const cards = new Map();
  const places = new WeakMap();

  /** Pauses each Approve that has moved. Reject stays, or an output that kept resizing could block all decisions. */
  function pauseMoved() {
    for (const { approve } of cards.values()) {
      const place = Math.round(approve.element.getBoundingClientRect().top + element.scrollTop);
      if (places.get(approve) !== place) approve.pause();
      places.set(approve, place);
    }
  }
  const sizes = new ResizeObserver(pauseMoved);
  sizes.observe(element);

  const draw = keyedList(list, (approval) => {
    const card = approvalCard(context, approval);
    cards.set(approval.id, card);
    sizes.observe(card.element);
    card.reject.pause();
    return card;
  });

  /** Forgets the cards that have gone, and pauses all others: even those above move, at the end of the page. */
  function forgetRemoved() {
    const removed = [...cards].filter(([, card]) => card.element.parentElement !== list);
    for (const [id, card] of removed) {
      cards.delete(id);
      sizes.unobserve(card.element);
    }
    if (!removed.length) return;
    for (const { approve, reject } of cards.values()) for (const choice of [approve, reject]) choice.pause();
  }

  async function refresh() {
    const { items, next } = await context.api.get("v1/approvals");
    draw(items);
    forgetRemoved();
    fill(tally, `${items.length}${next ? "+" : ""}`).hidden = !items.length;
    fill(
      remark,
      next ? "More will show as these are decided." : !items.length && "Nothing waits for approval.",
    );
  }
  return { element, link: h("a.tab", { href: "#/approvals" }, "Approvals", tally), refresh };
}
