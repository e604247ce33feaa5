// Uploads, new files and renaming on an environment's page, and the form for a new environment.
import { go, post, within } from "./sending.js";

function refuseLarge(box, file) {
  const limit = Number(box.dataset.limit);
  if (file.size > limit) throw new Error(`${file.name} is larger than the limit of ${limit / 2 ** 20} MB.`);
}

// Each dropped file with its path. A dropped folder's hidden files and caches are passed over.
async function* filesIn(entry) {
  if (entry.isFile) return yield [entry.fullPath.slice(1), await new Promise((ok, fail) => entry.file(ok, fail))];
  const reader = entry.createReader();
  for (let batch; (batch = await new Promise((ok, fail) => reader.readEntries(ok, fail))).length; ) {
    for (const inner of batch) if (!/^(\.|__pycache__$)/.test(inner.name)) yield* filesIn(inner);
  }
}

async function* dropped(items) {
  for (const { entry, file } of items) yield* entry ? filesIn(entry) : [[file.name, file]];
}

function manageFiles(box) {
  const { base } = box.dataset;
  const [status, chooser, dialog] = ["[role=status]", "[type=file]", "dialog"].map((one) => box.querySelector(one));

  async function uploadOne(path, file) {
    refuseLarge(box, file);
    await post(`${base}/upload`, file, { path }).catch((error) => {
      if (error.status !== 409) throw error;
      if (confirm(`Replace ${path}? You can undo this.`)) return post(`${base}/upload`, file, { path, replace: 1 });
    });
  }

  const upload = (folder, files) =>
    within(box, async () => {
      const refused = [];
      for await (const [name, file] of files) {
        status.textContent = `Uploading ${name}…`;
        await uploadOne(folder + name, file).catch((error) => refused.push(`Not uploaded: ${error.message}`));
      }
      sessionStorage.refused = refused.join("\n");
      location.reload();
    });
  const refused = sessionStorage.refused;
  delete sessionStorage.refused;
  if (refused) within(box, () => Promise.reject(new Error(refused)));

  box.querySelector("#choose").onclick = () => chooser.click();
  chooser.onchange = () => upload("", [...chooser.files].map((file) => [file.name, file]));

  // The whole page takes a drop, as the browser would otherwise leave it to show the file.
  const targetOf = (event) => event.target.closest?.("[data-folder]") ?? box;
  const unmark = () => document.querySelector(".dropping")?.classList.remove("dropping");
  addEventListener("dragleave", unmark);
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    unmark();
    targetOf(event).classList.add("dropping");
  });
  addEventListener("drop", (event) => {
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    if (!items.length) return;
    event.preventDefault();
    unmark();
    const taken = items.map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
    upload(targetOf(event).dataset.folder, dropped(taken));
  });

  function askName(title, value, send) {
    const input = dialog.querySelector("input");
    dialog.querySelector("#naming").textContent = title;
    dialog.querySelector("[role=alert]").hidden = true;
    dialog.onsubmit = (event) => {
      event.preventDefault();
      within(dialog, async () => go((await send(input.value.trim())).location));
    };
    input.value = value;
    dialog.showModal();
    input.setSelectionRange(value.lastIndexOf("/") + 1, value.length);
  }
  box.querySelector("#never-mind").onclick = () => dialog.close();
  box.querySelector("#new-file").onclick = () => askName("New file", "", (path) => post(`${base}/upload`, "", { path }));
  for (const button of box.querySelectorAll("[data-rename]")) {
    const path = button.dataset.rename;
    const send = (to) => post(`${base}/rename`, new URLSearchParams({ path, to }));
    button.onclick = () => askName(`Rename ${path}`, path, send);
  }
}

function createEnvironment(form) {
  const { name, start, database } = form.elements;
  const status = form.querySelector("[role=status]");
  database.onchange = () => {
    start.value = "database";
    name.value ||= database.files[0]?.name.replace(/\.[^.]*$/, "") ?? "";
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    await within(form, async () => {
      const file = start.value === "database" ? database.files[0] : null;
      if (file) refuseLarge(form, file);
      status.textContent = file ? "Drafting it from the database…" : "";
      const query = { name: name.value.trim(), start: start.value, filename: file?.name ?? "" };
      const made = await post("/api/environments/new", file, query).finally(() => (status.textContent = ""));
      if (!made.warnings.length) return go(made.location);
      const created = document.getElementById("created");
      created.querySelector("p").textContent = ["The draft was written, with warnings:", ...made.warnings].join("\n");
      created.querySelector("a").href = made.location;
      [form.hidden, created.hidden] = [true, false];
    });
  };
}

document.querySelectorAll("#files[data-base]").forEach(manageFiles);
document.querySelectorAll("#new-environment").forEach(createEnvironment);
