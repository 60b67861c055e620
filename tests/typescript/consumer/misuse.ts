/** Never run. The compiler checks that the packed types refuse these mistakes. */

import type { Event, EventOf, Session } from "cellblock";

export async function mistakes(session: Session, event: Event, finished: EventOf<"command_finished">) {
  // @ts-expect-error: Not every event has a status.
  event.status;
  // @ts-expect-error: There is no such type.
  event.type === "finish";
  // @ts-expect-error: Only a stream has text.
  if (event.type === "output") event.output.text;
  // @ts-expect-error: It may be null.
  finished.exit_code.toFixed();
  // @ts-expect-error: The option is timeout_s.
  await session.run("1", { timeout: 1 });
  // @ts-expect-error: A handle's connection is not public.
  (await session.start("1")).connection;
}
