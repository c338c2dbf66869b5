// What the page's parts share. The elements are found once, before any of a model's output is in the document.

export const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));

export function clone(name) {
  return page[`${name}-template`].content.firstElementChild.cloneNode(true);
}

export function report(text) {
  page.problem.textContent = text;
  page.problem.hidden = !text;
}

/** Enter submits the field's form. On a touch screen, whose keyboard has no Shift+Enter, it starts a new line. */
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before the Enter that confirms it, and then only the old key code tells.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    if (matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export function copyOnClick(button, text) {
  const icon = button.querySelector("use");
  button.addEventListener("click", () => {
    // navigator.clipboard is absent over plain HTTP, which is how a phone reaches a server at home.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (!isCopied) navigator.clipboard.writeText(text());
    icon.setAttribute("href", "#i-done");
    setTimeout(() => icon.setAttribute("href", "#i-copy"), 1500);
  });
}
