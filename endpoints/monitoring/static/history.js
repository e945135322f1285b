// Turns the counters of /v1/status into deltas between polls.

export const SPAN_S = 60;
// Tokens come in bursts, so each point covers the last few polls.
const POLLS_PER_POINT = 3;
// A longer gap means that the tab was hidden or the daemon was down, so the lines break there.
const MAX_POLL_GAP_S = 5;

export class History {
  /** Oldest first: `{timeS, changes}`, where `changes` maps a model's id to its counter deltas and `span_s`. */
  points = [];
  #polls = [];

  add(timeS, models) {
    if (timeS - this.#polls.at(-1)?.timeS > MAX_POLL_GAP_S) this.#polls = [];
    const totals = new Map(models.map((model) => [model.id, model.totals]));
    const changes = new Map();
    for (const [id, now] of totals) {
      const fields = Object.keys(now);
      // A counter only falls when it is reset, as after a restart.
      for (const poll of this.#polls) {
        if (fields.some((field) => now[field] < poll.totals.get(id)?.[field])) poll.totals.delete(id);
      }
      const base = this.#polls.find((poll) => poll.totals.has(id));
      if (!base) continue;
      const deltas = fields.map((field) => [field, now[field] - base.totals.get(id)[field]]);
      changes.set(id, { ...Object.fromEntries(deltas), span_s: timeS - base.timeS });
    }
    this.#polls = [...this.#polls, { timeS, totals }].slice(-POLLS_PER_POINT);
    this.points = [...this.points, { timeS, changes }].filter((point) => timeS - point.timeS <= SPAN_S);
  }
}
