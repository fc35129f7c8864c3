// Serves the page, and gives it client secrets. The API key never leaves this process.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";

const { OMNI_DUPLEX_URL = "http://127.0.0.1:8000", OMNI_DUPLEX_API_KEY = "unused", PORT = 3000 } = process.env;
const FILES = {
  "/": ["text/html", "index.html"],
  "/page.js": ["text/javascript", "page.js"],
  "/sdk.js": ["text/javascript", "node_modules/@openai/agents-realtime/dist/bundle/openai-realtime-agents.umd.js"],
};

// Whoever can reach this route can open a session, so a real application checks its user here.
async function token() {
  const reply = await fetch(`${OMNI_DUPLEX_URL}/v1/realtime/client_secrets`, {
    method: "POST",
    headers: { Authorization: `Bearer ${OMNI_DUPLEX_API_KEY}`, "Content-Type": "application/json" },
    body: JSON.stringify({
      expires_after: { seconds: 60 },
      session: { type: "realtime", max_output_tokens: 100 }, // the page cannot change these
    }),
  });
  const { value, error } = await reply.json();
  if (!reply.ok) throw new Error(error.message);
  return { url: `${OMNI_DUPLEX_URL}/v1/realtime/calls`, apiKey: value };
}

async function answer({ method, url }) {
  if (method === "POST" && url === "/token") return [200, "application/json", JSON.stringify(await token())];
  if (!Object.hasOwn(FILES, url)) return [404, "text/plain", "Not found"];
  const [type, path] = FILES[url];
  return [200, type, await readFile(new URL(path, import.meta.url))];
}

const server = createServer(async (request, response) => {
  const [status, type, body] = await answer(request).catch((error) => [500, "text/plain", String(error.cause ?? error)]);
  response.writeHead(status, { "Content-Type": `${type}; charset=utf-8` }).end(body);
});
server.listen(PORT, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`));
