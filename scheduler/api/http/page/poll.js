// Asks for /status each second, and for the key if the server wants one.

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
// A proxy may serve the page at /prefix as well as /prefix/.
const STATUS_URL = `${location.origin}${location.pathname.replace(/\/+$/, "")}/status`;

let runs = new Runs();
let key = withStorage((storage) => storage.getItem(STATUS_URL));
let problem = "";

// A browser that blocks storage throws, and then the key lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

async function poll() {
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch(STATUS_URL, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
    if (response.status === 401) return askForKey(key ? "The server refused that key." : "");
    const status = response.ok ? await response.json().catch(() => null) : null;
    problem = status?.run_id ? "" : `The reply (HTTP ${response.status}) was not the server's status.`;
    if (!problem) runs.hear(status);
  } catch {
    problem = "The server cannot be reached.";
  }
  if (problem) runs.miss();
  setTimeout(poll, POLL_MS);
  draw();
}

function draw() {
  const run = runs.shown;
  const trouble = problem || (runs.isSilent(run) ? "This run no longer answers here, though another does." : "");
  const age = run ? ` What is shown is from ${clock(run.heardAt)}.` : "";
  if (trouble) drawState("unreachable", `${trouble}${age} Still trying.`);
  else drawState(run.status.state === "serving" && run.status.degraded ? "degraded" : run.status.state);
  if (run) {
    drawChoice(runs);
    drawRun(run);
  }
}

function askForKey(refusal) {
  runs = new Runs();
  withStorage((storage) => storage.removeItem(STATUS_URL));
  drawState("locked");
  setText("model", "");
  setText("about", "");
  setText("refusal", refusal);
  byId("status").hidden = byId("choice").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[ -\xff]+$/.test(key)) return askForKey("That key has characters that an HTTP header cannot carry.");
  withStorage((storage) => storage.setItem(STATUS_URL, key));
  byId("login").hidden = true;
  drawState("connecting");
  poll();
});

byId("runs").addEventListener("change", (event) => {
  runs.choose(event.target.value);
  draw();
});

if (document.body.dataset.access === "key" && !key) {
  askForKey("");
} else {
  drawState("connecting");
  poll();
}
