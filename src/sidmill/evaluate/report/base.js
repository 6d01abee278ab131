// What the report and the server's page share. A catalog's text reaches either as text nodes alone.

const byId = (id) => document.getElementById(id);
const token = (level, code) => `<${String.fromCharCode(97 + level)}_${code}>`;
const spelled = (codes) => codes.map((code, level) => token(level, code)).join("");
const counted = (number) => number.toLocaleString("en-US");
const plural = (number, one, many = `${one}s`) => `${counted(number)} ${number === 1 ? one : many}`;

function make(tag, className, ...contents) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...contents);
  return element;
}
const text = (className, content) => Object.assign(make("span", className, content), { dir: "auto" });

// An ID breaks between its tokens, never within one.
const idElement = (codes, from = 0) => make("code", "", ...codes.slice(from).flatMap((code, n) => [token(from + n, code), make("wbr", "")]));
