// The panels at the sides: the list of chats, and a chat's settings. On a narrow screen they open over the chat.

import { titleOf } from "./conversation.js";
import { clone, page } from "./dom.js";
import { remembered } from "./store.js";

const AGES = [[0, "Today"], [1, "Yesterday"], [7, "The last week"], [Infinity, "Earlier"]];

class Panel {
  /** It has room beside the chat from `minWidth` on, which style.css knows too. */
  constructor(name, minWidth) {
    [this.element, this.toggle] = [page[`${name}-panel`], page[`${name}-toggle`]];
    this.room = matchMedia(`(min-width: ${minWidth})`);
    const wanted = remembered("localStorage", name, true);
    this.toggle.addEventListener("click", () => {
      this.show(!this.element.classList.contains("open"));
      if (this.room.matches) wanted.set(this.element.classList.contains("open"));
    });
    (this.room.onchange = () => this.show(this.room.matches && wanted.get()))();
  }

  show(isOpen) {
    this.element.classList.toggle("open", isOpen);
    this.toggle.ariaExpanded = isOpen;
  }
}

const panels = { chats: new Panel("chats", "52rem"), settings: new Panel("settings", "76rem") };

export function closeOverlays() {
  for (const panel of Object.values(panels)) if (!panel.room.matches) panel.show(false);
}

page.scrim.addEventListener("click", closeOverlays);

/** Those that hold the text that is searched for, the latest first. */
export function listChats(chats, current, remove) {
  const wanted = page.search.value.trim().toLowerCase();
  const holds = ({ question, answer }) => `${question}\n${answer}`.toLowerCase().includes(wanted);
  const midnight = new Date().setHours(0, 0, 0, 0);
  const rows = [];
  let heading = null;
  for (const chat of chats.filter(({ turns }) => turns.some(holds)).sort((a, b) => b.time - a.time)) {
    const [, age] = AGES.find(([days]) => midnight - chat.time <= days * 86_400_000);
    if (age !== heading) rows.push(Object.assign(document.createElement("h3"), { textContent: (heading = age) }));
    const row = clone("chat");
    const [link, button] = row.children;
    Object.assign(link, { href: `#${chat.id}`, textContent: titleOf(chat), ariaCurrent: chat === current ? "page" : null });
    link.addEventListener("click", closeOverlays);
    button.addEventListener("click", () => remove(chat));
    rows.push(row);
  }
  page.chats.replaceChildren(...rows);
}

const fields = [...page.settings.elements].filter(({ name }) => name);

/** An empty field is left out, so the model's own default applies. */
export function readSettings() {
  const filled = fields.filter(({ value }) => value !== "");
  return Object.fromEntries(filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]));
}

export function showSettings(settings) {
  for (const field of fields) field.value = settings[field.name] ?? "";
}

/** Whether they are valid. If not, the browser points at the field. */
export function checkSettings() {
  if (!page.settings.checkValidity()) panels.settings.show(true);
  return page.settings.reportValidity();
}
