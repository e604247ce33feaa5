// The editor is a transparent <textarea> over the same text in colour, so typing, undo and search are the browser's.
import { post } from "./sending.js";

// Each line is coloured on its own. A group's name is its class.
const QUOTED = String.raw`"(?:[^"\\]|\\.)*"|'[^']*'`;
const NUMBER = String.raw`(?<![\w.-])-?\d+(?:\.\d+)?(?![\w.-])`;
const words = (list) => String.raw`\b(?:${list.replaceAll(" ", "|")})\b`;
const SQL = words(
  "select from where insert into values update set delete create table index view trigger primary foreign key " +
    "references not null default unique check and or join on as order group by limit returning case when then else end",
);
const PYTHON = words(
  "def class return if elif else for while in is not and or import from as with try except finally raise yield " +
    "lambda async await pass break continue assert None True False",
);
const YAML = {
  comment: String.raw`(?<!\S)#.*`,
  key: String.raw`(?<=^\s*(?:- +)*|[{,]\s*)(?:${QUOTED}|[^\s#:,{}[\]"']+)(?=\s*:(?:\s|$))`,
  string: String.raw`(?<=(?:^|[-:,{[])\s*)(?:${QUOTED})`,
  number: String.raw`(?<=[-:,[]\s*)(?:${NUMBER}|${words("true false null")})(?=\s*(?:$|[,}\]#]))`,
};
const LANGUAGES = {
  yaml: YAML,
  yml: YAML,
  json: YAML,
  jsonl: YAML,
  py: { comment: "#.*", string: QUOTED, word: PYTHON, number: NUMBER },
  sql: { comment: "--.*", string: QUOTED, word: SQL, number: NUMBER },
  md: { key: "^#+ .*", string: "`[^`]+`", word: String.raw`^\s*(?:[-*]|\d+\.) ` },
  csv: { string: '"[^"]*"', word: "[,;]" },
};
// Past these, colours would slow typing.
const [LONGEST_COLOURED, MOST_COLOURED] = [2000, 3000];

const page = document.getElementById("editor");
const { path, base } = page.dataset;
const [sheet, input] = [page.querySelector(".lines"), page.querySelector("textarea")];
const extension = path.split(".").pop().toLowerCase();
const groups = Object.entries(LANGUAGES[extension] ?? {}).map(([name, pattern]) => `(?<${name}>${pattern})`);
const tokens = groups.length ? new RegExp(groups.join("|"), extension === "sql" ? "gi" : "g") : null;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function coloured(line, lines) {
  const row = element("div", {});
  let at = 0;
  for (const found of tokens && line.length <= LONGEST_COLOURED && lines <= MOST_COLOURED ? line.matchAll(tokens) : []) {
    const className = Object.keys(found.groups).find((name) => found.groups[name] !== undefined);
    row.append(line.slice(at, found.index), element("span", { className }, found[0]));
    at = found.index + found[0].length;
  }
  row.append(line.slice(at));
  return row;
}

// Only the lines that differ are drawn again, so a problem's mark moves with its line.
let drawn = [];
function draw(lines) {
  const most = Math.min(lines.length, drawn.length);
  let [head, tail] = [0, 0];
  while (head < most && lines[head] === drawn[head]) head++;
  while (head + tail < most && lines.at(-1 - tail) === drawn.at(-1 - tail)) tail++;
  for (const row of [...sheet.children].slice(head, drawn.length - tail)) row.remove();
  const fresh = new DocumentFragment();
  for (const line of lines.slice(head, lines.length - tail)) fresh.append(coloured(line, lines.length));
  sheet.insertBefore(fresh, sheet.children[head] ?? null);
  drawn = lines;
}

function goToLine() {
  const line = Math.min(Number(location.hash.match(/^#L(\d+)$/)?.[1]), drawn.length) - 1;
  const row = sheet.children[line];
  if (!row) return;
  sheet.querySelector(".current")?.classList.remove("current");
  row.classList.add("current");
  const at = drawn.slice(0, line).reduce((sum, text) => sum + text.length + 1, drawn[line].search(/\S|$/));
  input?.setSelectionRange(at, at);
  input?.focus({ preventScroll: true });
  row.scrollIntoView({ block: "center" });
}

function showProblems(problems) {
  for (const row of sheet.querySelectorAll("[data-problem]")) {
    delete row.dataset.problem;
    delete row.dataset.severity;
  }
  const notices = problems.map(({ file, line, path: key, cause, mend, severity, link }) => {
    const row = file === path && sheet.children[Math.min(line, drawn.length) - 1];
    if (row && !row.dataset.problem) Object.assign(row.dataset, { problem: cause.split("\n")[0], severity });
    const place = element("a", { className: "mono", href: link }, `${file}:${line}`);
    // A second click on the same link changes no address.
    place.onclick = () => setTimeout(goToLine);
    const said = [key ? ` ${key}: ` : " ", cause, element("span", { className: "muted" }, mend && `\n${mend}`)];
    return element("p", { className: `notice text ${severity === "error" ? "bad" : "warn"}` }, place, ...said);
  });
  document.getElementById("problems").replaceChildren(...notices);
}

function edit() {
  const [status, conflict] = [document.getElementById("status"), document.getElementById("conflict")];
  let { version } = page.dataset;
  let saved = (input.value = JSON.parse(page.dataset.text));
  let writes = Promise.resolve();
  const say = (text, className = "muted") => Object.assign(status, { textContent: text, className });
  const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

  async function write(query) {
    const text = input.value;
    try {
      ({ version } = await post(`${base}/save`, text, { path, version, ...query }));
    } catch (error) {
      conflict.hidden = error.status !== 409;
      conflict.querySelector("span").textContent = error.message;
      return say(error.status === 409 ? "Not saved" : `Not saved: ${error.message}`, "bad");
    }
    [saved, conflict.hidden] = [text, true];
    say("Saved. Compiling…");
    compile(version).catch((error) => say(`Saved, but not compiled: ${error.message}`, "bad"));
  }

  async function compile(compiled) {
    const { problems } = await post(`${base}/compile`);
    if (version !== compiled) return;
    showProblems(problems);
    const errors = problems.filter((problem) => problem.severity === "error").length;
    if (input.value !== saved) say("Unsaved changes");
    else if (errors) say(`Saved, with ${count(errors, "problem")}`, "bad");
    else say(`Saved. It compiles${problems.length ? `, with ${count(problems.length, "warning")}` : ""}.`, "good");
  }

  // In turn, as each names the version that the one before it made.
  const save = (query) => (writes = writes.then(() => write(query)));
  document.getElementById("save").onclick = () => save();
  document.getElementById("replace").onclick = () => save({ replace: 1 });
  addEventListener("beforeunload", (event) => input.value !== saved && event.preventDefault());
  addEventListener("keydown", (event) => {
    if (event.key !== "s" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    save();
  });
  input.addEventListener("input", () => {
    draw(input.value.split("\n"));
    input.scrollTop = 0;
    say(input.value === saved ? "" : "Unsaved changes");
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    const line = input.value.slice(0, input.selectionStart).split("\n").pop();
    // Unlike setting the value, this keeps the browser's undo.
    document.execCommand("insertText", false, `\n${line.match(/^[ \t]*/)[0]}`);
  });
}

if (input) edit();
const text = input ? input.value : sheet.textContent;
sheet.replaceChildren();
draw(text.split("\n"));
showProblems(JSON.parse(page.dataset.problems));
addEventListener("hashchange", goToLine);
goToLine();
