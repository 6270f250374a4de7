// The throughput chart, in a box of 1000 by 100.

function drawChart({ samples, status }) {
  const now = Date.parse(status.time);
  const seconds = Math.max(30, (now - (samples[0]?.time ?? now)) / 1000);
  const top = roundUp(Math.max(10, ...samples.map((sample) => sample.rate)));
  const x = (time) => Math.max(0, 1000 - (now - time) / seconds).toFixed(1);
  const y = (rate) => (100 - (100 * rate) / top).toFixed(1);
  const draw = (id, parts) => document.getElementById(id).setAttribute("d", parts.join(""));

  const stretches = [];
  samples.forEach((sample, index) => {
    if (sample.from !== samples[index - 1]?.time) stretches.push([]);
    stretches.at(-1).push(sample);
  });
  const trace = (stretch) => `M${stretch.map(({ time, rate }) => `${x(time)} ${y(rate)}`).join("L")}`;
  draw("line", stretches.map(trace));
  draw("area", stretches.map((stretch) => `${trace(stretch)}V100H${x(stretch[0].time)}Z`));
  draw("outages", outages(status).map(([from, to]) => `M${x(from)} 0H${x(to)}V100H${x(from)}Z`));
  setText("top", number(top));
  setText("middle", number(top / 2));
  setText("since", seconds < 120 ? `${number(seconds)} s ago` : `${number(seconds / 60)} min ago`);
}

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => unit * step >= value);
}

function outages({ timeline, time: now }) {
  const spans = [];
  let since = null;
  for (const { event, time } of timeline) {
    if (OUTAGE.begins.includes(event)) since ??= time;
    if (since && OUTAGE.ends.includes(event)) {
      spans.push([since, time]);
      since = null;
    }
  }
  if (since) spans.push([since, now]);
  return spans.map((span) => span.map(Date.parse));
}
