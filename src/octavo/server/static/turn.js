// One question and its answer on the page.

import { clone, copyOnClick, submitOnEnter } from "./dom.js";
import { Markdown } from "./markdown.js";
import { thumbnail } from "./pictures.js";

export class TurnView {
  element = clone("turn");
  #turn;
  #answer = new Markdown(this.#part(".answer"));
  #reasoning = new Markdown(this.#part(".reasoning"));

  /** `ask(question)` adds a version of this turn, and `step(by)` shows the one before or after it. */
  constructor(turn, { ask, step }) {
    this.#turn = turn;
    this.#part(".question").textContent = turn.question;
    this.#part(".pictures").append(...turn.pictures.map((picture) => thumbnail(picture)));
    copyOnClick(this.#part(".asked .copy"), () => turn.question);
    copyOnClick(this.#part("footer .copy"), () => turn.answer.trim());
    this.#part(".retry").addEventListener("click", () => ask(turn.question));
    this.#part(".back").addEventListener("click", () => step(-1));
    this.#part(".next").addEventListener("click", () => step(1));
    this.#part("details").addEventListener("toggle", () => this.#showReasoning());
    this.#setUpEditor(ask);
  }

  /** `isLive` while this turn is being answered, and `isLocked` while any of its chat is. */
  update({ versions, isLive, isLocked, namesModel }) {
    const [turn, place] = [this.#turn, versions.indexOf(this.#turn)];
    this.element.ariaBusy = isLive ? "true" : null;
    this.#part(".versions").hidden = versions.length < 2;
    this.#part(".versions span").textContent = `${place + 1}/${versions.length}`;
    this.#part(".back").disabled = isLocked || place === 0;
    this.#part(".next").disabled = isLocked || place === versions.length - 1;
    for (const selector of [".retry", ".edit", ".editor .primary"]) this.#part(selector).disabled = isLocked;

    const thought = turn.thinkingSeconds >= 1 ? `Reasoning, ${Math.round(turn.thinkingSeconds)} s` : "Reasoning";
    this.#part("details").hidden = !turn.reasoning.trim();
    this.#part("summary").textContent = isLive && !turn.answer ? "Thinking…" : thought;
    this.#showReasoning();
    this.#answer.show(turn.answer.replace(/^ |^\s*\n/, ""));

    const count = turn.tokens && `${turn.tokens} ${turn.tokens === 1 ? "token" : "tokens"}`;
    const ending = turn.isCut ? "cut off at the limit on its length" : !isLive && turn.ending;
    const facts = [namesModel && turn.model, count, turn.rate && `${turn.rate.toFixed(1)} tokens/s`, ending];
    this.#part(".speed").textContent = facts.filter(Boolean).join(" · ");
  }

  #showReasoning() {
    if (this.#part("details").open) this.#reasoning.show(this.#turn.reasoning);
  }

  #setUpEditor(ask) {
    const [form, field] = [this.#part(".editor"), this.#part("textarea")];
    const setEditing = (isEditing) => {
      form.hidden = !isEditing;
      this.element.classList.toggle("editing", isEditing);
      (isEditing ? field : this.#part(".edit")).focus();
    };
    this.#part(".edit").addEventListener("click", () => {
      field.value = this.#turn.question;
      setEditing(true);
    });
    this.#part(".cancel").addEventListener("click", () => setEditing(false));
    field.addEventListener("keydown", ({ key }) => key === "Escape" && setEditing(false));
    submitOnEnter(field);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if ((field.value.trim() || this.#turn.pictures.length) && ask(field.value)) setEditing(false);
    });
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
