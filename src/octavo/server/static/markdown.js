// A model's Markdown, as elements that can run nothing and load nothing.
//
// There are three guards: HTML in the text is not parsed, DOMPurify keeps only the listed tags, and the page's policy
// forbids inline scripts and other hosts. An image becomes a link.

import { clone, copyOnClick } from "./dom.js";
import hljs from "./vendor/highlight.min.js";
import { Marked } from "./vendor/marked.esm.js";

const PROSE = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  ALLOW_DATA_ATTR: false,
  RETURN_DOM_FRAGMENT: true,
};
const FORMULA = { USE_PROFILES: { mathMl: true }, ADD_ATTR: ["class", "style"], FORBID_ATTR: ["href", "id"], IN_PLACE: true };
const MAX_HIGHLIGHTED = 20_000; // Characters. A block is coloured again as each of its tokens arrives.

const escaped = (text) => text.replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);

/** Syntax that Markdown lacks. The pattern's first group that matches is its content. */
function extension(name, level, start, pattern, render) {
  return {
    name,
    level,
    // A pattern may also match a blank line, which ends the search: no paragraph goes on beyond one.
    start(source) {
      const found = start.exec(source);
      return found?.[0].trim() ? found.index : undefined;
    },
    tokenizer(source) {
      const [raw, ...groups] = pattern.exec(source) ?? [];
      return raw && { type: name, raw, text: groups.find(Boolean) ?? "" };
    },
    renderer: ({ text }) => render(escaped(text)),
  };
}

const shownApart = (tex) => `<span class="tex apart">${tex}</span>`;
const marked = new Marked({
  breaks: true,
  tokenizer: { html() {}, tag() {} },
  renderer: {
    image: ({ href, text }) => `<a href="${escaped(href)}">${escaped(`Image: ${text || href}`)}</a>`,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
  extensions: [
    // As a block, so that its lines are not taken for lists or headings.
    extension("formula", "block", /\n *(\$\$|\\\[) *\n|\n\n/, /^ *(?:\$\$([^$]+)\$\$|\\\[((?:(?!\\\])[^])+)\\\]) *(?:\n|$)/, shownApart),
    extension("displayed", "inline", /\$\$/, /^\$\$([^$]+)\$\$/, shownApart),
    // A lone dollar opens a formula only if the closing one hugs it too, so "$5 or $10" stays prices.
    extension("inline", "inline", /\$|\\\(/, /^(?:\\\((.{1,1000}?)\\\)|\$(?!\s)([^$\n`]+)(?<!\s)\$(?!\w))/, (tex) => `<span class="tex">${tex}</span>`),
    extension("tableBreak", "inline", /<br/, /^<br ?\/?>/, () => "<br>"), // A table's cell has no other.
  ],
});

function render(token) {
  const block = document.createElement("div");
  block.append(DOMPurify.sanitize(marked.parser([token]), PROSE));
  for (const part of block.querySelectorAll("p, li, h1, h2, h3, h4, h5, h6, td, th")) part.dir = "auto";
  for (const link of block.querySelectorAll("a[href]")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  block.querySelectorAll("pre").forEach(frameCode);
  block.querySelectorAll(".tex").forEach(setFormula);
  return block;
}

function frameCode(pre) {
  const [code, frame] = [pre.firstElementChild, clone("code")];
  const [text, language] = [code.textContent.replace(/\n$/, ""), code.className.replace("language-", "")];
  code.className = "";
  if (text.length <= MAX_HIGHLIGHTED && hljs.getLanguage(language)) {
    code.replaceChildren(DOMPurify.sanitize(`<span>${hljs.highlight(text, { language }).value}</span>`, PROSE));
  }
  frame.querySelector("span").textContent = language;
  copyOnClick(frame.querySelector("button"), () => text);
  pre.replaceWith(frame);
  frame.append(pre);
}

function setFormula(holder) {
  const [tex, displayMode] = [holder.textContent, holder.classList.contains("apart")];
  try {
    temml.render(tex, holder, { displayMode, throwOnError: true, maxSize: [20, 200] });
    for (const math of holder.children) DOMPurify.sanitize(math, FORMULA);
  } catch {
    holder.textContent = displayMode ? `$$${tex}$$` : `$${tex}$`;
  }
}

/** Shows a text that grows. Blocks that have not changed stay as they are, so a reader can select them meanwhile. */
export class Markdown {
  #element;
  #sources = [];

  constructor(element) {
    this.#element = element;
  }

  show(text) {
    try {
      this.#update(marked.lexer(text));
    } catch {
      // A model that repeats itself can nest quotes or lists deeper than the parser's stack.
      this.#sources = [];
      this.#element.replaceChildren(Object.assign(document.createElement("pre"), { textContent: text }));
    }
  }

  #update(lexed) {
    const tokens = lexed.filter(({ type }) => type !== "space" && type !== "def");
    // A link's definition may come after the blocks that use it.
    const sources = tokens.map(({ raw }) => `${Object.keys(lexed.links).length} ${raw.trimEnd()}`);
    let numKept = 0;
    while (numKept < sources.length && sources[numKept] === this.#sources[numKept]) numKept++;
    for (const stale of [...this.#element.children].slice(numKept)) stale.remove();
    this.#element.append(...tokens.slice(numKept).map(render));
    this.#sources = sources;
  }
}
