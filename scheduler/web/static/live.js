// Keeps a page current by fetching it again and changing only what differs. Every page works without this.
"use strict";

const PERIOD_MS = 1500;
// A page that is slow to make is asked for less often, so that open tabs cannot load the scheduler.
const REST_PER_WORK = 10;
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
    // Appending keeps a selection in a growing log.
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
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

function showStatus(status) {
  const button = document.getElementById("live");
  if (!button) return;
  button.hidden = !document.querySelector("main").dataset.live;
  button.dataset.status = status;
  button.textContent = { live: "Live", paused: "Paused", away: "Reconnecting" }[status];
}

let paused = false;

async function refresh(main) {
  const reply = await fetch(main.dataset.live, { headers: { accept: "text/html" }, signal: AbortSignal.timeout(30000) });
  if (reply.redirected) return location.reload(); // The server has sent us to the login page.
  if (reply.status >= 500) throw new Error(reply.statusText);
  const page = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (paused) return;
  const scrolledUp = new Set(logs().filter((log) => !isAtEnd(log)));
  morph(main, prepare(page.querySelector("main")));
  document.title = page.title;
  for (const log of logs()) if (!scrolledUp.has(log)) log.scrollTop = log.scrollHeight;
}

async function keepCurrent(main) {
  let rest = PERIOD_MS;
  while (main.dataset.live) {
    await new Promise((wake) => setTimeout(wake, rest));
    if (paused || document.hidden) continue;
    const began = performance.now();
    const status = await refresh(main).then(() => "live", () => "away");
    showStatus(paused ? "paused" : status);
    rest = Math.min(Math.max(PERIOD_MS, REST_PER_WORK * (performance.now() - began)), 20000);
  }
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
  if (button?.id === "live") showStatus((paused = !paused) ? "paused" : "live");
});

document.addEventListener("keydown", (event) => {
  const field = document.querySelector(".filters input:not([type=hidden])");
  if (event.key === "/" && field && !event.target.matches("input, select") && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    field.select();
  }
});

// Leaves empty filters out of the address, which people pass around.
document.addEventListener("formdata", (event) => {
  const filled = [...event.formData].filter(([, value]) => value);
  for (const name of new Set(event.formData.keys())) event.formData.delete(name);
  for (const [name, value] of filled) event.formData.append(name, value);
}, true);

document.addEventListener("DOMContentLoaded", () => {
  const main = prepare(document.querySelector("main"));
  for (const log of logs()) log.scrollTop = log.scrollHeight;
  showStatus("live");
  keepCurrent(main);
});
