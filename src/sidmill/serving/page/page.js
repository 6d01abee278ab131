// The address holds the view, as in #q=bag&item=22386&basket=21733&basket=22386. The token is never in it.

const [search, variety] = ["search", "variety"].map(byId);
const MATCHES = 30;
const NEIGHBOURS = 5;
const MORE_NEIGHBOURS = 200;
const PLACES = 8;
// Each slot's heading, what it is for, and the history that it is asked about, if there is one.
const ofBasket = () => (view.basket.length ? view.basket : null);
const SLOTS = [
  { slot: "basket", heading: "Goes with this basket", purpose: "For the cart, before checkout.", history: ofBasket },
  { slot: "next", heading: "Next order", purpose: "For a customer who has bought the basket before.", history: ofBasket },
  { slot: "new", heading: "New for you", purpose: "What that customer has not had yet.", history: ofBasket },
  { slot: "again", heading: "Buy again", purpose: "What that customer is likeliest to want again.", history: ofBasket },
  { slot: "similar", heading: "Similar to this item", purpose: "For the product page of the item that is open.", history: () => (view.item ? [view.item] : null) },
  { slot: "next", heading: "Popular now", purpose: "For a visitor with no history.", history: () => (view.basket.length ? null : []) },
];
let view = {};
let health = {};
let listing = Promise.resolve(); // settled once the results are those of the latest search
const titles = new Map(); // by key, of each item that a reply has named

// The server

class Refusal extends Error {}

async function ask(path, body) {
  const bytes = new TextEncoder().encode(sessionStorage.token ?? "");
  const headers = { "content-type": "application/json", ...(bytes.length && { authorization: `Bearer ${String.fromCharCode(...bytes)}` }) };
  const reply = await fetch(path, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  const answer = await reply.json();
  if (reply.status === 401) lock();
  if (!reply.ok) throw new Refusal(reply.status === 401 ? "That is not this server's token." : answer.error);
  if (answer.release !== health.release && path !== "health") showHealth();
  return answer;
}

function complain(error) {
  const message = error instanceof Refusal ? error.message : "The server did not answer. Check that it runs, and reload.";
  Object.assign(byId("fault"), { hidden: false, textContent: message });
}

// Draw the answer to `question` in `part` of the page, unless that part has asked another since.
async function answer(part, question, draw) {
  Object.assign(part, { question, ariaBusy: "true" });
  const [{ value, reason }] = await Promise.allSettled([question]);
  if (part.question !== question) return;
  part.ariaBusy = "false";
  if (reason) complain(reason);
  else draw(value);
}

const askItem = (key) => ask(`items/${encodeURIComponent(key)}`);
const askBranch = (codes, limit) => ask(`ids/${encodeURIComponent(codes)}?limit=${limit}`);

// Lists of items

const button = (className, onclick, ...contents) => Object.assign(make("button", className, ...contents), { onclick });
const nameOf = (key) => titles.get(key) || key;

function opener(key, ...details) {
  const open = () => {
    go({ item: key });
    byId("item").focus({ preventScroll: true });
    byId("item-title").scrollIntoView({ block: "nearest" });
  };
  return Object.assign(button("open", open, text("title", nameOf(key)), ...details), { key, ariaCurrent: String(key === view.item) });
}

function adder(key) {
  const toggle = () => go({ basket: view.basket.includes(key) ? view.basket.filter((each) => each !== key) : [...view.basket, key] });
  return marked(Object.assign(button("add", toggle), { key, hidden: !health.recommender }));
}

function marked(add) {
  const word = (add.dataset.word = view.basket.includes(add.key) ? "Added" : "Add");
  return Object.assign(add, { textContent: word, ariaLabel: `${word}: ${nameOf(add.key)}` });
}

// An item shows why it is recommended, or else its ID.
function itemRow({ key, title, codes, reason }) {
  titles.set(key, title);
  const detail = codes ? make("span", "faint", idElement(codes), " · key ", make("bdi", "", key)) : text("faint reason", reason);
  return make("li", "", opener(key, detail), adder(key));
}

// The focus keeps its place in the list, or goes to the search if the list is empty.
function fill(list, rows) {
  const focus = list.contains(document.activeElement) && document.activeElement;
  const place = focus && [...list.children].indexOf(focus.parentNode);
  list.replaceChildren(...rows);
  if (focus) ((rows[place] ?? rows.at(-1))?.querySelector(`.${focus.className}`) ?? search).focus({ preventScroll: true });
}

// The parts of the page

async function showHealth() {
  health = await ask("health");
  const model = health.recommender ? [`recommender ${health.recommender}`] : [];
  byId("serving").textContent = [plural(health.items, "item"), `release ${health.release}`, ...model].join(" · ");
  [byId("no-model").hidden, byId("basket-panel").hidden] = [Boolean(health.recommender), !health.recommender];
}

function showResults() {
  const query = view.q.trim();
  const words = () => ask("search", { text: query, limit: MATCHES });
  const noItems = (error) => (error instanceof Refusal ? { matches: [], note: error.message } : Promise.reject(error));
  const question = /^<[a-z]_\d+>/.test(query) ? askBranch(query, MATCHES).catch(noItems) : query ? words() : { matches: [] };
  listing = answer(byId("finder"), question, ({ matches, note }) => {
    const count = matches.length === MATCHES ? `The first ${MATCHES} matches` : plural(matches.length, "match", "matches");
    byId("found").textContent = note ?? (query && count);
    fill(byId("results"), matches.map(itemRow));
    byId("results").scrollTop = 0;
  });
}

// The item, and the branches that hold it, the narrowest first.
async function itemAndBranches(key) {
  const item = await askItem(key);
  const prefixes = item.codes.slice(1).map((_, n) => item.codes.slice(0, -1 - n));
  return [item, await Promise.all(prefixes.map((prefix) => askBranch(prefix, MORE_NEIGHBOURS)))];
}

function showItem() {
  byId("item").hidden = !view.item;
  if (!view.item) return;
  const question = itemAndBranches(view.item);
  question.catch(() => (byId("item").hidden ||= byId("item").question === question));
  answer(byId("item"), question, ([{ key, title, codes }, branches]) => {
    titles.set(key, title);
    byId("item-title").textContent = nameOf(key);
    byId("item-add").replaceChildren(adder(key));
    byId("item-facts").replaceChildren(idElement(codes), " · key ", make("bdi", "", key));
    const parts = branches.flatMap((branch, n) => neighbours(branch, branches[n - 1] ?? { items: 1, prefix: spelled(codes).split(/(?=<)/) }));
    byId("neighbours").replaceChildren(...(parts.length ? parts : [make("p", "", "No other ID starts as this one does.")]));
    if (document.activeElement === byId("item")) byId("item-title").scrollIntoView({ block: "nearest" });
  });
}

// The items of `branch` that are not in its `inner` one.
function neighbours(branch, inner) {
  const others = branch.matches.filter(({ id }) => id[branch.prefix.length] !== inner.prefix.at(-1));
  if (!others.length) return [];
  const heading = make("h4", "", `${plural(branch.items - inner.items, "other item")} under `, idElement(others[0].codes.slice(0, branch.prefix.length)));
  const list = make("ol", "items", ...others.slice(0, NEIGHBOURS).map(itemRow));
  const showRest = ({ target }) => {
    list.append(...others.slice(NEIGHBOURS).map(itemRow));
    list.children[NEIGHBOURS].firstChild.focus();
    target.remove();
  };
  return [heading, list, ...(others.length > NEIGHBOURS ? [button("", showRest, `Show ${others.length - NEIGHBOURS} more`)] : [])];
}

function showBasket() {
  const { basket } = view;
  const unnamed = basket.filter((key) => !titles.has(key));
  const chip = (key) => {
    const remove = button("remove", () => go({ basket: basket.filter((each) => each !== key) }), "×");
    return make("li", "", opener(key), Object.assign(remove, { ariaLabel: `Remove ${nameOf(key)}` }));
  };
  const named = unnamed.map(async (key) => titles.set(key, (await askItem(key)).title));
  answer(byId("basket-panel"), Promise.allSettled(named), () => fill(byId("basket"), basket.map(chip)));
  byId("basket-note").textContent = basket.length ? plural(basket.length, "item") : "Add items to see what a customer who chose them would be offered.";
  byId("empty").disabled = !basket.length;
  Object.assign(byId("to-basket"), { hidden: !basket.length || !health.recommender, textContent: `Basket · ${basket.length}` });
}

function showSlots() {
  for (const { slot, history, section } of SLOTS) {
    const histories = [health.recommender && history()];
    if (!histories[0] && section.contains(document.activeElement)) byId("basket-panel").focus({ preventScroll: true });
    section.hidden = !histories[0];
    const body = { histories, slot, k: PLACES, details: true, ...(view.variety && { per_prefix: 1 }) };
    if (section.hidden || section.asked === JSON.stringify(body)) continue;
    section.asked = JSON.stringify(body);
    const question = ask("recommend", body);
    question.catch(() => (section.asked = null));
    answer(section, question, ({ details: [items] }) => {
      fill(section.querySelector("ol"), items.map(itemRow));
      section.lastChild.hidden = items.length > 0;
    });
  }
}

// The view

function show() {
  const [before, given] = [view, new URLSearchParams(location.hash.slice(1))];
  view = { q: given.get("q") ?? "", item: given.get("item"), basket: given.getAll("basket"), variety: given.has("variety") };
  [search.value, variety.checked, byId("fault").hidden] = [view.q, view.variety, true];
  for (const add of document.querySelectorAll(".add")) marked(add);
  for (const open of document.querySelectorAll(".open")) open.ariaCurrent = String(open.key === view.item);
  if (view.q !== before.q) showResults();
  if (view.item !== before.item) showItem();
  showBasket();
  showSlots();
}

// Back undoes each change but typing.
function go(change) {
  const pairs = Object.entries({ ...view, ...change }).flatMap(([name, values]) => [values].flat().filter(Boolean).map((value) => [name, value]));
  history["q" in change ? "replaceState" : "pushState"](null, "", `#${new URLSearchParams(pairs)}`);
  show();
}

function lock() {
  sessionStorage.removeItem("token");
  [byId("guard").hidden, byId("desk").hidden] = [false, true];
  byId("token").select();
}

async function start() {
  await showHealth();
  if (!byId("guard").hidden && !sessionStorage.token) return lock();
  await ask("search", { text: "" }); // which tries the token
  [byId("guard").hidden, byId("desk").hidden, view] = [true, false, {}];
  show();
  search.focus({ preventScroll: true });
}

for (const each of SLOTS) {
  const parts = [make("h2", "", each.heading), make("p", "", each.purpose), make("ol", "items"), make("p", "", "Nothing to offer.")];
  parts.at(-1).hidden = true;
  each.section = byId("slots").appendChild(make("section", "", ...parts));
}
byId("token-form").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.token = byId("token").value.trim();
  start().catch(complain);
});
search.addEventListener("input", () => go({ q: search.value }));
variety.addEventListener("change", () => go({ variety: variety.checked }));
byId("empty").addEventListener("click", () => {
  search.focus({ preventScroll: true });
  go({ basket: [] });
});
byId("to-basket").addEventListener("click", () => {
  byId("basket-panel").focus({ preventScroll: true });
  byId("basket-panel").scrollIntoView();
});
window.addEventListener("popstate", () => byId("desk").hidden || show());

// The arrow keys walk a list, and lead from the search to its results and back.
byId("desk").addEventListener("keydown", (event) => {
  const [{ key, target }, first] = [event, byId("results").querySelector(".open")];
  if (event.isComposing || event.altKey || event.ctrlKey || event.metaKey) return;
  if (target === search && key === "Enter") return listing.then(() => byId("results").querySelector(".open")?.click());
  const row = target.closest("li")?.[{ ArrowDown: "nextSibling", ArrowUp: "previousSibling" }[key]];
  const toSearch = key === "ArrowUp" && target.parentNode === first?.parentNode;
  const next = target === search && key === "ArrowDown" ? first : toSearch ? search : row?.querySelector(`.${target.className}`);
  if (!next) return;
  event.preventDefault();
  next.focus();
});
start().catch(complain);
