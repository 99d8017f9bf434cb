// Keeps a page current by fetching it again and changing only what differs. Every page works without this.
"use strict";

const PERIOD_MS = 1500;
// A page that is slow to make is asked for less often, so that open tabs cannot load the scheduler.
const REST_PER_WORK = 10;
// A reply that is this late means that the page may be out of date.
const LATE_MS = 3000;
// A log keeps about this many characters, or up to the larger number while someone reads it.
const LOG_CHARS = 64 * 1024;
const HELD_LOG_CHARS = 2 * 1024 * 1024;
const root = document.documentElement;

function stored(key, value) {
  try {
    if (value) localStorage.setItem(key, value);
    return localStorage.getItem(key);
  } catch {
    return null; // Storage is switched off.
  }
}

root.classList.add("scripted");
if (stored("theme")) root.dataset.theme = stored("theme");

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  stored("theme", root.dataset.theme);
}

function localiseTimes(within) {
  const format = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
  for (const time of within.querySelectorAll("time")) {
    time.title = format.format(new Date(time.dateTime));
    if (time.classList.contains("absolute")) time.textContent = time.title;
  }
}

// Two nodes with the same key are treated as one node. A form's key includes its action, so no form changes its target.
const keyOf = (node) => [node.nodeName, node.getAttribute?.("id"), node.getAttribute?.("action")].join(" ");

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    // A selection survives in the part that stays the same.
    const [before, after] = [old.data, fresh.data];
    if (before === after) return;
    let same = 0;
    while (same < before.length && before[same] === after[same]) same++;
    old.replaceData(same, before.length - same, after.slice(same));
    return;
  }
  if (old.isEqualNode(fresh) || old.hasAttribute("data-keep")) return;
  if (old.nodeName === "DETAILS") fresh.open = old.open;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);

  const unused = Map.groupBy([...old.childNodes], keyOf);
  const pairs = [...fresh.childNodes].map((child) => [unused.get(keyOf(child))?.shift(), child]);
  for (const left of unused.values()) left.forEach((node) => node.remove());
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) morph(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

function dropBlanks(within) {
  const walker = document.createTreeWalker(within, NodeFilter.SHOW_TEXT);
  const blanks = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (/^\n\s*$/.test(node.data) && !node.parentElement.closest("pre")) blanks.push(node);
  }
  blanks.forEach((node) => node.remove());
}

function prepare(main) {
  dropBlanks(main);
  localiseTimes(main);
  return main;
}

const logs = () => [...document.querySelectorAll("pre.log")];
const isAtEnd = (log) => log.scrollHeight - log.scrollTop - log.clientHeight < 24;

const isSelected = (log) => !getSelection().isCollapsed && getSelection().containsNode(log, true);

// A refresh of a log with `data-appends` has only the new pieces. This puts the earlier ones in front of them.
function carryOver(log, fresh, isHeld) {
  // The line that had no end yet goes on in the first new piece. If text was skipped, it stays as it was.
  const [open, first] = [log.querySelector(".open"), fresh.firstElementChild];
  if (open && first?.matches(".gap")) {
    open.className = "";
    open.firstChild.appendData("\n");
  } else if (open && first) open.id = first.id;
  const pieces = [...log.children].filter((piece) => !piece.matches(".open") && !fresh.children[piece.id]);
  const gap = Object.assign(document.createElement("span"), { className: "gap" });
  let room = (isHeld ? HELD_LOG_CHARS : LOG_CHARS) - fresh.textContent.length;
  const fits = (piece) => {
    const hadRoom = room > 0;
    room -= piece.textContent.length;
    return hadRoom;
  };
  // A reader's text must not move, so then the newest pieces go, and otherwise the oldest.
  const kept = isHeld ? pieces.filter(fits) : pieces.toReversed().filter(fits).reverse();
  const copies = kept.map((piece) => piece.cloneNode(true));
  if (kept.length < pieces.length) isHeld ? copies.push(gap) : copies.unshift(gap);
  fresh.prepend(...copies);
  for (const twin of fresh.querySelectorAll(".gap + .gap")) twin.remove();
}

let paused = false;
let connection = "live";

function showStatus(latest = connection) {
  connection = latest;
  const button = document.getElementById("live");
  if (!button) return;
  const isFull = connection === "live" && document.querySelector("[data-full]");
  const status = paused ? "paused" : isFull ? "full" : connection;
  button.hidden = !document.querySelector("main").dataset.live;
  button.dataset.status = status;
  button.textContent = { live: "Live", paused: "Paused", waiting: "Waiting", away: "Reconnecting", full: "Log full" }[status];
}

async function refresh(main) {
  const reply = await fetch(main.dataset.live, { headers: { accept: "text/html" }, signal: AbortSignal.timeout(30000) });
  if (reply.redirected) return location.reload(); // The server has sent us to the login page.
  if (reply.status >= 500) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (paused) return;
  const held = new Set(logs().filter((log) => !isAtEnd(log) || isSelected(log)));
  for (const fresh of page.querySelectorAll("pre[data-appends]")) {
    const log = document.getElementById(fresh.id);
    if (log) carryOver(log, fresh, held.has(log));
  }
  morph(main, prepare(page.querySelector("main")));
  document.title = page.title;
  for (const log of logs()) if (!held.has(log)) log.scrollTop = log.scrollHeight;
}

async function keepCurrent(main) {
  let [rest, took] = [PERIOD_MS, 0];
  while (main.dataset.live) {
    await new Promise((wake) => setTimeout(wake, rest));
    if (paused || document.hidden) continue;
    const [began, tookBefore] = [performance.now(), took];
    const late = setTimeout(() => connection === "live" && showStatus("waiting"), LATE_MS);
    showStatus(await refresh(main).then(() => "live", () => "away"));
    clearTimeout(late);
    took = performance.now() - began;
    // One slow reply may have been an outage, so it takes two to slow the page down.
    rest = Math.min(Math.max(PERIOD_MS, REST_PER_WORK * Math.min(took, tookBefore)), 20000);
  }
}

// A tab takes along what has been typed into the filters, even if that was not sent yet.
function addFilters(tab) {
  const form = document.querySelector("form.filters");
  if (!form || new URL(form.action).pathname !== tab.pathname) return;
  const query = new URLSearchParams(tab.search);
  const fields = [...form.querySelectorAll("[name]:not([type=hidden])")];
  for (const field of fields) query.delete(field.name);
  for (const field of fields) if (field.type === "checkbox" ? field.checked : field.value) query.append(field.name, field.value);
  tab.search = query.toString();
}

function readChart(event) {
  const plot = event.target.closest?.(".plot");
  const readings = plot ? JSON.parse(plot.dataset.readings) : [];
  if (!readings.length) return;
  const box = plot.getBoundingClientRect();
  const wanted = (100 * (event.clientX - box.left)) / box.width;
  const [x, text] = readings.reduce((a, b) => (Math.abs(b[0] - wanted) < Math.abs(a[0] - wanted) ? b : a));
  const cursor = plot.querySelector(".cursor");
  cursor.style.left = `${x}%`;
  cursor.classList.toggle("late", x > 50);
  cursor.dataset.text = text;
}

document.addEventListener("pointermove", readChart);

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button?.id === "theme") switchTheme();
  if (button?.id === "live") {
    paused = !paused;
    showStatus();
  }
  // The second half of a double click would act again, or press whatever the first has put under the pointer.
  if (event.detail > 1 && button?.closest("main")) event.preventDefault();
  const tab = event.target.closest(".tabs a");
  if (tab) addFilters(tab);
});

document.addEventListener("keydown", (event) => {
  const field = document.querySelector(".filters input:not([type=hidden])");
  if (event.key === "/" && field && !event.target.matches("input, select") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    field.select();
  }
});

// A page that comes back from the browser's memory has a form id that may have been used.
addEventListener("pageshow", (event) => event.persisted && document.querySelector("[name=request]") && location.reload());

// Leaves empty filters out of the address, which people pass around.
document.addEventListener("formdata", (event) => {
  const filled = [...event.formData].filter(([, value]) => value);
  for (const name of new Set(event.formData.keys())) event.formData.delete(name);
  for (const [name, value] of filled) event.formData.append(name, value);
}, true);

document.addEventListener("DOMContentLoaded", () => {
  const main = prepare(document.querySelector("main"));
  for (const log of logs()) log.scrollTop = log.scrollHeight;
  showStatus();
  keepCurrent(main);
});
