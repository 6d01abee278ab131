// The browser's history. The address holds the view, as in #q=toy+story&item=1 or #id=70-161, and each step remembers
// how it was left: its open branches, its scroll positions and its focus.

const viewAt = (address) => Object.fromEntries(new URLSearchParams(new URL(address).hash.slice(1)));
const restorers = new Map(); // for each step that was left, a function that puts it back
let step = history.state ?? Math.random();
let typing = null; // "longer" or "shorter", while this step is a search that is being typed

function addressOf(next) {
  const hash = new URLSearchParams(Object.entries(next).filter(([, value]) => value));
  return Object.assign(new URL(location.href), { hash }).href;
}

function restorer() {
  const [focus, top] = [document.activeElement, scrollY];
  const lists = [results, tree].map((list) => ({ list, scrollTop: list.scrollTop, rows: [...list.children] }));
  const states = new Map(lists.flatMap(({ rows }) => rows).map((row) => [row, [row.ariaExpanded, row.ariaSelected, row.tabIndex]]));
  return () => {
    for (const [row, state] of states) [row.ariaExpanded, row.ariaSelected, row.tabIndex] = state;
    for (const { list, scrollTop, rows } of lists) {
      list.replaceChildren(...rows);
      list.scrollTop = scrollTop;
    }
    focus.focus({ preventScroll: true });
    scrollTo(0, top);
  };
}

// Go to a view, as a new step unless it only `refines` this one.
function go(next, { refines = false, pressed } = {}) {
  const address = addressOf(next);
  if (refines) history.replaceState(step, "", address);
  else if (address !== addressOf(view)) {
    restorers.set(step, restorer());
    history.pushState((step = Math.random()), "", address);
  }
  typing = null;
  show(viewAt(address), pressed);
}

// A search is one step, however many letters it has. Deleting or replacing it starts the next.
search.addEventListener("input", (event) => {
  const isLonger = event.isComposing || search.value.startsWith(view.q ?? "");
  go({ q: search.value }, { refines: typing === "shorter" || (typing === "longer" && isLonger) });
  typing = isLonger ? "longer" : "shorter";
});

// The script follows the page's links itself. In a sandboxed frame, such as MLflow's preview, the browser will not.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link?.hash || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(viewAt(link.href));
});

function arrive() {
  history.replaceState(step, "");
  show(viewAt(location.href));
  restorers.get(step)?.();
}
window.addEventListener("popstate", ({ state }) => {
  restorers.set(step, restorer());
  [step, typing] = [state ?? Math.random(), null];
  arrive();
});
history.scrollRestoration = "manual";
arrive();
