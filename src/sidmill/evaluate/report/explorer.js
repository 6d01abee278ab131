// The search results, the tree and the chosen node.

const [search, summary, results, tree, card] = ["search", "found", "results", "tree", "chosen"].map(byId);
const ROWS_AT_ONCE = 300;
let view = {}; // q, and item (a key) or id
let found = null; // what `find` gave for view.q
let chosen; // the node that the view names

// What happened to an item, in sentences. One that is gone shows its last ID and title already.
function told({ item, reason, oldId, oldTitle }) {
  const id = oldId && oldId !== spelled(codesOf(item)) ? [" Its ID was ", make("code", "", oldId), "."] : [];
  const title = oldTitle && !isGone(item) ? [" Its title was “", make("bdi", "", oldTitle), "”."] : [];
  return make("span", "past", data.reasons[reason], ...id, ...title);
}
const pastOf = (node) => changesOf.get(node)?.map(told) ?? [];

// Away from the tree, a named branch needs the names of those above it.
const pathName = (branch) =>
  (branch.parent !== root && givenName(branch.codes) ? `${pathName(branch.parent)} › ` : "") + naming(branch).parts.join(" · ");

// A list is flat: `level` gives a row its depth in the tree, and is 0 among the results.
function rowOf(node, level) {
  const row = Object.assign(make("div", isItem(node) ? "row item" : "row branch"), { node });
  if (isItem(node)) {
    const key = make("span", "key", level === 0 && node === found.keyed ? "exact key " : "key ", make("bdi", "", data.keys[node]));
    row.append(text("title", titleOf(node)), make("span", "facts", idElement(codesOf(node)), " ", key), ...(level ? [] : pastOf(node)));
    row.classList.toggle("gone", isGone(node));
  } else {
    const { parts, example } = naming(node);
    const [dot, here] = [make("i", ""), node.end - node.start];
    const count = (here < node.count ? `${counted(here)} of ` : "") + plural(node.count, "item");
    const head = [idElement(node.codes, level && level - 1), " ", text("label", level ? parts.join(" · ") : pathName(node))];
    dot.style.background = colour(node.codes[0]);
    row.append(make("span", "head", ...(level > 1 ? head : [dot, ...head])), make("span", "count", count), make("span", "example", ...(example ? [make("bdi", "", example)] : [])));
    if (level) row.ariaExpanded = "false";
  }
  return placed(row, level);
}

function placed(row, level) {
  Object.assign(row, { level, tabIndex: -1, role: level ? "treeitem" : "option", ariaLevel: level || null, ariaSelected: "false" });
  row.style.setProperty("--depth", Math.min(Math.max(level - 1, 0), 6));
  return row;
}

// The first of `nodes` and the `wanted` one, then a row that holds the rest.
function rowsOf(nodes, level, wanted = () => false) {
  const isNow = (node, n) => n < ROWS_AT_ONCE || wanted(node);
  const [rows, rest] = [nodes.filter(isNow).map((node) => rowOf(node, level)), nodes.filter((node, n) => !isNow(node, n))];
  return rest.length ? [...rows, Object.assign(placed(make("div", "row more", `Show ${counted(rest.length)} more`), level), { rest })] : rows;
}

function collapse(row) {
  while (row.nextSibling?.level > row.level) row.nextSibling.remove();
  row.ariaExpanded = "false";
}

function expand(row) {
  if (row.ariaExpanded === "false") row.after(...rowsOf(childrenOf(row.node), row.level + 1));
  row.ariaExpanded = "true";
}

// A list is one Tab stop: the row that was last on.
function makeCurrent(row) {
  for (const other of row.parentNode.querySelectorAll('[tabindex="0"]')) other.tabIndex = -1;
  row.tabIndex = 0;
}
const currentRow = () => (results.hidden ? tree : results).querySelector('[tabindex="0"]');

// Open the branches that lead to `node`, and return its row.
function reveal(node) {
  const leads = (other) => other === node || (other !== undefined && !isItem(other) && holds(other, node));
  for (let row = tree.firstChild; ; row = row.nextSibling) {
    if (row.rest?.some(leads)) {
      const rows = rowsOf(row.rest, row.level, leads);
      row.replaceWith(...rows);
      row = rows.find((each) => leads(each.node));
    }
    if (leads(row.node) && !isItem(row.node)) expand(row);
    if (row.node === node) return row;
  }
}

function showCard() {
  const isLost = chosen === undefined && (view.item ?? view.id) !== undefined;
  card.hidden = chosen === undefined;
  byId("lost").textContent = isLost ? `This page has no ${view.id ? `ID ${view.id}` : `item with the key ${view.item}`}.` : "";
  if (isLost) byId("panel").scrollIntoView({ block: "nearest" });
  if (card.hidden) return;
  const name = isItem(chosen) ? titleOf(chosen) : pathName(chosen);
  const facts = isItem(chosen) ? `key ${data.keys[chosen]}` : `a branch of ${plural(chosen.count, "item")}`;
  byId("chosen-name").replaceChildren(text("title", name), " ", make("span", "faint", facts));
  byId("chosen-id").replaceChildren(idElement(codesOf(chosen)));
  const above = codesOf(chosen).slice(0, -1).slice(0, TOP_LEVELS);
  byId("chosen-past").replaceChildren(...pastOf(chosen));
  card.classList.toggle("gone", isGone(chosen));
  byId("chosen-in").hidden = !above.length || isGone(chosen);
  if (!byId("chosen-in").hidden) {
    byId("chosen-branch").replaceChildren(idElement(above), " ", text("", pathName(nodeAt(above))));
    byId("chosen-branch").href = addressOf({ q: view.q, id: above.join("-") });
  }
  byId("copy").textContent = isItem(chosen) ? "Copy ID" : "Copy prefix";
}

// Show a view. The tree keeps its open branches, and a row of it that was `pressed` opens or closes where it is.
function show(next, pressed) {
  if (next.q !== view.q) {
    search.value = next.q ?? "";
    found = search.value.trim() ? find(search.value) : null;
    results.replaceChildren(...rowsOf(found?.nodes ?? [], 0));
    if (results.firstChild) makeCurrent(results.firstChild);
    results.scrollTop = 0;
  }
  view = next;
  const top = tree.getBoundingClientRect().top;
  const codes = parseId(view.id ?? "");
  chosen = codes ? (nodeAt(codes) ?? formerOwners(codes)[0]) : itemByKey.get(view.item);
  const hadFocus = [results, tree, card, byId("back")].some((part) => part.contains(document.activeElement));
  const isListing = found !== null && chosen === undefined;
  [results.hidden, tree.hidden] = [!isListing || !results.firstChild, isListing];
  byId("back").hidden = !found || isListing;
  summary.textContent = found?.summary ?? "";
  showCard();
  for (const row of tree.querySelectorAll('[aria-selected="true"]')) row.ariaSelected = "false";
  if (isGone(chosen)) {
    byId("panel").scrollIntoView({ block: "nearest" });
    card.focus({ preventScroll: true });
  } else if (chosen !== undefined) {
    const row = pressed ?? reveal(chosen);
    row.ariaSelected = "true";
    makeCurrent(row);
    if (pressed) {
      if (row.ariaExpanded) (row.ariaExpanded === "true" ? collapse : expand)(row);
      tree.scrollTop += tree.getBoundingClientRect().top - top; // the card above may have grown
      row.scrollIntoView({ block: "nearest" });
    } else {
      tree.scrollTop = row.offsetTop - (isItem(chosen) ? (tree.clientHeight - row.offsetHeight) / 2 : 0);
      byId("panel").scrollIntoView({ block: "nearest" });
      row.focus({ preventScroll: true });
    }
  } else if (hadFocus) (currentRow()?.offsetParent ? currentRow() : search).focus({ preventScroll: true });
  drawMap();
}

function choose(node, pressed) {
  const name = isItem(node) ? { item: data.keys[node] } : { id: node.codes.join("-") };
  go({ q: view.q, ...name }, { pressed });
}

function activate(row) {
  if (row.rest) {
    const rows = rowsOf(row.rest, row.level);
    row.replaceWith(...rows);
    return rows[0].focus();
  }
  makeCurrent(row);
  choose(row.node, row.level ? row : undefined);
}

function parentRow(row) {
  let above = row;
  while (above && above.level >= row.level) above = above.previousSibling;
  return above;
}

// Each key acts on a row, and may return the row to go to.
const KEYS = {
  ArrowDown: (row) => row.nextSibling,
  ArrowUp: (row) => row.previousSibling ?? search,
  Home: (row) => row.parentNode.firstChild,
  End: (row) => row.parentNode.lastChild,
  ArrowRight: (row) => (row.ariaExpanded === "false" ? expand(row) : row.ariaExpanded && row.nextSibling),
  ArrowLeft: (row) => (row.ariaExpanded === "true" ? collapse(row) : parentRow(row)),
  Enter: activate,
  " ": activate,
};
for (const list of [results, tree]) {
  list.addEventListener("focusin", (event) => event.target !== list && makeCurrent(event.target));
  list.addEventListener("click", (event) => event.target !== list && activate(event.target.closest(".row")));
  list.addEventListener("keydown", (event) => {
    if (!(event.key in KEYS) || event.target === list || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    KEYS[event.key](event.target)?.focus();
  });
}

search.addEventListener("keydown", (event) => {
  if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  if (event.key === "ArrowDown") currentRow()?.focus();
  else if (found?.nodes.length) choose(found.nodes[0]);
});
byId("back").addEventListener("click", () => go({ q: view.q }));
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  event.preventDefault(); // a browser would empty the search
  tip.hidden = true;
  go(chosen === undefined ? {} : { q: view.q });
});

// Where the browser keeps the clipboard from the page, the ID is left selected.
byId("copy").addEventListener("click", async ({ target }) => {
  getSelection().selectAllChildren(byId("chosen-id"));
  const isCopied = await navigator.clipboard?.writeText(spelled(codesOf(chosen))).then(() => true, () => false);
  target.textContent = isCopied ? "Copied" : "Selected";
});

tree.append(...rowsOf(childrenOf(root), 1));
makeCurrent(tree.firstChild);
