// Shows the fields that the chosen kind of agent has, and any other that holds something.
import "./sending.js";

const form = document.getElementById("agent");
const { kind, argument } = form.elements;

function fitToKind() {
  const { label, example } = kind.selectedOptions[0].dataset;
  argument.previousElementSibling.textContent = label || "Argument";
  argument.placeholder = example;
  argument.parentElement.hidden = !label && !argument.value;
  for (const part of form.querySelectorAll("[data-kinds]")) {
    part.hidden = !part.dataset.kinds.split(" ").includes(kind.value) && !part.querySelector("input")?.value;
  }
}

kind.addEventListener("change", fitToKind);
fitToKind();
