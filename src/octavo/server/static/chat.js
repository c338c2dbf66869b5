// The page's state: which chats there are, which is in view, and which are being answered.

import { ApiError, listModels, streamChat } from "./api.js";
import { Composer } from "./composer.js";
import { ROOT, addTurn, branch, choose, newChat, recorder, requestFor, titleOf, versionsOf } from "./conversation.js";
import { page, report } from "./dom.js";
import { checkSettings, closeOverlays, listChats, readSettings, showSettings } from "./panels.js";
import { deleteChat, loadChats, remembered, saveChat, watchChats } from "./store.js";
import { TurnView } from "./turn.js";

const SAVE_PERIOD_MS = 2000;
const MIN_PAINT_PERIOD_MS = 25;
const key = remembered("sessionStorage", "key", ""); // It outlasts a reload, but not the tab.
const latest = remembered("localStorage", "latest", { model: "", settings: {} }); // What a new chat begins with.
const chats = new Map();
const answering = new Map(); // By chat id: the turn, and the controller that stops it.
const drafts = new Map();
const views = new WeakMap();
const composer = new Composer((question, pictures) => ask(chat.leaf, question, pictures));
let chat = newChat(latest.get().model, latest.get().settings);
let models = [];

// ---- Showing

function isAtEnd() {
  const { scrollHeight, scrollTop, clientHeight } = page.scroller;
  return scrollHeight - scrollTop - clientHeight < 40;
}

function scrollToEnd() {
  page.scroller.scrollTop = page.scroller.scrollHeight;
}

function viewOf(turn) {
  const step = (by) => {
    const versions = versionsOf(chat, turn);
    choose(chat, versions[versions.indexOf(turn) + by]);
    saveChat(chat);
    showChat();
  };
  const askAgain = (question) => ask(turn.parent, question, turn.pictures);
  return views.get(turn) ?? views.set(turn, new TurnView(turn, { ask: askAgain, step })).get(turn);
}

function showTurn(turn) {
  const live = answering.get(chat.id);
  const namesModel = chat.turns.some(({ model }) => model !== turn.model);
  viewOf(turn).update({ versions: versionsOf(chat, turn), isLive: live?.turn === turn, isLocked: Boolean(live), namesModel });
}

function showChat() {
  const turns = branch(chat);
  turns.forEach(showTurn);
  // Turns that stay are not moved, so that they keep their focus and selection.
  const elements = turns.map((turn) => viewOf(turn).element);
  for (const element of [...page.turns.children]) if (!elements.includes(element)) element.remove();
  page.turns.append(...elements.filter((element) => !element.isConnected));
  page.send.hidden = answering.has(chat.id);
  page.stop.hidden = !answering.has(chat.id);
  document.title = turns.length ? `${titleOf(chat)} · Octavo` : "Octavo";
  showList();
}

function showList() {
  listChats([...chats.values()], chat, remove);
}

/** Make a change, and follow it down unless the reader has scrolled away. */
function following(change) {
  const wasAtEnd = isAtEnd();
  change();
  if (wasAtEnd) scrollToEnd();
  page["to-end"].hidden = isAtEnd();
}

function showModels() {
  const short = (id) => id.split("/").findLast(Boolean);
  const label = ({ id, state }) => {
    const name = models.filter((other) => short(other.id) === short(id)).length > 1 ? id : short(id);
    return state && state !== "loaded" ? `${name} (${state})` : name;
  };
  page.model.replaceChildren(...models.map((model) => Object.assign(new Option(label(model), model.id), { title: model.error ?? model.id })));
  page.model.hidden = !models.length;
  const model = models.find(({ id }) => id === chat.model) ?? models.find(({ state }) => state === "loaded") ?? models[0];
  if (!model) return;
  page.model.value = chat.model = model.id;
  page.attach.hidden = page["takes-pictures"].hidden = !model.input_modalities.includes("image");
}

function open(next) {
  drafts.set(chat.turns.length ? chat.id : "", composer.draft);
  chat = next ?? newChat(latest.get().model, latest.get().settings);
  composer.draft = drafts.get(next?.id ?? "");
  showSettings(chat.settings);
  showModels();
  showChat();
  scrollToEnd();
}

// ---- The server

function setLocked(isLocked) {
  if (page.composer.hidden === isLocked) return;
  page.unlock.hidden = !isLocked;
  page.composer.hidden = isLocked;
  (isLocked ? page.key : page.message).focus();
}

function explain(error) {
  if (!(error instanceof ApiError)) return report("The server cannot be reached.");
  if (error.status === 401) {
    setLocked(true);
    report(key.get() ? "The server does not accept that key." : "");
    return key.set("");
  }
  const isTooLong = /maximum context length is \d+ tokens, and/.test(error.message);
  report(isTooLong ? "That message does not fit in the model's context. Shorten it, or begin a new chat." : error.message);
}

async function refreshModels() {
  const listed = await listModels(key.get());
  setLocked(false);
  if (JSON.stringify(listed) === JSON.stringify(models)) return; // New options would close the open picker.
  models = listed;
  showModels();
}

/** Start a turn after `parent`, if the chat is free. */
function ask(parent, question, pictures) {
  if (answering.has(chat.id) || !checkSettings()) return false;
  report("");
  if (!chats.has(chat.id)) history.replaceState(null, "", `#${chat.id}`);
  const [leaf, turn, controller] = [chat.leaf, addTurn(chat, parent, question, pictures), new AbortController()];
  chats.set(chat.id, chat);
  drafts.delete("");
  answering.set(chat.id, { turn, controller });
  showChat();
  scrollToEnd();
  answer(chat, turn, controller.signal, leaf);
  return true;
}

/** It goes on while another chat is in view. */
async function answer(owner, turn, signal, earlierLeaf) {
  const record = recorder(turn);
  const save = () => chats.has(owner.id) && saveChat(owner);
  const timer = setInterval(() => (save(), refreshModels().catch(() => {})), SAVE_PERIOD_MS);
  let [painting, pause] = [null, 0];
  const paint = () => {
    const start = performance.now();
    if (owner === chat) following(() => showTurn(turn));
    // The whole answer is parsed each time, so a long one is shown less often, and the page stays quick to use.
    [painting, pause] = [null, MIN_PAINT_PERIOD_MS + 4 * (performance.now() - start)];
  };
  save();
  try {
    for await (const chunk of streamChat(await requestFor(owner, turn), key.get(), signal)) {
      record(chunk);
      painting ??= setTimeout(paint, pause);
    }
    turn.ending = null;
  } catch (error) {
    turn.ending = signal.aborted ? "stopped" : "broken off";
    if (!signal.aborted) explain(error);
  }
  clearInterval(timer);
  clearTimeout(painting);
  answering.delete(owner.id);
  if (turn.ending && !turn.answer && !turn.reasoning && owner === chat) takeBack(turn, earlierLeaf);
  save();
  following(showChat);
  refreshModels().catch(() => {});
}

/** Undo a turn that failed before its first word, and give its question back unless it was a retry. */
function takeBack(turn, earlierLeaf) {
  const isRetry = versionsOf(chat, turn).some((other) => other !== turn && other.question === turn.question);
  const { question, pictures } = composer.draft;
  if (!isRetry && (question || pictures.length)) return; // There is no room to give it back, so it stays.
  if (!isRetry) composer.draft = turn;
  chat.turns.pop();
  chat.leaf = earlierLeaf;
  if (chat.leaf !== ROOT) return;
  chats.delete(chat.id);
  deleteChat(chat);
  history.replaceState(null, "", "#");
}

// ---- What people do

function begin() {
  if (chat.turns.length) location.hash = "";
  page.message.focus();
}

function remove(gone) {
  answering.get(gone.id)?.controller.abort();
  chats.delete(gone.id);
  deleteChat(gone);
  page.deleted.hidden = false;
  page.undo.onclick = () => {
    page.deleted.hidden = true;
    if (gone.turns.length) saveChat(chats.set(gone.id, gone).get(gone.id));
    showList();
  };
  if (gone === chat) location.hash = "";
  showList();
}

function keepChoices() {
  Object.assign(chat, { model: page.model.value || chat.model, settings: readSettings() });
  latest.set({ model: chat.model, settings: chat.settings });
  if (chats.has(chat.id)) saveChat(chat);
}

page.settings.addEventListener("input", keepChoices);
page.settings.addEventListener("submit", (event) => event.preventDefault());
page.defaults.addEventListener("click", () => (showSettings({}), keepChoices()));
page.model.addEventListener("change", () => (keepChoices(), showModels()));
page["new-chat"].addEventListener("click", begin);
page.search.addEventListener("input", showList);
page.stop.addEventListener("click", () => answering.get(chat.id)?.controller.abort());
page["to-end"].addEventListener("click", scrollToEnd);
page.scroller.addEventListener("scroll", () => (page["to-end"].hidden = isAtEnd()));
page.unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  key.set(page.key.value.trim());
  page.key.value = "";
  refreshModels().then(() => report(""), explain);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || page.viewer.open) return;
  if (page.scrim.clientWidth) closeOverlays();
  else answering.get(chat.id)?.controller.abort();
});
window.addEventListener("hashchange", () => {
  report("");
  page.deleted.hidden ||= Boolean(location.hash);
  open(chats.get(location.hash.slice(1)));
});
window.addEventListener("focus", () => refreshModels().catch(() => {}));

watchChats((id, changed) => {
  if (answering.has(id)) return;
  if (changed) chats.set(id, changed);
  else chats.delete(id);
  if (id === chat.id) open(changed);
  else showList();
});

page["base-url"].textContent = new URL("v1", document.baseURI).href;
showSettings(chat.settings);
refreshModels().catch(explain);
for (const stored of await loadChats()) if (!chats.has(stored.id)) chats.set(stored.id, stored);
if (!chat.turns.length && chats.has(location.hash.slice(1))) open(chats.get(location.hash.slice(1)));
else showList();
