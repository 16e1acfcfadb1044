const KEY = "stoker.key";

export class KeyNeeded extends Error {}
export class NotFound extends Error {}

export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

export async function ask(path, options = {}) {
  return (await send(path, options)).json();
}

/** For a reply that is a line of JSON at a time. Gives together the lines that arrive together. */
export async function* askForLines(path, options) {
  const reader = (await send(path, options)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield lines.map((line) => JSON.parse(line));
  }
}

async function send(path, options) {
  const authorization = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const reply = await fetch(`ui/${path}`, { ...options, headers: { ...options.headers, ...authorization } });
  if (reply.ok) return reply;
  const body = await reply.json().catch(() => null); // a proxy's error page is not JSON
  if (body?.type === "InvalidKeyException") throw new KeyNeeded(body.message);
  if (body?.type === "ResourceNotFoundException") throw new NotFound(body.message);
  throw new Error([body?.message ?? `Status ${reply.status}.`, body?.cause].filter(Boolean).join(" "));
}
