// The items that changed since the parent release, listed under the count that is pressed.

const FIRST_CHANGES = 15;
const MORE_CHANGES = 500;
const isRetired = ({ reason }) => reason === "retired";
const KINDS = {
  moved: (change) => change.oldId && !isRetired(change) && !change.reason.endsWith("earlier"),
  retired: isRetired,
  edited: (change) => change.edited,
  added: ({ reason }) => ["added", "returned"].includes(reason),
};

function changeRow(change) {
  const { item, oldId } = change;
  const cells = {
    Key: Object.assign(make("a", "", data.keys[item]), { href: addressOf({ item: data.keys[item] }), dir: "auto" }),
    Title: titleOf(item) && text("", titleOf(item)),
    "Old ID": oldId && make("code", "", ...oldId.split(/(?=<)/).flatMap((each) => [each, make("wbr", "")])),
    "ID now": !isGone(item) && idElement(codesOf(item)),
    "What happened": told({ ...change, oldId: null }),
  };
  const row = make("tr", "");
  for (const [head, content] of Object.entries(cells)) row.appendChild(make("td", "", content || "")).dataset.head = head;
  return row;
}

function listChanges(button) {
  const [body, more] = [byId("changes").tBodies[0], byId("more-changes")];
  const rest = changes.filter(KINDS[button.dataset.kind]);
  const add = (count) => {
    const rows = rest.splice(0, count).map(changeRow);
    body.append(...rows);
    Object.assign(more, { hidden: !rest.length, textContent: `Show ${counted(Math.min(rest.length, MORE_CHANGES))} more` });
    return rows;
  };
  for (const each of button.parentNode.children) each.ariaPressed = String(each === button);
  body.replaceChildren();
  add(FIRST_CHANGES);
  more.onclick = () => add(MORE_CHANGES)[0].querySelector("a").focus();
}

const countButtons = [...document.querySelectorAll("#counts button:enabled")];
for (const button of countButtons) button.addEventListener("click", () => listChanges(button));
if (countButtons.length) listChanges(countButtons[0]);

for (const link of document.querySelectorAll("#routes a")) {
  const node = nodeAt(parseId(viewAt(link.href).id));
  if (node === undefined) link.replaceWith(...link.childNodes); // it is empty now, or not in the sample
  else if (!isItem(node)) link.append(" ", text("", pathName(node)));
}
