// Draws a gateway's fleet.

const OUTAGE = { begins: ["no_replica"], ends: ["serving"] };
const MOVES = {
  lost: "It was lost",
  recovering: "Its recovery took too long",
  draining: "It is draining",
  removed: "It is no longer listed",
  refused: "It was full, or gave them up",
};

const sum = (values) => values.reduce((a, b) => a + b, 0);
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (used, total) => `${((100 * used) / total).toFixed(1)}%`;

function drawDetails(status) {
  const { replicas } = status;
  const move = status.timeline.findLast(({ event }) => event === "moved");
  const [used, total] = ["used", "total"].map((part) => sum(replicas.map(({ kv_tokens }) => kv_tokens[part])));
  const moves = sum(Object.values(status.moves));
  setText("model", status.models.join(", ") || "No model yet");
  setText("about", joined("gateway", `version ${status.version}`, `run ${status.run_id}`));
  setText("ready", `${number(replicas.filter(({ state }) => state === "ready").length)} of ${number(replicas.length)}`);
  setText("kv", total ? `${percent(used, total)} of their KV cache in use` : "");
  setText("moves", number(moves));
  setText("last-move", move ? `last move ${clock(move.time)}` : moves ? "no recent move" : "no moves");
  const none = element("li", { className: "quiet" }, "No name in --replicas has resolved yet.");
  setChildren("replicas", replicas.length ? replicas.map(replicaRow) : [none]);
}

function replicaRow(replica) {
  const { state, requests, kv_tokens, faults } = replica;
  const serves = joined(
    replica.models[0],
    replica.weights_id && `weights ${replica.weights_id}`,
    replica.version && `version ${replica.version}`,
  );
  const load = joined(
    `${counted(replica.streams, "stream")} from here`,
    `${number(requests.running)} running, ${number(requests.waiting)} waiting`,
    kv_tokens.total && `KV ${percent(kv_tokens.used, kv_tokens.total)}`,
    replica.shards && counted(replica.shards, "shard"),
    faults && counted(faults, "fault"),
  );
  const facts = joined(state !== "down" && load, replica.reason && sentence(replica.reason), !replica.listed && "no longer listed");
  return element(
    "li",
    {},
    element("strong", {}, replica.address),
    element("span", { className: "badge", tone: toneOf(state) }, sentence(state)),
    element("span", { className: "quiet" }, serves),
    element("p", { className: "quiet" }, facts),
  );
}

function wordsFor({ event, replica, reason, streams, count, pause_s }) {
  switch (event) {
    case "serving":
      return ["good", "Serving"];
    case "no_replica":
      return ["bad", "No replica is ready", "Requests wait for one"];
    case "replica_lost":
      return ["bad", `${replica} is lost`, joined(reason && sentence(reason), counted(streams, "stream"))];
    case "moved":
      return ["plain", `${counted(streams, "stream")} left ${replica}`, MOVES[reason]];
    case "resumed":
      return ["good", `${counted(count, "request")} resumed`, `The longest took ${duration(pause_s)} after its move`];
    case "banned":
      return ["bad", `${counted(count, "request")} refused for crashing replicas`];
    case "wait_expired":
      return ["bad", `${counted(count, "request")} failed for lack of a replica`];
    default: {
      const state = event.replace("replica_", "");
      return [["down", "removed"].includes(state) ? "plain" : toneOf(state), `${replica} is ${state}`, reason && sentence(reason)];
    }
  }
}
