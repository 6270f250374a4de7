// Draws what the pages of a scheduler and of a gateway share. Text from the server goes only into text nodes.

const TONES = {
  good: ["serving", "ready", "idle"],
  bad: ["exited", "lost", "unreachable", "stopping", "slow", "down"],
  plain: ["locked", "sleeping"],
};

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
  const latest = run.samples.at(-1);
  setText("rate", latest?.time === Date.parse(status.time) ? number(latest.rate) : "–");
  setText("generated", `${number(status.generated_tokens)} since launch`);
  setText("running", number(status.requests.running));
  setText("waiting", `${number(status.requests.waiting)} waiting`);
  drawDetails(status);
  const rows = status.timeline.map(timelineRow).reverse();
  setChildren("timeline", rows.length ? rows : [element("li", { className: "quiet" }, "Nothing yet.")]);
  drawChart(run);
  byId("status").hidden = false;
}

function timelineRow(entry) {
  const [tone, title, detail] = wordsFor(entry);
  return element(
    "li",
    {},
    element("strong", { tone }, title),
    element("time", { className: "quiet", dateTime: entry.time }, clock(entry.time)),
    element("p", { className: "quiet" }, joined(entry.epoch !== undefined && `Epoch ${entry.epoch}`, detail)),
  );
}
