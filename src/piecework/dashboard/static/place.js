// The reader's place in a list that has the newest first, by the ids of its rows.

import { tickedJobs } from "./ticks.js";

const idOf = (row) => Number(row.id.split("-").pop());
const topOf = (row) => row.getBoundingClientRect().top;

function rows() {
  if (!document.querySelector(".pager")) return [];
  return [...document.querySelectorAll("[data-hold] :is(tr, article)[id]")].filter((row) => Number.isInteger(idOf(row)));
}

export const isScrolledIntoList = () => rows().slice(0, 1).some((row) => topOf(row) < 0);

export function notePlace() {
  const inView = rows().filter((row) => row.getBoundingClientRect().bottom > 0 && topOf(row) < innerHeight);
  if (!inView.length) return null;
  const oldest = Math.min(...inView.map(idOf), ...tickedJobs());
  return { newest: idOf(rows()[0]), oldest, row: idOf(inView[0]), top: topOf(inView[0]) };
}

// If newer rows have pushed the place on to a later page, `reload` fetches the page that starts where the old one did.
export async function returnTo(place, reload) {
  if (document.querySelector("a[rel=next][href*='before=']") && place.oldest < idOf(rows().at(-1))) {
    const url = new URL(location);
    url.searchParams.set("before", place.newest + 1);
    history.replaceState(null, "", url);
    await reload();
  }
  const row = rows().find((each) => idOf(each) === place.row) ?? rows().find((each) => idOf(each) < place.row);
  if (row) scrollBy(0, topOf(row) - place.top);
}

export function savedPlace() {
  return JSON.parse(sessionStorage[`place ${location.href}`] ?? "null");
}

// By itself a browser goes back to the same distance from the top, where there may be other rows by now.
if (rows().length) history.scrollRestoration = "manual";
addEventListener("pagehide", () => (sessionStorage[`place ${location.href}`] = JSON.stringify(notePlace())));
