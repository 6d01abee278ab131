// The tree of IDs, and the names of its branches.

const data = JSON.parse(byId("data").textContent);
const LEVELS = data.codes.length;
const TOP_LEVELS = Math.max(data.prefixes.length, 1); // those of the prefix columns, or else the first
const IS_SAMPLE = data.keys.length < data.items;
const NAMING_CHARACTERS = 120; // of each title: its start says what it is
const DULL = new Set(
  `about again aka all an and are as at be by da de del der des di do du el en ever for from ii iii in into is it it's iv just
  la le les me my no not of on or out oz that the this to un up vs we what what's with you your`.split(/\s+/),
);

const titleOf = (item) => data.titles?.[item] ?? "";

// A node is an item, which is its place in `data`, or a branch, which is a run of items: they come in order of ID.
const isItem = (node) => typeof node === "number";
const codesOf = (node) => (isItem(node) ? data.codes.map((level) => level[node]) : node.codes);
const itemsOf = (node) => (isItem(node) ? [node] : Array.from({ length: node.end - node.start }, (_, n) => node.start + n));
const holds = (branch, node) => branch.codes.every((code, level) => codesOf(node)[level] === code);

function grow() {
  const root = { codes: [], start: 0, end: data.keys.length, children: [] };
  const path = [root];
  const taken = data.counts.map(() => 0);
  for (let item = 0; item < root.end; item++) {
    for (let depth = 1; depth <= Math.max(LEVELS - 1, 1); depth++) {
      const [parent, code] = [path[depth - 1], data.codes[depth - 1][item]];
      if (path[depth]?.codes.at(-1) !== code) {
        const count = LEVELS > 1 ? data.counts[depth - 1][taken[depth - 1]++] : 1;
        path.length = depth;
        path.push({ codes: [...parent.codes, code], count, start: item, parent, children: [] });
        parent.children.push(path[depth]);
      }
      path[depth].end = item + 1;
    }
  }
  return root;
}
const root = grow();
const firsts = new Map(root.children.map((branch) => [branch.codes[0], branch]));
const itemByKey = new Map(data.keys.map((key, item) => [key, item]));

// Items that have left come after those of the tree, with their last ID and title.
const isGone = (node) => isItem(node) && node >= root.end;
const codesIn = (id) => id.match(/\d+/g).slice(0, LEVELS).map(Number);
const changes = data.changes.map(([key, reason, oldId, oldTitle, edited]) => {
  if (!itemByKey.has(key)) {
    itemByKey.set(key, data.keys.push(key) - 1);
    codesIn(oldId).forEach((code, level) => data.codes[level].push(code));
    data.titles?.push(oldTitle ?? "");
  }
  return { item: itemByKey.get(key), reason, oldId, oldTitle, edited };
});
const changesOf = Map.groupBy(changes, (change) => change.item);
const formerOwners = (codes) => changes.filter(({ oldId }) => codes.length === LEVELS && oldId?.startsWith(spelled(codes))).map(({ item }) => item);

// Below the top levels, a branch of one item is shown as that item.
const shown = (branch) => (LEVELS === 1 || (branch.count === 1 && branch.codes.length > TOP_LEVELS) ? branch.start : branch);
const childrenOf = (branch) => (branch.children.length ? [...branch.children].sort((a, b) => b.count - a.count).map(shown) : itemsOf(branch));

// The node that has `codes` as its ID or prefix, if there is one.
function nodeAt(codes) {
  let node = root;
  while (node !== undefined && codesOf(node).length < codes.length && !isItem(node)) {
    node = childrenOf(node).find((child) => codesOf(child)[node.codes.length] === codes[node.codes.length]);
  }
  return node !== undefined && codes.every((code, level) => codesOf(node)[level] === code) ? node : undefined;
}

const isYear = (word) => /^\d/.test(word);
const words = itemsOf(root).map((item) => {
  const all = titleOf(item).slice(0, NAMING_CHARACTERS).toLowerCase().match(/\p{L}[\p{L}\p{M}\p{N}']+|\b(?:19|20)\d\d\b/gu) ?? [];
  return [...new Set(all)].filter((word) => !DULL.has(word));
});

function tally(branch) {
  if (!branch.tally) {
    branch.tally = new Map();
    for (let item = branch.start; item < branch.end; item++) {
      for (const word of words[item]) branch.tally.set(word, (branch.tally.get(word) ?? 0) + 1);
    }
  }
  return branch.tally;
}

// A level that follows a prefix column has the column's values as its names.
function givenName(codes) {
  const level = data.prefixes[codes.length - 1];
  return level && (level.names[codes.at(-1)] || `no ${level.column}`);
}

// The words that are common in a branch and rare in its parent, and the title that has most of them.
function naming(branch) {
  if (branch.naming) return branch.naming;
  const { parent } = branch;
  const size = branch.end - branch.start;
  const above = parent === root ? [] : naming(parent).said;
  const scores = new Map();
  for (const [word, count] of tally(branch)) {
    if (count < Math.max(2, size / 25) || above.includes(word)) continue;
    const lift = count / size / (tally(parent).get(word) / (parent.end - parent.start));
    scores.set(word, (count / size) * Math.log(lift) * (isYear(word) ? 0.4 : 1));
  }
  const ranked = [...scores].sort((a, b) => b[1] - a[1]);
  const own = [];
  for (const [word, score] of ranked) {
    if (own.length === 3 || score <= ranked[0][1] / 3) break;
    if (!own.some((other) => other.replace(/'?s$/, "") === word.replace(/'?s$/, ""))) own.push(word);
  }
  let [example, most] = [branch.start, -1];
  for (let item = branch.start; item < branch.end; item++) {
    const score = words[item].reduce((sum, word) => sum + (scores.get(word) ?? 0), 0) / Math.sqrt(words[item].length + 1);
    if (score > most) [example, most] = [item, score];
  }
  const given = givenName(branch.codes);
  if (given) return (branch.naming = { parts: [given], said: above, strength: 1, example: titleOf(example) });
  const strength = ranked[0]?.[1] ?? 0;
  return (branch.naming = { parts: phrased(own, branch), said: [...above, ...own], strength, example: titleOf(example) });
}

// Words that mostly come one after the other are joined, and years become a span.
function phrased(own, branch) {
  const titles = words.slice(branch.start, branch.end);
  const follows = (first, second) => {
    const together = titles.filter((title) => title.includes(first) && title[title.indexOf(first) + 1] === second);
    return 2 * together.length > Math.min(tally(branch).get(first), tally(branch).get(second));
  };
  const phrases = [];
  for (const word of own.filter((each) => !isYear(each))) {
    const [before, after] = [phrases.find((each) => follows(each.at(-1), word)), phrases.find((each) => follows(word, each[0]))];
    if (before) before.push(word);
    else if (after) after.unshift(word);
    else phrases.push([word]);
  }
  const years = own.filter((word) => isYear(word) && Math.abs(word - own.find(isYear)) < 10).sort();
  const span = years.length > 1 ? [`${years[0]}–${years.at(-1)}`] : years;
  return [...phrases.map((phrase) => phrase.join(" ")), ...span];
}
