// Reaching the server, and saying in plain words why that failed.

import { $ } from "./page.js";

const MAX_REFERENCE_BYTES = 2.5 * 1024 * 1024; // as base64, it fits the speech stream's config

const key = () => $("key").value.trim();

export async function getJson(path) {
  // Browsers send a socket's key as a subprotocol, which allows only these characters.
  if (!/^[\w!#$%&'*+.^`|~-]*$/.test(key())) {
    throw new Error("A browser cannot send an API key that has spaces or marks such as = / : in it.");
  }
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const reply = await fetch(path, { headers }).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running, then try again.");
  });
  if (reply.status === 401) {
    throw new Error(
      key() ? "The server did not accept that API key." : "This server needs an API key. Enter it under Settings.",
    );
  }
  if (!reply.ok) {
    const body = await reply.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
  }
  return reply.json();
}

export function explain(error) {
  return error.code === "resource_exhausted"
    ? "The server is full: all of its sessions are in use. Try again in a moment."
    : error.message;
}

/** A socket that keeps events until it is open. Binary frames arrive as {type: "audio", pcm}. */
export class Socket {
  #socket;
  #waiting = [];

  constructor(path, onEvent, onLost) {
    const url = new URL(path, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const socket = new WebSocket(url, key() ? ["realtime", `openai-insecure-api-key.${key()}`] : []);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#waiting.splice(0).forEach((frame) => socket.send(frame));
    socket.onmessage = ({ data }) =>
      onEvent(typeof data === "string" ? JSON.parse(data) : { type: "audio", pcm: data });
    socket.onclose = onLost;
    this.#socket = socket;
  }

  get unsentBytes() {
    return this.#socket.bufferedAmount;
  }

  send(type, fields = {}) {
    const frame = JSON.stringify({ type, ...fields });
    if (this.#socket.readyState === WebSocket.CONNECTING) this.#waiting.push(frame);
    else if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(frame);
  }

  close() {
    this.#socket.onmessage = this.#socket.onclose = null;
    this.send("session.close");
    this.#socket.close(1000);
  }
}

export function toBase64(buffer) {
  return btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
}

export function fromBase64(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer;
}

/** The chosen voice, as fields that both sockets take. */
export async function voiceFields() {
  const fields = $("voice").value ? { voice: $("voice").value } : {};
  const [clip] = $("reference").files;
  if (!clip) return fields;
  if (clip.size > MAX_REFERENCE_BYTES) {
    throw new Error("The reference voice is larger than 2.5 MB. A few seconds of speech are enough.");
  }
  const type = clip.type.startsWith("audio/") ? clip.type : "audio/wav";
  return { ...fields, ref_audio: `data:${type};base64,${toBase64(await clip.arrayBuffer())}` };
}
