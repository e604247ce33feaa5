// The page works without this. It adds j and k, and follows links within the page without loading it again.
"use strict";

(() => {
  const NUMBERED = /^(call|message|event|change)-(\d+)$/;

  const run = new URLSearchParams(location.search).get("run");
  const inRun = (query) => `?${new URLSearchParams([...new URLSearchParams(query), ...(run ? [["run", run]] : [])])}`;

  // Links within the attempt stay with the run that graded it, and within a review.
  const own = `/attempts/${document.querySelector("[data-attempt]").dataset.attempt}`;
  for (const link of document.querySelectorAll("main a:not([data-own-rules])")) {
    if (run && link.pathname.startsWith(own)) link.search = inRun(link.search);
    if (link.pathname === own) link.pathname = location.pathname;
  }

  function named(hash) {
    try {
      return decodeURIComponent(hash.slice(1));
    } catch {
      return "";
    }
  }

  function reveal(element) {
    if (element instanceof HTMLDetailsElement) element.open = true;
    element.tabIndex = -1;
    element.focus({ preventScroll: true, focusVisible: true });
    element.scrollIntoView();
  }

  // The address always holds a link that works by itself, whichever page of the timeline is showing.
  function go(element, href, how) {
    location[how](`#${encodeURIComponent(element.id)}`);
    history.replaceState(null, "", href);
    reveal(element);
  }

  function goToCall(call) {
    if (call) go(call, call.querySelector("a[data-jump]").href, "replace");
  }

  function step(forward) {
    const calls = [...document.querySelectorAll("#timeline .call")];
    const current = document.activeElement.closest("#timeline .moment") ?? document.querySelector("#timeline .moment:target");
    const side = forward ? Node.DOCUMENT_POSITION_FOLLOWING : Node.DOCUMENT_POSITION_PRECEDING;
    const ahead = calls.filter((call) => !current || current.compareDocumentPosition(call) & side);
    const next = (!current && document.querySelector("#timeline .call.focus")) || ahead.at(forward ? 0 : -1);
    if (next) return goToCall(next);
    const beyond = Number(NUMBERED.exec(calls.at(forward ? -1 : 0)?.id)?.[2]) + (forward ? 1 : -1);
    const last = Number(document.querySelector("input[name=call]")?.max);
    if (beyond >= 1 && beyond <= last) location.assign(`${inRun(`call=${beyond}`)}#call-${beyond}`);
  }

  // Either half of a link is enough: ?call=7 or #call-7.
  function arrive() {
    const query = [...new URLSearchParams(location.search)].map((pair) => pair.join("-")).find((id) => NUMBERED.test(id));
    const id = ["", "timeline"].includes(named(location.hash)) ? query : named(location.hash);
    const [element, numbered] = [id && document.getElementById(id), NUMBERED.exec(id)];
    if (element) reveal(element);
    else if (numbered && id !== query) location.replace(`${inRun(`${numbered[1]}=${numbered[2]}`)}#${id}`);
  }

  addEventListener("click", (event) => {
    const link = event.target.closest("a[data-jump]");
    const element = link && document.getElementById(named(link.hash));
    if (!element || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    go(element, link.href, "assign");
  });

  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
    if (event.key === "j" || event.key === "k") step(event.key === "j");
  });

  addEventListener("hashchange", arrive);
  arrive();
})();
