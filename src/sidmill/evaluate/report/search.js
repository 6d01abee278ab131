// The search takes what `sidmill lookup` does, a key or an ID, and also words and "quoted phrases" of a title.

const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[‘’]/g, "'").replace(/[“”„]/g, '"');
let searchable = null;

// The codes of an ID or prefix in any spelling that `parse_id` takes, or null.
function parseId(text) {
  const parts = text.replace(/<\|sid_(begin|end)\|>/g, " ").replace(/(?<=\d)-/g, " ").match(/[^\s<>,"'[\]()]+/g) ?? [];
  const tokens = parts.map((part) => /^(?:s_)?(?:([a-z])_)?([0-9]{1,9})$/.exec(part));
  const inOrder = tokens.every((each, level) => each && (!each[1] || each[1] === String.fromCharCode(97 + level)));
  return tokens.length && tokens.length <= LEVELS && inOrder ? tokens.map((each) => Number(each[2])) : null;
}

// A number must stand alone, so that 1 does not find 1995. A later token, such as <b_3>, is sought in the IDs.
function testOf(term) {
  if (/^\d+$/.test(term)) {
    const alone = new RegExp(`(?<!\\d)${term}(?!\\d)`);
    return (item) => alone.test(searchable[item]);
  }
  const inId = /^<[a-z]_\d/.test(term);
  return (item) => searchable[item].includes(term) || (inId && spelled(codesOf(item)).includes(term));
}

// Items whose title or key has every term. Those that have the terms as one phrase come first, and earlier is better.
function titleMatches(query) {
  searchable ??= data.keys.map((key, item) => folded(`${titleOf(item)}\n${key}`));
  const text = folded(query).replace(/^'(.+)'$/, '"$1"');
  const terms = [...text.matchAll(/"([^"]+)"|[^\s"]+/g)].map((match) => match[1] ?? match[0]);
  const [tests, phrase] = [terms.map(testOf), terms.join(" ")];
  const found = terms.length ? itemsOf(root).filter((item) => tests.every((test) => test(item))) : [];
  const places = new Map(found.map((item) => [item, searchable[item].indexOf(phrase) + 1 || Number.MAX_SAFE_INTEGER]));
  return found.sort((a, b) => places.get(a) - places.get(b) || titleOf(a).length - titleOf(b).length);
}

// The branches below `branch` that a prefix column has given a name with `text` in it.
function namedBranches(branch, text) {
  const below = branch.codes.length < data.prefixes.length ? branch.children : [];
  const matches = (child) => folded(givenName(child.codes)).includes(text);
  return below.flatMap((child) => [...[child].filter(matches), ...namedBranches(child, text)]);
}

// The nodes that answer `query`: the item with that very key, the ID or prefix, named branches, then titles.
function find(query) {
  const text = query.trim();
  const unquoted = text.replace(/^["'“‘](.+)["'”’]$/, "$1");
  const keyed = itemByKey.get(query) ?? itemByKey.get(text) ?? itemByKey.get(unquoted);
  const codes = parseId(text);
  const named = codes ? nodeAt(codes) : undefined;
  const isNumber = /^\d+$/.test(text); // more often a key or a year, so its branch is offered but not listed
  const listed = named === undefined || isNumber ? [] : itemsOf(named);
  const branches = namedBranches(root, folded(unquoted));
  const nodes = [...new Set([keyed, named, ...listed, ...branches, ...titleMatches(text)])].filter((node) => node !== undefined);
  const items = nodes.filter(isItem);
  const others = nodes.length - items.length;
  const counts = [others && plural(others, "branch", "branches"), items.length && plural(items.length, "item")].filter(Boolean);
  const nothing = codes && !isNumber ? `No ID starts with ${spelled(codes)}` : "Nothing found";
  const summary = (nodes.length ? `${counts.join(" and ")} found` : nothing) + (IS_SAMPLE ? " in the sample" : "");
  return { nodes, keyed, summary, items: new Set(items) };
}
