// The chat. Its history and the API key live in this tab's memory, and nowhere else.

import { ApiError, listModels, streamChat } from "./api.js";
import { Turn } from "./turn.js";

const page = Object.fromEntries([...document.querySelectorAll("[id]")].map((element) => [element.id, element]));
let history = [];
let key = "";
let answering = null;

function report(text) {
  page.problem.textContent = text;
  page.problem.hidden = !text;
}

function explain(error) {
  if (!(error instanceof ApiError)) return report("The server cannot be reached.");
  if (error.status === 401) {
    setLocked(true);
    return report(key ? "The server does not accept that key." : "");
  }
  const isTooLong = error.message.includes("maximum context length");
  report(isTooLong ? "That message does not fit in the model's context. Shorten it, or begin a new chat." : error.message);
}

function setLocked(isLocked) {
  page.unlock.hidden = !isLocked;
  page.composer.hidden = isLocked;
  (isLocked ? page.key : page.message).focus();
}

function setAnswering(controller) {
  answering = controller;
  page.send.hidden = Boolean(controller);
  page.stop.hidden = !controller;
}

async function connect() {
  try {
    const names = await listModels(key);
    const label = (name) => (names.length > 1 ? name : name.split("/").findLast(Boolean));
    page.model.replaceChildren(...names.map((name) => new Option(label(name), name)));
    page.model.hidden = false;
    setLocked(false);
    report("");
  } catch (error) {
    explain(error);
  }
}

/** Make a change, and follow it down unless the reader has scrolled away. */
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  change();
  if (scrollHeight - scrollTop - clientHeight < 40) page.scroller.scrollTop = page.scroller.scrollHeight;
}

async function ask(text) {
  const [turn, question, chat] = [new Turn(text), { role: "user", content: text }, history];
  page.turns.append(turn.element);
  page.scroller.scrollTop = page.scroller.scrollHeight;
  setAnswering(new AbortController());
  let ending = null;
  try {
    const fields = { model: page.model.value, messages: [...chat, question] };
    for await (const chunk of streamChat(fields, key, answering.signal)) following(() => turn.add(chunk));
  } catch (error) {
    ending = answering.signal.aborted ? "stopped" : "broken off";
    if (!answering.signal.aborted) explain(error);
  }
  turn.finish(ending);
  setAnswering(null);
  // A turn without an answer is forgotten, as many templates demand that the roles alternate.
  if (turn.answer) chat.push(question, { role: "assistant", content: turn.answer });
  if (ending && turn.isEmpty) {
    turn.element.remove();
    page.message.value ||= text;
  }
}

page.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = page.message.value;
  if (answering || !text.trim()) return;
  page.message.value = "";
  report("");
  ask(text);
});
page.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  page.composer.requestSubmit();
});
page.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  key = page.key.value.trim();
  page.key.value = "";
  connect();
});
page.stop.addEventListener("click", () => answering?.abort());
document.addEventListener("keydown", (event) => event.key === "Escape" && answering?.abort());
page.clear.addEventListener("click", () => {
  answering?.abort();
  history = [];
  page.turns.replaceChildren();
  report("");
  page.message.focus();
});

page["base-url"].textContent = new URL("v1", document.baseURI).href;
connect();
