const filters = document.getElementById("filters").elements;

// An item that belongs to no model, such as a config's pass rate, is shown with every model.
function isChosen(item) {
  return [...filters].every(({ name, value }) => !value || (item.dataset[name] ?? value) === value);
}

function applyFilters() {
  for (const item of document.querySelectorAll("[data-config]")) {
    item.hidden = !isChosen(item);
  }
  for (const section of document.querySelectorAll("section")) {
    section.hidden = !section.querySelector("[data-config]:not([hidden])");
  }
  const anyShown = document.querySelector("section:not([hidden])");
  document.getElementById("no-match").hidden = Boolean(anyShown);
}

document.addEventListener("change", applyFilters);
// A browser restores the last choice when the page is reloaded.
window.addEventListener("pageshow", applyFilters);
