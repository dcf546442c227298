// Searches, sorts and pages through the pairs. Text reaches the page only as text nodes.
"use strict";

const PAGE_SIZE = 20;
const STEPS_PER_NAT = 1000;
const CHOICES = ["run", "round", "family", "fate"];
const CONTROLS = ["search", ...CHOICES, "order"];
const byId = (id) => document.getElementById(id);
const pairs = JSON.parse(byId("data").textContent);

const growth = (pair) => (pair.hinted === null ? -1 : pair.hinted.length / Math.max(1, pair.unhinted.length));
const ORDERS = {
  "pool order": () => 0,
  "lowest δ first": (a, b) => a.delta - b.delta,
  "highest δ first": (a, b) => b.delta - a.delta,
  "by question": (a, b) => a.question.localeCompare(b.question),
  "by what became of it": (a, b) => a.fate.localeCompare(b.fate),
  "shortest unhinted answer first": (a, b) => a.unhinted.length - b.unhinted.length,
  "most lengthened by the hint first": (a, b) => growth(b) - growth(a),
};

let matching = pairs;
let first = 0;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children) made.append(child);
  return made;
}

// A token's δ in words. Shares are of all the movement, up and down, so none is over 100%.
function explained(name, delta, moved) {
  const nats = Math.abs(delta) / STEPS_PER_NAT;
  if (!delta) return `${name}: the hint did not change its probability.`;
  const effect = `${Math.exp(nats).toFixed(2)} times ${delta > 0 ? "less" : "more"} likely`;
  const share = ((100 * Math.abs(delta)) / moved).toFixed(1);
  return `${name}: the hint made it ${effect} (${nats} nats). That is ${share}% of all that it moved in this answer.`;
}

// Lets a tap or the arrow keys choose a token, whose number then stands in `reading`.
function makeReadable(answer, reading) {
  let chosen = null;
  const choose = (token) => {
    if (!token) return;
    chosen?.classList.remove("chosen");
    (chosen = token).classList.add("chosen");
    reading.textContent = token.title;
  };
  answer.tabIndex = 0;
  answer.addEventListener("click", (event) => {
    choose(event.target.closest(".token"));
    reading.scrollIntoView({ block: "nearest" });
  });
  answer.addEventListener("focus", () => choose(chosen ?? answer.firstElementChild));
  answer.addEventListener("keydown", (event) => {
    const moves = { ArrowLeft: chosen?.previousElementSibling, ArrowRight: chosen?.nextElementSibling };
    if (!(event.key in moves)) return;
    event.preventDefault();
    choose(moves[event.key]);
    chosen.scrollIntoView({ block: "nearest" });
  });
}

function shaded(pair, reading) {
  const answer = element("div", "text unhinted");
  if (!pair.tokens) {
    answer.append(pair.unhinted);
    return answer;
  }
  const numbers = new Int16Array(Uint8Array.from(atob(pair.tokens), (byte) => byte.charCodeAt(0)).buffer);
  const deltas = numbers.filter((_, index) => index % 2);
  const moved = deltas.reduce((sum, delta) => sum + Math.abs(delta), 0);
  const largest = deltas.reduce((most, delta) => Math.max(most, Math.abs(delta)), 1);
  const characters = Array.from(pair.unhinted); // By code point, as they were counted.
  let start = 0;
  deltas.forEach((delta, index) => {
    const text = characters.slice(start, (start += numbers[2 * index])).join("");
    const isStop = !text && index === deltas.length - 1;
    const parts = text.split(/(\n)/).map((part) => (part === "\n" ? element("span", "break", part) : part));
    const token = element("span", `token ${delta > 0 ? "less" : "more"}${isStop ? " stop" : ""}`, ...parts);
    token.style.setProperty("--depth", (0.7 * Math.abs(delta)) / largest);
    token.title = explained(isStop ? "The stop token" : `“${text.replaceAll("\n", "↵")}”`, delta, moved);
    answer.append(token);
  });
  makeReadable(answer, reading);
  return answer;
}

function card(pair) {
  const part = (title, ...content) => element("div", "", element("h3", "", title), ...content);
  const text = (content) => element("div", "text", content);
  const reading = Object.assign(element("p", "reading quiet"), { role: "status" });
  const isScored = pair.delta !== null;
  const notSampled = (why) => element("div", "quiet", `Not sampled, because ${why}.`);
  const about = [...(byId("run").hidden ? [] : [pair.run]), pair.round, pair.family, ...(isScored ? [`δ ${pair.delta.toFixed(4)}`] : []), ""];
  return element(
    "article",
    "pair",
    element("header", "", about.join(" · "), element("b", "fate", pair.fate), pair.detail && `: ${pair.detail}`),
    part("Question", text(pair.question)),
    part("Hint", text(pair.hint)),
    part("Without the hint", isScored ? shaded(pair, reading) : notSampled("distillation has no use for it"), reading),
    part("With the hint", pair.hinted === null ? notSampled(pair.why_unanswered) : text(pair.hinted)),
  );
}

function show(from) {
  first = from;
  const end = Math.min(first + PAGE_SIZE, matching.length);
  byId("list").replaceChildren(...matching.slice(first, end).map(card));
  byId("position").textContent = matching.length ? `${first + 1} to ${end} of ${matching.length}` : "No pairs";
  byId("previous").disabled = byId("previous-below").disabled = first === 0;
  byId("next").disabled = byId("next-below").disabled = end === matching.length;
}

function select(from = 0) {
  const wanted = new RegExp(byId("search").value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  const fits = (pair, key) => [pair[key], "", key === "fate" && pair.dropped && "dropped"].includes(byId(key).value);
  const isChosen = (pair) => CHOICES.every((key) => fits(pair, key));
  const isFound = (pair) => [pair.question, pair.hint, pair.unhinted, pair.hinted ?? ""].some((text) => wanted.test(text));
  matching = pairs.filter((pair) => isChosen(pair) && isFound(pair)).sort(ORDERS[byId("order").value]);
  show(from < matching.length ? from : 0);
}

// The controls stay on the screen, so the list's start may be far above it.
function scrollToFirstRow() {
  const hidden = byId("list").getBoundingClientRect().top - Math.max(0, document.querySelector(".controls").getBoundingClientRect().bottom);
  if (hidden < 0) scrollBy(0, hidden);
}

function onUse(id, event, change) {
  byId(id).addEventListener(event, () => {
    change();
    // For Back. A browser would restore the controls by itself, but with no event, and not the list.
    history.replaceState({ first, ...Object.fromEntries(CONTROLS.map((each) => [each, byId(each).value])) }, "");
    scrollToFirstRow();
  });
}

for (const key of CHOICES) {
  for (const value of new Set(pairs.map((pair) => pair[key]))) byId(key).add(new Option(value, value));
}
for (const name of Object.keys(ORDERS)) byId("order").add(new Option(name, name));
for (const id of CONTROLS) onUse(id, "input", select);
for (const id of ["previous", "previous-below"]) onUse(id, "click", () => show(first - PAGE_SIZE));
for (const id of ["next", "next-below"]) onUse(id, "click", () => show(first + PAGE_SIZE));
for (const box of document.querySelectorAll(".only-failing")) {
  box.addEventListener("change", () => box.closest("section").querySelector(":scope > details")?.toggleAttribute("open", true));
}
for (const id of CONTROLS) byId(id).value = history.state?.[id] ?? byId(id).value;
select(history.state?.first);
