// Draws a run. Text from the server goes only into text nodes.

const TONES = {
  good: ["serving", "ready", "idle"],
  bad: ["exited", "lost", "unreachable", "stopping", "slow"],
  plain: ["locked"],
};

const ORIGINS = { files: "weights from the files", held: "weights from held memory", kept: "weights kept" };

const byId = (id) => document.getElementById(id);
const number = (value) => Math.round(value).toLocaleString("en");
const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const duration = (s) => (s < 120 ? `${s.toFixed(s < 1 ? 2 : 1)} s` : `${number(s / 60)} min`);
const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "busy";
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function clock(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "medium" });
}

function element(tag, properties, ...children) {
  const { tone, ...rest } = properties;
  const made = Object.assign(document.createElement(tag), rest);
  if (tone) made.dataset.tone = tone;
  made.append(...children);
  return made;
}

// What has not changed is left alone, so that a selection survives and a screen reader stays quiet.
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function setChildren(id, children) {
  const old = byId(id).children;
  if (old.length !== children.length || children.some((child, index) => !child.isEqualNode(old[index]))) {
    byId(id).replaceChildren(...children);
  }
}

function drawState(state, notice = "") {
  setText("state", sentence(state));
  byId("state").dataset.tone = toneOf(state);
  document.title = `${sentence(state)} · Phalanx`;
  setText("notice", notice);
  byId("notice").hidden = !notice;
  byId("status").classList.toggle("stale", Boolean(notice));
}

function drawChoice(runs) {
  byId("choice").hidden = runs.all.size < 2;
  const label = (id, run) => `run ${id}: ${runs.isSilent(run) ? "not answering" : run.status.state}`;
  setChildren("runs", [...runs.all].map(([id, run]) => element("option", { value: id }, label(id, run))));
  byId("runs").value = runs.shown.status.run_id;
}

function drawRun(run) {
  const { status } = run;
  const { used, total } = status.kv_blocks;
  const latest = run.samples.at(-1);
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
  setText("rate", latest?.time === Date.parse(status.time) ? number(latest.rate) : "–");
  setText("generated", `${number(status.generated_tokens)} since launch`);
  setText("running", number(status.requests.running));
  setText("waiting", `${number(status.requests.waiting)} waiting`);
  setText("kv", total ? `${((100 * used) / total).toFixed(1)}%` : "–");
  setText("blocks", total ? `${number(used)} of ${number(total)} blocks` : "not allocated");
  const { states } = status;
  setText("states", states?.total ? `${number(states.used)} of ${number(states.total)} recurrent states` : "");
  setText("epoch", number(status.epoch));
  setText("last-fault", fault ? `last fault ${clock(fault.time)}` : status.last_fault ? "no recent fault" : "no faults");
  setText("size", status.degraded ? `${status.shards.length} of ${status.full_size}` : "");
  setChildren("shards", [...status.missing.map(missingRow), ...[...status.shards, ...status.standbys].map(shardRow)]);
  setText("checks", status.checks ? checksText(status.checks) : "");
  const rows = status.timeline.map(timelineRow).reverse();
  setChildren("timeline", rows.length ? rows : [element("li", { className: "quiet" }, "Nothing yet.")]);
  drawChart(run);
  byId("status").hidden = false;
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

function timelineRow(entry) {
  const [tone, title, detail] = wordsFor(entry);
  return element(
    "li",
    {},
    element("strong", { tone }, title),
    element("time", { className: "quiet", dateTime: entry.time }, clock(entry.time)),
    element("p", { className: "quiet" }, joined(`Epoch ${entry.epoch}`, detail)),
  );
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
