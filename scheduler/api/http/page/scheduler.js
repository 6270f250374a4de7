// Draws a scheduler's group.

const ORIGINS = { files: "weights from the files", held: "weights from held memory", kept: "weights kept" };
const OUTAGE = { begins: ["fault"], ends: ["recovered", "serving"] };

function drawDetails(status) {
  const { used, total } = status.kv_blocks;
  const fault = status.timeline.findLast(({ event }) => event === "fault");
  setText("model", status.model);
  const replaced = Object.keys(status.fallbacks).join(", ");
  const kernels = replaced && `safe paths for ${replaced}`;
  const cases = (status.tuning?.cards ?? []).flatMap((card) => Object.keys(card.cases)).length;
  const tuned = cases ? `kernels timed for ${number(cases)} shapes` : "";
  const weights = status.weights_id && `weights ${status.weights_id}`;
  const ids = [weights, `version ${status.version}`, `run ${status.run_id}`];
  const cache = status.kv_cache_dtype !== status.dtype && status.kv_cache_dtype && `${status.kv_cache_dtype} KV cache`;
  setText("about", joined(status.device, status.dtype, cache, kernels, tuned, ...ids));
  setText("kv", total ? `${((100 * used) / total).toFixed(1)}%` : "–");
  setText("blocks", total ? `${number(used)} of ${number(total)} blocks` : "not allocated");
  const { states } = status;
  setText("states", states?.total ? `${number(states.used)} of ${number(states.total)} recurrent states` : "");
  setText("epoch", number(status.epoch));
  setText("last-fault", fault ? `last fault ${clock(fault.time)}` : status.last_fault ? "no recent fault" : "no faults");
  setText("size", status.degraded ? `${status.shards.length} of ${status.full_size}` : "");
  setChildren("shards", [...status.missing.map(missingRow), ...[...status.shards, ...status.standbys].map(shardRow)]);
  setText("checks", status.checks ? checksText(status.checks) : "");
  byId("store").hidden = !status.kv_store;
  if (status.kv_store) drawStore(status.kv_store);
}

function drawStore(store) {
  setText("store-state", store.is_up ? "Connected" : "Unreachable");
  byId("store-state").dataset.tone = store.is_up ? "good" : "bad";
  const troubles = ["errors", "timeouts", "rejected_values", "recalls"].map(
    (name) => store[name] && `${name.replace("_", " ")}: ${number(store[name])}`,
  );
  const written = `${number(store.written_pages)} pages written, ${number(store.backlog_pages)} to write`;
  setText("store-facts", joined(`${number(store.fetched_tokens)} tokens fetched`, written, ...troubles));
}

function checksText({ interval_s, canary_age_s }) {
  if (!interval_s) return "The checks for silent faults are off.";
  const canary = canary_age_s === null ? "no canary has run yet" : `the last canary passed ${duration(canary_age_s)} ago`;
  return `Checks run every ${duration(interval_s)}; ${canary}.`;
}

function missingRow({ rank, address, reason, left_s, then, advice }) {
  const outlook = left_s === null ? sentence(then) : `In ${duration(left_s)} ${then}`;
  return element(
    "li",
    { className: "missing" },
    element("strong", {}, `Rank ${rank}`),
    element("span", { className: "badge", tone: "bad" }, "Missing"),
    element("span", {}, `${address}: ${reason}. ${outlook}. ${advice.replaceAll("`", "")}`),
  );
}

function shardRow({ rank, state, progress, pid, address, kernels, leaving, problem, slow, weights, unheld_reason }) {
  const name = rank === undefined ? "Standby" : `Rank ${rank}`;
  const held = joined(ORIGINS[weights], unheld_reason && `not held: ${unheld_reason}`);
  const facts = joined(pid && `pid ${pid}`, address, kernels && `${kernels} kernels`, held, leaving && "leaving", problem);
  const shown = slow && state === "ready" ? "slow" : state;
  const row = element(
    "li",
    {},
    element("strong", {}, name),
    element("span", { className: "badge", tone: toneOf(shown) }, joined(sentence(shown), progress)),
    element("span", { className: "quiet" }, facts),
  );
  if (progress) row.append(element("progress", { max: 100, value: parseFloat(progress), ariaLabel: name }));
  return row;
}

function wordsFor(entry) {
  const { event, rank, cause, path, detail, after_s } = entry;
  switch (event) {
    case "serving":
      return ["good", `Started in ${duration(after_s)}`];
    case "recovered":
      return ["good", `Recovered in ${duration(after_s)}`];
    case "resumed":
      return ["good", `Streams paused for ${duration(entry.pause_s)}`, pauseDetail(entry)];
    case "changed":
      return ["good", `Changed to ${entry.shards} of ${entry.of} shards in ${duration(after_s)}`];
    case "updated":
      return ["good", `Updated the weights in ${duration(after_s)}`, detail];
    case "update_refused":
      return ["bad", "An update was refused", "The log has the cause"];
    case "asleep":
      return ["plain", `Fell asleep in ${duration(after_s)}`];
    case "awake":
      return ["good", `Woke in ${duration(after_s)}`];
    case "shrunk":
      return ["bad", `Going on with ${entry.shards} of ${entry.of} shards`];
    case "shard_added":
    case "shard_drained":
      return ["plain", sentence(event.replace("_", " ")), detail];
    case "cache_lost":
      return ["plain", "Requests are prefilled again", detail];
    case "fault":
      return ["bad", `Fault${rank === null ? ", rank unknown" : ` at rank ${rank}`}: ${cause.replaceAll("_", " ")}`, detail];
    case "slow":
      return ["bad", `Rank ${rank} is slow`, `It takes ${entry.ratio.toFixed(1)} times its usual time`];
    case "mirror_damaged":
      return ["bad", `Rank ${rank} found damage in the KV mirror`, `Pages not used: ${number(entry.pages)}`];
    case "no_longer_slow":
      return ["good", `Rank ${rank} has its usual speed again`];
    case "fallback":
      return ["bad", `A safe path replaces ${path}`, detail];
    case "passed_over":
      return ["plain", `The kernel ${path} is passed over`, detail];
    case "standby_promoted":
      return ["plain", `A standby took over rank ${rank}`];
    default:
      return ["busy", sentence(event.replaceAll("_", " "))];
  }
}

function pauseDetail({ phases_s, kept_tokens, recomputed_tokens }) {
  const phases = Object.entries(phases_s).map(([phase, seconds]) => `${phase.replace("_", " ")} ${duration(seconds)}`);
  const tokens = `${number(kept_tokens)} tokens kept, ${number(recomputed_tokens)} recomputed`;
  return joined(tokens, phases.join(", "));
}
