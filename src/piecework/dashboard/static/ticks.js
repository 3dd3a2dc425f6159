// The ticks on Review. They are kept by job id, since a browser restores a form by position, and the rows move.

const { market, account } = document.getElementById("main").dataset;
const NAME = `ticks ${market} ${account}`;

const boxes = () => [...document.querySelectorAll("[data-tick]")];
const stored = () => new Set(JSON.parse(sessionStorage[NAME] ?? "[]"));

// Only the ticks on this page count, so that nothing is chosen that cannot be seen.
export const tickedJobs = () => boxes().filter((box) => box.checked).map((box) => Number(box.dataset.tick));

export function setTicks(jobs, isTicked) {
  const ticks = stored();
  for (const job of jobs) isTicked ? ticks.add(job) : ticks.delete(job);
  sessionStorage[NAME] = JSON.stringify([...ticks]);
  showTicks();
}

export function showTicks() {
  const all = document.getElementById("all");
  if (!all) return;
  const ticks = stored();
  for (const box of boxes()) box.checked = ticks.has(Number(box.dataset.tick));
  const count = tickedJobs().length;
  all.checked = count === boxes().length;
  all.indeterminate = count > 0 && !all.checked;
  document.getElementById("selected").value = count ? `${count} selected` : "";
  for (const button of document.querySelectorAll("[data-action]:not([data-jobs])")) button.disabled = count === 0;
}

document.addEventListener("change", ({ target }) => {
  const changed = target.id === "all" ? boxes() : boxes().filter((box) => box === target);
  if (changed.length) setTicks(changed.map((box) => Number(box.dataset.tick)), target.checked);
});
addEventListener("pageshow", showTicks);
showTicks();
