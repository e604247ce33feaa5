// Sends a form[data-send] once, and shows its error in place with the values kept. A key presses its [data-key].
"use strict";

(() => {
  let sending = false;

  function tell(form, text, attributes) {
    const line = Object.assign(document.createElement("p"), { textContent: text });
    for (const name in attributes) line.setAttribute(name, attributes[name]);
    form.append(line);
    return line;
  }

  // A page with [data-fresh] parts is updated in place, so that what was typed elsewhere on it stays.
  async function go(form, address) {
    const parts = [...document.querySelectorAll("[data-fresh]")];
    if (!parts.length || address !== location.pathname) return location.assign(address) ?? true;
    const answer = await fetch(address);
    if (!answer.ok) return location.assign(address) ?? true;
    const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
    for (const part of parts) part.replaceWith(fresh.getElementById(part.id));
    document.dispatchEvent(new CustomEvent("refreshed", { detail: { form, fresh } }));
  }

  addEventListener("submit", async (event) => {
    const form = event.target;
    if (!form.matches("[data-send]") || event.defaultPrevented) return;
    event.preventDefault();
    if (sending) return;
    sending = true;
    form.querySelector("[role=alert]")?.remove();
    const busy = form.dataset.send && tell(form, form.dataset.send, { class: "muted", role: "status", "data-busy": "" });
    let leaving = false;
    try {
      const body = new URLSearchParams(new FormData(form, event.submitter));
      const { location: next, error } = await (await fetch(`/api${form.getAttribute("action")}`, { method: "POST", body })).json();
      if (error) tell(form, [error.cause, error.mend].join("\n").trim(), { class: "notice bad text", role: "alert" });
      else leaving = await go(form, next);
    } catch {
      tell(form, "The viewer does not answer.", { class: "notice bad", role: "alert" });
    }
    if (busy) busy.remove();
    sending = Boolean(leaving);
  });

  addEventListener("pageshow", () => (sending = false));

  addEventListener("keydown", (event) => {
    const typing = event.target.matches("input, select, textarea");
    if (typing && event.key === "Escape") event.target.blur();
    // A key that is held down must not mark one attempt after another.
    if (typing || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    const control = [...document.querySelectorAll("[data-key]")].find((each) => each.dataset.key === event.key);
    if (!control) return;
    event.preventDefault();
    control.click();
    (control.matches("summary") ? control.parentElement.querySelector("input") : control)?.focus();
  });

  // A note is stored with its verdict, so leaving without one would lose it.
  addEventListener("beforeunload", (event) => {
    const note = document.querySelector("textarea[name=note]");
    if (note && note.value !== note.defaultValue && !sending) event.preventDefault();
  });
})();
