// One question and its answer on the page. Text enters the document only as text nodes.

export class Turn {
  element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  answer = "";
  #tokens = 0;
  #first = null;
  #rate = null;
  #ending = null;

  constructor(question) {
    this.element.setAttribute("aria-busy", "true");
    this.#part(".question").textContent = question;
  }

  get isEmpty() {
    return !this.answer && this.#part("details").hidden;
  }

  add({ choices: [choice], usage }) {
    const { reasoning, content } = choice?.delta ?? {};
    if (reasoning) {
      this.#part("details").hidden = false;
      this.#part(".reasoning").append(reasoning);
    }
    if (content) {
      this.#part("summary").textContent = "Reasoning";
      this.answer += content;
      this.#part(".answer").textContent = this.answer.trimStart();
    }
    if (choice?.finish_reason === "length") this.#ending = "cut off at the limit on its length";
    if (usage?.completion_tokens > this.#tokens) this.#count(usage.completion_tokens);
  }

  finish(ending) {
    this.#ending ??= ending;
    this.#part("summary").textContent = "Reasoning";
    this.element.removeAttribute("aria-busy");
    this.#showSpeed();
  }

  #count(tokens) {
    // The rate runs from the first token, so the time spent on the prompt is not in it.
    const now = performance.now();
    this.#first ??= { tokens, time: now };
    this.#tokens = tokens;
    if (now > this.#first.time) this.#rate = (1000 * (tokens - this.#first.tokens)) / (now - this.#first.time);
    this.#showSpeed();
  }

  #showSpeed() {
    const count = `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`;
    const rate = this.#rate && `${this.#rate.toFixed(1)} tokens/s`;
    this.#part(".speed").textContent = [count, rate, this.#ending].filter(Boolean).join(" · ");
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
