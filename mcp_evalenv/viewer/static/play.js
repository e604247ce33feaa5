// Makes a tool's form from its JSON Schema. Each editor is {node, json()}, where json() is undefined if left empty.
// The arguments are put together as text, so that the browser rounds no number.
"use strict";

(() => {
  const NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/;
  const DEEPEST = 5;

  function make(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children.filter(Boolean));
    return node;
  }

  // Follows a $ref, and takes "this or null" for an optional this.
  function simplified(schema, root, depth = 0) {
    if (typeof schema !== "object" || !schema || depth > DEEPEST) return {};
    const { $ref, anyOf, oneOf, allOf, ...own } = schema;
    const options = (anyOf ?? oneOf ?? allOf ?? []).filter((option) => option.type !== "null");
    const inner = $ref ? $ref.split("/").slice(1).reduce((at, key) => at?.[key], root) : options.length === 1 && options[0];
    const whole = { ...simplified(inner, root, depth + 1), ...own };
    const types = [whole.type ?? (whole.properties ? "object" : [])].flat().filter((type) => type !== "null");
    return { ...whole, type: types.length === 1 ? types[0] : undefined };
  }

  function editor(name, given, root, required, depth) {
    const schema = simplified(given, root);
    const choices = schema.enum ?? ("const" in schema ? [schema.const] : schema.type === "boolean" && [true, false]);
    const kind = [choices ? "" : schema.format ?? schema.type ?? "JSON", required ? "" : "optional"].filter(Boolean).join(", ");
    const title = make("span", {}, make("code", { textContent: name }), " ", make("span", { className: "muted small", textContent: kind }));
    const help = schema.description && make("span", { className: "muted small", textContent: schema.description });
    if (!choices && depth < DEEPEST && (schema.properties || (schema.type === "array" && schema.items))) {
      const inner = (schema.properties ? objectEditor : listEditor)(schema, root, required, depth + 1, name);
      return { ...inner, node: make("fieldset", { className: "stack" }, make("legend", {}, title), help, ...inner.nodes) };
    }
    const { input, json } = choices ? choiceEditor(choices) : textEditor(schema, required);
    if (schema.default != null) input.placeholder = JSON.stringify(schema.default);
    return { node: make("label", {}, title, input, help), json };
  }

  function choiceEditor(choices) {
    const options = choices.map((value) => new Option(typeof value === "string" ? value : JSON.stringify(value), JSON.stringify(value)));
    const input = make("select", {}, new Option("", ""), ...options);
    return { input, json: () => input.value || undefined };
  }

  function isJson(text) {
    try {
      JSON.parse(text);
      return true;
    } catch {
      return false;
    }
  }

  // What does not fit its type is sent as text, and the tool answers as it would to an agent.
  function textEditor({ type }, required) {
    const input = make("input", { autocomplete: "off", spellcheck: false });
    const json = () => {
      const text = input.value.trim();
      if (type === "string") return input.value || required ? JSON.stringify(input.value) : undefined;
      if (!text) return undefined;
      return (["number", "integer"].includes(type) ? NUMBER.test(text) : isJson(text)) ? text : JSON.stringify(input.value);
    };
    return { input, json };
  }

  function objectEditor(schema, root, required, depth) {
    const needed = [schema.required ?? []].flat();
    const parts = Object.entries(schema.properties ?? {}).map(([name, part]) => [name, editor(name, part, root, needed.includes(name), depth)]);
    const json = () => {
      const filled = parts.map(([name, part]) => [name, part.json()]).filter(([, value]) => value !== undefined);
      if (!required && filled.every(([, value]) => ['""', "[]", "{}"].includes(value))) return undefined;
      return `{${filled.map(([name, value]) => `${JSON.stringify(name)}: ${value}`).join(", ")}}`;
    };
    return { nodes: parts.map(([, part]) => part.node), json };
  }

  function listEditor(schema, root, required, depth, name) {
    const items = new Set();
    const add = make("button", { type: "button", textContent: "Add an item", ariaLabel: `Add to ${name}` });
    add.onclick = () => {
      const item = editor("item", schema.items, root, true, depth);
      const remove = make("button", { type: "button", className: "quiet", textContent: "✕", ariaLabel: `Remove from ${name}` });
      const row = make("div", { className: "item" }, item.node, remove);
      remove.onclick = () => {
        items.delete(item);
        row.remove();
        add.focus();
      };
      items.add(item);
      add.before(row);
      row.querySelector("input, select")?.focus();
    };
    const json = () => (items.size || required ? `[${[...items].map((item) => item.json() ?? "null").join(", ")}]` : undefined);
    return { nodes: [add], json };
  }

  function setUp(form) {
    const tools = JSON.parse(form.dataset.tools);
    const { call, args, by, "use-json": useJson } = form.elements;
    const fields = document.getElementById("fields");
    const editors = new Map();

    function current() {
      const tool = tools[call.selectedIndex];
      if (!editors.has(tool)) editors.set(tool, objectEditor(simplified(tool.input_schema, tool.input_schema), tool.input_schema, true, 0));
      return editors.get(tool);
    }

    function show() {
      by.value = tools[call.selectedIndex].by;
      document.getElementById("about-tool").textContent = tools[call.selectedIndex].description;
      fields.replaceChildren(...current().nodes);
      args.value = current().json();
      fields.hidden = useJson.checked;
      document.getElementById("as-json").hidden = !useJson.checked;
    }

    call.onchange = useJson.onchange = show;
    form.addEventListener("submit", () => {
      if (!useJson.checked) args.value = current().json();
    });
    show();
  }

  document.addEventListener("refreshed", ({ detail: { form, fresh } }) => {
    if (!fresh.getElementById("acting")) document.getElementById("acting")?.remove();
    if (form.id !== "call") form.reset();
    [...document.querySelectorAll("#steps .moment")].at(-1)?.scrollIntoView({ block: "nearest" });
  });

  const form = document.querySelector("form[data-tools]");
  if (form) setUp(form);
})();
