// The search takes what `sidmill lookup` does, a key or an ID, and also words and "quoted phrases" of a title.

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ").trim();
let searchable = null;

// The codes of an ID or prefix in any spelling that `parse_id` takes, or null.
function parseId(text) {
  const parts = text.replace(/<\|sid_(begin|end)\|>/g, " ").replace(/(?<=\d)-/g, " ").match(/[^\s<>,"'[\]()]+/g) ?? [];
  const tokens = parts.map((part) => /^(?:s_)?(?:([a-z])_)?([0-9]{1,9})$/.exec(part));
  const inOrder = tokens.every((each, level) => each && (!each[1] || each[1] === String.fromCharCode(97 + level)));
  return tokens.length && tokens.length <= LEVELS && inOrder ? tokens.map((each) => Number(each[2])) : null;
}

// `term` with or without a space between any two characters, so that spiderman is spider man. 12 is not 1 2.
const spaced = (term) => term.replace(/(?<!\d) | (?!\d)/g, "").replace(/(?<=[^\d ])(?=.)|(?<=.)(?=[^\d ])/gu, " ?");

// A number must stand alone, so that 1 does not find 1995. A later token, such as <b_3>, is sought in the IDs too.
function testOf(typed) {
  const term = folded(typed);
  const pattern = new RegExp(/^\d+$/.test(term) ? `(?<!\\d)${term}(?!\\d)` : `${term}|(?:^|\\s)${spaced(term)}`, "u");
  const inId = /^<[a-z]_\d/.test(typed);
  return (item) => pattern.test(searchable[item]) || (inId && spelled(codesOf(item)).includes(typed));
}

// Items whose title or key has every term. First come those that have the whole query as whole words, then those that
// have it earlier, then shorter ones.
function titleMatches(query) {
  searchable ??= data.keys.map((key, item) => `${folded(titleOf(item))}\n${folded(key)}`);
  const terms = (query.replace(/[“”„]/g, '"').replace(/^['‘](.+)['’]$/, '"$1"').match(/"[^"]+"|[^\s"]+/g) ?? []).filter(folded);
  if (!terms.length) return [];
  const [tests, phrase] = [terms.map(testOf), `(?:^|\\s)${spaced(terms.map(folded).join(" "))}`];
  const [start, whole] = [new RegExp(phrase, "u"), new RegExp(`${phrase}(?:\\s|$)`, "u")];
  const rank = (item) => [isGone(item), !whole.test(searchable[item]), start.exec(searchable[item])?.index ?? Number.MAX_SAFE_INTEGER, searchable[item].length];
  const ranks = new Map([...searchable.keys()].filter((item) => tests.every((test) => test(item))).map((item) => [item, rank(item)]));
  return [...ranks.keys()].sort((a, b) => ranks.get(a).map((value, n) => value - ranks.get(b)[n]).find(Boolean) ?? 0);
}

// The branches below `branch` that a prefix column has given a name with `text` in it.
function namedBranches(branch, text) {
  const below = branch.codes.length < data.prefixes.length ? branch.children : [];
  const matches = (child) => folded(givenName(child.codes)).includes(text);
  return below.flatMap((child) => [...[child].filter(matches), ...namedBranches(child, text)]);
}

// The nodes that answer `query`: the item with that very key, the ID or prefix, its former owner, named branches, then titles.
function find(query) {
  const text = query.trim();
  const unquoted = text.replace(/^["'“‘](.+)["'”’]$/, "$1");
  const keyed = itemByKey.get(query) ?? itemByKey.get(text) ?? itemByKey.get(unquoted);
  const codes = parseId(text);
  const named = codes ? nodeAt(codes) : undefined;
  const isNumber = /^\d+$/.test(text); // more often a key or a year, so its branch is offered but not listed
  const listed = named === undefined || isNumber ? [] : itemsOf(named);
  const branches = folded(text) ? namedBranches(root, folded(text)) : [];
  const former = codes ? formerOwners(codes) : [];
  const nodes = [...new Set([keyed, named, ...listed, ...former, ...branches, ...titleMatches(text)])].filter((node) => node !== undefined);
  const items = nodes.filter(isItem);
  const others = nodes.length - items.length;
  const counts = [others && plural(others, "branch", "branches"), items.length && plural(items.length, "item")].filter(Boolean);
  const nothing = codes && !isNumber ? `No ID starts with ${spelled(codes)}` : "Nothing found";
  const summary = (nodes.length ? `${counts.join(" and ")} found` : nothing) + (IS_SAMPLE ? " in the sample" : "");
  return { nodes, keyed, summary, items: new Set(items) };
}
