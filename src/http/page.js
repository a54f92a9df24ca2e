// Text from rows reaches the page only as text nodes, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en");

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const row = (...cells) => element("tr", "", ...cells.map((cell) => element("td", "", cell)));
const state = (isGood, text) => element("span", isGood ? "good" : "bad", text);

function age(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

function plot(title, values, format, cap) {
  const peak = Math.max(0, ...values);
  const top = cap ?? (peak || 1);
  const points = values.map((value, index) => `${(index / Math.max(values.length - 1, 1)) * 100},${100 - (value / top) * 100}`);
  const drawing = shape(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    shape("polygon", { class: "area", points: `0,100 ${points.join(" ")} 100,100` }),
    shape("polyline", { class: "line", points: points.join(" ") }),
  );
  const current = format(values.at(-1) ?? 0) + (cap ? ` of ${format(cap)}` : "");
  const note = `peak ${format(peak)} in the last ${age(Math.max(values.length, 1))}`;
  return element("div", "card", element("h2", "", title), element("strong", "", current), drawing, element("small", "", note));
}

function showVerdict(isGood, verdict, details, oldest) {
  byId("banner").className = isGood ? "good" : "bad";
  const outbox = new URLSearchParams(location.search).get("outbox");
  byId("verdict").textContent = outbox ? `${outbox}: ${verdict}` : verdict;
  byId("details").textContent = details;
  byId("oldest").textContent = oldest;
  document.title = `${verdict} · outbox-relay`;
}

function showPlots({ history, unconfirmed_limit, outbox }) {
  // They are of the whole process.
  if (outbox) return;
  const rates = history.slice(1).map((sample, index) => {
    const before = history[index];
    return (sample.published_total - before.published_total) / (sample.uptime_seconds - before.uptime_seconds);
  });
  byId("plots").replaceChildren(
    plot("Published a second", rates, count),
    plot("Backlog", history.map((sample) => sample.unpublished ?? 0), count),
    plot("Lag of the oldest due row", history.map((sample) => sample.oldest_age_seconds), age),
    plot("Unconfirmed", history.map((sample) => sample.unconfirmed), count, unconfirmed_limit),
  );
}

function showCounts({ counts, estimated, outboxes }) {
  const tile = (name) => {
    const isBad = counts[name] > 0 && (name === "dead" || name === "retrying");
    const figure = (estimated.includes(name) && counts[name] > 0 ? "≈ " : "") + count(counts[name]);
    return element("div", "card", element("h2", "", name), element("strong", isBad ? "bad" : "", figure));
  };
  const names = counts ? ["pending", "scheduled", "retrying", "held", "dead", ...(outboxes ? [] : ["published"])] : [];
  byId("counts").replaceChildren(...names.map(tile));
}

let shownOutboxes = "";
function showOutboxes({ outboxes, unlisted_outboxes, outboxes_elsewhere, is_inbox_only }) {
  // Redrawing would take a link away from under the pointer.
  if (!outboxes || is_inbox_only || JSON.stringify([outboxes, outboxes_elsewhere]) === shownOutboxes) return;
  shownOutboxes = JSON.stringify([outboxes, outboxes_elsewhere]);
  byId("many").hidden = false;
  const line = ({ outbox, duty, problem, counts, oldest_age_seconds }) =>
    row(
      Object.assign(element("a", "", outbox), { href: `?${new URLSearchParams({ outbox })}` }),
      ...["pending", "retrying", "held", "dead"].map((name) => count(counts[name])),
      oldest_age_seconds ? age(oldest_age_seconds) : "–",
      state(!problem, problem ?? duty),
    );
  byId("outboxes").replaceChildren(...outboxes.map(line));
  const others = [unlisted_outboxes && `${count(unlisted_outboxes)} more`, outboxes_elsewhere && `${count(outboxes_elsewhere)} with other replicas`];
  byId("others").textContent = others.filter(Boolean).join(", and ");
}

function showInbox({ inbox, is_inbox_only }) {
  byId("inbox").hidden = inbox.length === 0;
  for (const part of ["plots", "publishing"]) byId(part).style.display = is_inbox_only ? "none" : "";
  const line = ({ queue, is_owner, is_taking, problem, rows }) =>
    row(
      queue,
      ...["pending", "retrying", "held", "dead"].map((name) => (rows ? count(rows[name]) : "–")),
      rows?.oldest_age_seconds ? age(rows.oldest_age_seconds) : "–",
      state(!problem && !rows?.pause, rows?.pause ?? problem ?? (is_taking ? "taking" : is_owner ? "connecting" : "standing by")),
    );
  byId("queues").replaceChildren(...inbox.map(line));
}

function showPauses({ pauses = [] }) {
  byId("paused").hidden = pauses.length === 0;
  const line = ({ exchange, paused_by, paused_at, reason }) =>
    row(exchange === null ? "(all)" : exchange || "(default)", paused_by, new Date(paused_at).toLocaleString(), reason ?? "–");
  byId("pauses").replaceChildren(...pauses.map(line));
}

function showReplays({ replays = [] }) {
  byId("replaying").hidden = replays.length === 0;
  const line = ({ number, to_queue, sent, left, failed_id }) =>
    row(number, to_queue ?? "–", count(sent), count(left), failed_id === null ? "–" : `row ${failed_id} fails; see outbox-relay replay list`);
  byId("replays").replaceChildren(...replays.map(line));
}

function showShut({ shut = [] }) {
  byId("shut").hidden = shut.length === 0;
  const line = ({ destination: { exchange, routing_key, reason }, waiting, cure }) =>
    row(exchange || "(default)", routing_key ?? "(all)", reason, waiting === null ? "–" : count(waiting), `${cure}; its rows then go by themselves`);
  byId("destinations").replaceChildren(...shut.map(line));
}

let shownFailures = "";
function showFailures({ failures = [] }) {
  // Redrawing would take away a command that someone is selecting.
  if (JSON.stringify(failures) === shownFailures) return;
  shownFailures = JSON.stringify(failures);
  byId("failing").hidden = failures.length === 0;
  const line = ({ group, cure, command }) =>
    row(
      group.exchange || "(default)",
      group.routing_key,
      group.reason,
      count(group.retrying),
      count(group.dead),
      element("div", "", `First ${cure}. Then:`, element("code", "", command)),
    );
  byId("failures").replaceChildren(...failures.map(line));
}

function showLinks(status) {
  const { database, broker, ...others } = status.errors;
  const link = ({ name, error, blocked_reason, address }) =>
    row(
      status.brokers.length > 1 ? `broker ${name}` : "broker",
      state(!error && !blocked_reason, error ?? (blocked_reason ? `blocked: ${blocked_reason}` : `up, at ${address}`)),
    );
  byId("links").replaceChildren(
    ...(others.watching ? [] : [row("database", state(!database, database ?? "up"))]),
    ...status.brokers.map(link),
    ...(status.wakeups ? [row("wake-up", status.wakeups)] : []),
    ...Object.entries(others).map(([job, error]) => row(job, state(false, error))),
  );
  const line = ({ name, has_broker, problem, partitions }) =>
    row(
      name === status.name ? `${name} (this one)` : name,
      partitions.length ? `partition ${partitions.join(", ")}` : "standing by",
      state(has_broker && !problem, problem ?? (has_broker ? "has a broker" : "no broker")),
    );
  byId("roster").hidden = !status.replicas?.length;
  byId("replicas").replaceChildren(...(status.replicas ?? []).map(line));
}

function show(status) {
  const [worst, ...rest] = status.problems;
  const seconds = status.oldest_age_seconds;
  const oldest = !status.counts && !seconds ? "–" : seconds ? age(seconds) : "none";
  if (worst) showVerdict(false, worst, rest.join(" · "), oldest);
  else if (status.is_active) showVerdict(true, "All is well", "The links are up and no row is failing.", oldest);
  else showVerdict(true, "Standing by", "Another replica is at work; its page has the counts.", oldest);
  byId("identity").textContent = `outbox-relay ${status.version} · ${status.name}${status.outbox ? ` · ${status.outbox}` : ""}`;
  byId("all").hidden = !status.outbox;
  for (const part of [showCounts, showPlots, showOutboxes, showInbox, showPauses, showReplays, showShut, showFailures, showLinks]) part(status);
}

async function refresh() {
  try {
    const response = await fetch(`status.json${location.search}`, { signal: AbortSignal.timeout(5000) });
    if (response.status === 404) location.replace(".");
    show(await response.json());
  } catch {
    showVerdict(false, "The relay is not answering", "What is below is the last that it said.", "–");
  }
  setTimeout(refresh, 1000);
}

refresh();
