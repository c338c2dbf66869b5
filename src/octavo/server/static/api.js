// The server's API. Every URL is relative, so the page works under any prefix.

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function request(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server reads its keys as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The server answered with status ${response.status}.`, response.status);
}

/** Those that chat. Only a server of several models gives their `tasks` and `state`. */
export async function listModels(key) {
  const { data } = await (await request("v1/models?page", key)).json();
  const chatting = data.filter(({ tasks }) => tasks?.includes("generate") ?? true);
  return chatting.map(({ id, state, error, input_modalities }) => ({ id, state, error, input_modalities }));
}

export async function* streamChat(fields, key, signal) {
  const stream_options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, stream: true, stream_options });
  const response = await request("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code);
      yield chunk;
    }
  }
  throw new ApiError("The server stopped in the middle of its answer.");
}

/** Each vllm: metric by its bare name, summed over its labels. */
export async function readMetrics() {
  const text = await (await request("metrics?plots", "", { signal: AbortSignal.timeout(5000) })).text();
  const totals = {};
  for (const [, name, value] of text.matchAll(/^vllm:(\w+).* (\S+)$/gm)) {
    totals[name] = (totals[name] ?? 0) + Number(value);
  }
  return totals;
}
