// Every page works without this. It adds the reader's zone, the theme switch, live pages and arrow keys.
"use strict";

const LIVE_MILLISECONDS = 1500;
const root = document.documentElement;
const inReadersZone = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

function localizeTimes(within) {
  for (const time of within.querySelectorAll("time[datetime]")) {
    const moment = new Date(time.dateTime);
    if (Number.isNaN(moment.valueOf())) continue;
    time.textContent = inReadersZone.format(moment);
    time.title = moment.toString();
  }
  // An <option> can hold no <time>, so its text begins with one.
  for (const option of within.querySelectorAll("option[data-time]")) {
    option.text = option.text.replace(/^.*? UTC/, inReadersZone.format(new Date(option.dataset.time)));
  }
}

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = localStorage.theme = dark ? "light" : "dark";
}

// While a page has a [data-live], each [data-region] is replaced by the one of the same id in a fresh copy.
async function stayLive() {
  const regions = () => [...document.querySelectorAll("[data-region]")];
  const served = new Map(regions().map((region) => [region.id, region.outerHTML]));
  while (document.querySelector("[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, LIVE_MILLISECONDS));
    if (document.hidden) continue;
    const answer = await fetch(location.href).catch(() => null);
    const html = answer?.ok && (await answer.text().catch(() => null));
    document.getElementById("offline").hidden = Boolean(html);
    if (!html) continue;
    if (answer.redirected) return location.replace(answer.url);
    const fresh = new DOMParser().parseFromString(html, "text/html");
    for (const region of regions()) {
      const next = fresh.getElementById(region.id);
      if (!next || next.outerHTML === served.get(region.id) || region.matches("form:focus-within")) continue;
      served.set(region.id, next.outerHTML);
      replaceKeepingPlace(region, next);
    }
  }
}

function replaceKeepingPlace(region, next) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const scrolled = [...region.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  const same = (other) => other.getAttribute("href") === focused.getAttribute("href") && other.id === focused.id;
  region.replaceWith(next);
  next.querySelectorAll(".scroll").forEach((box, n) => (box.scrollLeft = scrolled[n] ?? 0));
  localizeTimes(next);
  makeGridsOneStop(next);
  if (focused) [...next.querySelectorAll(focused.tagName)].find(same)?.focus({ preventScroll: true });
}

// Tab stops once in a [data-grid], and the arrow keys move among its cells.
function makeGridsOneStop(within) {
  for (const grid of within.querySelectorAll("[data-grid]")) {
    const cells = [...grid.querySelectorAll("a.cell")];
    const stopAt = (stop) => cells.forEach((cell) => (cell.tabIndex = cell === stop ? 0 : -1));
    stopAt(grid.querySelector("a.cell.harm") ?? grid.querySelector("a.cell.failed") ?? cells[0]);
    grid.addEventListener("focusin", ({ target }) => cells.includes(target) && stopAt(target));
    grid.addEventListener("keydown", (event) => moveInGrid(cells, event));
  }
}

function moveInGrid(cells, event) {
  const at = cells.indexOf(event.target);
  if (at < 0 || event.altKey || event.ctrlKey || event.metaKey) return;
  const rowOf = (cell) => cells.filter((other) => other.closest("tr") === cell?.closest("tr"));
  const row = rowOf(event.target);
  const column = row.indexOf(event.target);
  const inColumn = (other) => other[column] ?? other.at(-1);
  const moves = {
    ArrowLeft: () => cells[at - 1],
    ArrowRight: () => cells[at + 1],
    ArrowUp: () => inColumn(rowOf(cells[at - column - 1])),
    ArrowDown: () => inColumn(rowOf(cells[at - column + row.length])),
    Home: () => row[0],
    End: () => row.at(-1),
  };
  if (!(event.key in moves)) return;
  event.preventDefault();
  moves[event.key]()?.focus();
}

if (localStorage.theme) root.dataset.theme = localStorage.theme;

addEventListener("DOMContentLoaded", () => {
  stayLive();
  localizeTimes(document);
  makeGridsOneStop(document);
  document.getElementById("theme").addEventListener("click", switchTheme);
});
