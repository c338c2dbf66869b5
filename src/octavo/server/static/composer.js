// The message that is being written, with the pictures that are picked, pasted or dropped for it.

import { page, report, submitOnEnter } from "./dom.js";
import { prepare, thumbnail } from "./pictures.js";

export class Composer {
  #pictures = [];
  #preparing = Promise.resolve();

  /** `send(question, pictures)` says whether it took them. */
  constructor(send) {
    submitOnEnter(page.message);
    page.composer.addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#preparing;
      const { question, pictures } = this.draft;
      if ((question.trim() || pictures.length) && send(question, pictures)) this.draft = undefined;
    });
    page.attach.addEventListener("click", () => page.files.click());
    page.files.addEventListener("change", () => {
      this.#add(page.files.files);
      page.files.value = "";
    });
    document.addEventListener("paste", (event) => {
      // Word processors and spreadsheets put a picture of the copied text beside it.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/html") && types.includes("text/plain"))) return;
      event.preventDefault();
      this.#add(files);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        page.composer.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#add(event.dataTransfer.files);
      });
    }
  }

  get draft() {
    return { question: page.message.value, pictures: this.#pictures };
  }

  set draft({ question, pictures } = { question: "", pictures: [] }) {
    page.message.value = question;
    this.#setPictures(pictures);
  }

  #add(files) {
    if (page.attach.hidden) return report("This model takes no pictures.");
    report("");
    for (const file of files) {
      this.#preparing = this.#preparing
        .then(async () => {
          const picture = await prepare(file);
          this.#setPictures([...this.#pictures, picture]);
        })
        .catch(() => report(`${file.name} is not a picture that this browser can read.`));
    }
    page.message.focus();
  }

  #setPictures(pictures) {
    this.#pictures = pictures;
    const remover = (picture) => () => this.#setPictures(pictures.filter((other) => other !== picture));
    page.tray.replaceChildren(...pictures.map((picture) => thumbnail(picture, remover(picture))));
  }
}
