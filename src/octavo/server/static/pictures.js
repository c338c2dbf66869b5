// The pictures that people attach. They are drawn on canvases, so the page's policy need allow no data: or blob: image.

import { clone, page } from "./dom.js";

const MAX_SIDE = 2048;
const MAX_BYTES = 4 << 20;
const SERVER_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];

/** The picture within a square, on white, which is what the server puts behind a transparent one. */
async function draw(blob, maxSide) {
  const bitmap = await createImageBitmap(blob);
  const scale = Math.min(1, maxSide / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "#fff", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return { canvas, isScaled: scale < 1 };
}

/** A copy of a file to keep and send. Each turn sends all of a chat's pictures again, so a large one is scaled down. */
export async function prepare(file) {
  const { canvas, isScaled } = await draw(file, MAX_SIDE);
  if (!isScaled && file.size <= MAX_BYTES && SERVER_TYPES.includes(file.type)) {
    return new Blob([await file.arrayBuffer()], { type: file.type });
  }
  const type = file.type === "image/png" && file.size <= MAX_BYTES ? file.type : "image/jpeg";
  return new Promise((resolve) => canvas.toBlob(resolve, type, 0.92));
}

export function toDataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(blob);
  });
}

/** It opens the picture when clicked. With `remove`, it has a button that calls that. */
export function thumbnail(blob, remove) {
  const element = clone("picture");
  const [show, cross] = element.children;
  draw(blob, 640).then(({ canvas }) => show.append(canvas));
  show.addEventListener("click", async () => {
    page.viewer.replaceChildren((await draw(blob, MAX_SIDE)).canvas);
    page.viewer.showModal();
  });
  if (remove) cross.addEventListener("click", remove);
  else cross.remove();
  return element;
}

page.viewer.addEventListener("click", () => page.viewer.close());
