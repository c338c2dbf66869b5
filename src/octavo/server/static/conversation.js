// A chat, as plain data that the browser can store.
//
// A turn is a question with its answer. Retrying or editing adds a turn beside the old one, so the turns are a tree and
// nothing is lost. Each names its parent by index, and `leaf` is the last turn of the branch in view.

import { toDataUrl } from "./pictures.js";

export const ROOT = -1;

export function newChat(model, settings) {
  const id = [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join("");
  return { id, time: Date.now(), model, settings, turns: [], leaf: ROOT };
}

export function titleOf(chat) {
  const [first] = branch(chat);
  return first?.question.trim().replace(/\s+/g, " ").slice(0, 80) || "A picture";
}

export function branch(chat, leaf = chat.leaf) {
  const turns = [];
  for (let index = leaf; index !== ROOT; index = chat.turns[index].parent) turns.unshift(chat.turns[index]);
  return turns;
}

export function versionsOf(chat, turn) {
  return chat.turns.filter((other) => other.parent === turn.parent);
}

/** Bring a turn into view, with the latest of what followed it. */
export function choose(chat, turn) {
  for (let index = chat.turns.indexOf(turn); index >= 0; index = chat.turns.findLastIndex(({ parent }) => parent === chat.leaf)) {
    chat.leaf = index;
  }
}

export function addTurn(chat, parent, question, pictures) {
  // It is stored as interrupted until it ends, in case the page closes first.
  const turn = { parent, question, pictures, model: chat.model, reasoning: "", answer: "", tokens: 0, ending: "interrupted" };
  Object.assign(chat, { leaf: chat.turns.push(turn) - 1, time: Date.now() });
  return turn;
}

/** The body of the request for a turn's answer. */
export async function requestFor(chat, turn) {
  const { system, thinking, ...sampling } = chat.settings;
  const messages = system?.trim() ? [{ role: "system", content: system }] : [];
  // A turn without an answer is left out, as many templates demand that the roles alternate.
  for (const earlier of branch(chat, turn.parent).filter(({ answer }) => answer)) {
    messages.push(await asMessage(earlier), { role: "assistant", content: earlier.answer });
  }
  messages.push(await asMessage(turn));
  const chat_template_kwargs = thinking && { thinking: thinking === "on", enable_thinking: thinking === "on" };
  return { model: turn.model, messages, chat_template_kwargs, ...sampling };
}

async function asMessage({ question, pictures }) {
  if (!pictures.length) return { role: "user", content: question };
  const urls = await Promise.all(pictures.map(toDataUrl));
  const parts = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: question ? [...parts, { type: "text", text: question }] : parts };
}

/** A function that adds each chunk of a stream to the turn. */
export function recorder(turn) {
  let first = null;
  turn.isCut = false;
  return ({ choices: [choice], usage }) => {
    const [now, { reasoning, content }] = [performance.now(), choice?.delta ?? {}];
    turn.reasoning += reasoning ?? "";
    turn.answer += content ?? "";
    turn.isCut ||= choice?.finish_reason === "length";
    if (!(usage?.completion_tokens > turn.tokens)) return;
    // The clock runs from the first token, so the time spent on the prompt is not in the rate.
    turn.tokens = usage.completion_tokens;
    first ??= { tokens: turn.tokens, time: now };
    const seconds = (now - first.time) / 1000;
    if (seconds > 0 && turn.tokens > first.tokens) turn.rate = (turn.tokens - first.tokens) / seconds;
    if (reasoning) turn.thinkingSeconds = seconds;
  };
}
