// The chats, in the browser's IndexedDB. Servers under different prefixes of one origin keep theirs apart.

import { report } from "./dom.js";

export const NAME = `octavo:${new URL(".", document.baseURI).pathname}`;
const otherTabs = new BroadcastChannel(NAME);
let database = null;

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

async function use(mode, act) {
  try {
    database ??= settled(
      Object.assign(indexedDB.open(NAME, 1), {
        onupgradeneeded: ({ target }) => target.result.createObjectStore("chats", { keyPath: "id" }),
      }),
    );
    const transaction = (await database).transaction("chats", mode);
    const request = act(transaction.objectStore("chats"));
    await settled(transaction);
    return request.result;
  } catch {
    report("The browser's storage is full or switched off, so this chat will not outlast the page.");
  }
}

export async function loadChats() {
  return (await use("readonly", (chats) => chats.getAll())) ?? [];
}

export async function saveChat(chat) {
  await use("readwrite", (chats) => chats.put(chat));
  otherTabs.postMessage(chat.id);
}

export async function deleteChat(chat) {
  await use("readwrite", (chats) => chats.delete(chat.id));
  otherTabs.postMessage(chat.id);
}

/** The listener gets the id of a chat that another tab has changed, and the chat unless it was deleted. */
export function watchChats(listener) {
  otherTabs.onmessage = async ({ data: id }) => listener(id, await use("readonly", (chats) => chats.get(id)));
}

/** A small value in "localStorage" or "sessionStorage". Where the browser forbids those, the page only forgets it. */
export function remembered(storage, name, fallback) {
  let value = fallback;
  const attempt = (act) => {
    try {
      act(window[storage], `${NAME}:${name}`);
    } catch {}
  };
  attempt((items, key) => (value = JSON.parse(items.getItem(key)) ?? fallback));
  return {
    get: () => value,
    set(next) {
      value = next;
      attempt((items, key) => items.setItem(key, JSON.stringify(next)));
    },
  };
}
