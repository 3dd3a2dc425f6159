// What became of a decision. It stays until it is dismissed or replaced.

const notice = document.getElementById("notice");

export function tell(...lines) {
  notice.hidden = false;
  const paragraphs = lines.map((line) => Object.assign(document.createElement("p"), { textContent: line }));
  notice.firstElementChild.replaceChildren(...paragraphs);
}

notice.lastElementChild.addEventListener("click", () => (notice.hidden = true));
