// Sends a write, and shows a refusal in place, so that nothing that was typed is lost.

export async function post(address, body, query = {}) {
  const answer = await fetch(`${address}?${new URLSearchParams(query)}`, { method: "POST", body }).catch(() => {
    throw new Error("The viewer does not answer.");
  });
  const data = await answer.json();
  if (answer.ok) return data;
  throw Object.assign(new Error(`${data.error.cause}\n${data.error.mend}`.trim()), { status: answer.status });
}

export function go(address) {
  const target = new URL(address, location.href);
  if (target.pathname + target.search === location.pathname + location.search) location.reload();
  else location.assign(target);
}

// One piece of work at a time in `box`, whose alert says what went wrong.
export async function within(box, work) {
  if (box.ariaBusy) return;
  const alert = box.querySelector("[role=alert]");
  alert.hidden = true;
  box.ariaBusy = "true";
  try {
    await work();
  } catch (error) {
    alert.textContent = error.message;
    alert.hidden = false;
    alert.scrollIntoView({ block: "nearest" });
  } finally {
    box.ariaBusy = null;
  }
}

addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (!form.matches("[data-send]")) return;
  event.preventDefault();
  if (submitter?.dataset.confirm && !confirm(submitter.dataset.confirm)) return;
  const address = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const fields = new URLSearchParams(new FormData(form, submitter));
  within(form.closest(":has([role=alert])"), async () => go((await post(`/api${address}`, fields)).location));
});
