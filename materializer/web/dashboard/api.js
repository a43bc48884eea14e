// Requests to the daemon. Streams use fetch, as EventSource could carry the token only in its URL.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const useToken = (token) => sessionStorage.setItem("token", token);
export const hasToken = () => sessionStorage.getItem("token") !== null;
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export const messageOf = (error) =>
  error instanceof Refusal ? error.message : "The daemon does not answer. Trying again.";

/** The name is in the query because a path cannot hold every name. */
export const viewPath = (name, route = "", query = {}) =>
  `views/-${route}?${new URLSearchParams({ name, ...query })}`;

export async function get(path, signal) {
  return parse(await (await request(path, signal)).text());
}

export async function* events(path, signal) {
  const reader = (await request(path, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = chunk.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield parse(line.slice("data:".length));
  }
}

async function request(path, signal) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem("token")}` } : {};
  const response = await fetch(path, { headers, signal });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  return response;
}

/** Keeps the digits of 64-bit integers, which a JavaScript number would round. */
const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
      ? BigInt(context.source)
      : value,
  );
