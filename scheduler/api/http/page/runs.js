// What has been heard from each run. One address may lead to several replicas, or to a server that restarts.

const HISTORY_MS = 300_000;
const LONGEST_GAP_MS = 20_000;

class Runs {
  all = new Map();
  shown = null;
  #chosen = false;

  hear(status) {
    const run = this.all.get(status.run_id) ?? { samples: [] };
    const time = Date.parse(status.time);
    const from = Date.parse(run.status?.time);
    if (time < from) run.samples = [];
    if (time > from && time - from <= LONGEST_GAP_MS) {
      const rate = ((status.generated_tokens - run.status.generated_tokens) * 1000) / (time - from);
      run.samples.push({ from, time, rate });
    }
    run.samples = run.samples.filter((sample) => time - sample.from <= HISTORY_MS);
    this.all.set(status.run_id, run);
    this.miss();
    Object.assign(run, { status, heardAt: Date.now(), missed: 0 });

    if (!this.shown || (!this.#chosen && this.isSilent(this.shown))) this.shown = run;
    for (const [id, other] of this.all) {
      if (other !== this.shown && Date.now() - other.heardAt > HISTORY_MS) this.all.delete(id);
    }
  }

  miss() {
    for (const run of this.all.values()) run.missed += 1;
  }

  // Each replica gets two turns of a round robin, so that the page does not flit between them.
  isSilent(run) {
    return run.missed > 2 * this.all.size;
  }

  choose(id) {
    this.shown = this.all.get(id);
    this.#chosen = true;
  }
}
