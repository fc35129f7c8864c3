// Reaching the server, and saying in plain words why that failed.

import { $ } from "./page.js";

const MAX_REFERENCE_BYTES = 2.5 * 1024 * 1024; // as base64, it fits the speech stream's config
export const PATIENCE_MS = 8000; // for an answer that takes the server no work
export const NOT_ANSWERING = "The server is not answering. It may be overloaded or frozen.";
export const CONNECTION_LOST = "The connection to the server was lost.";

const WORDS_BY_CODE = {
  input_audio_buffer_full: "You have spoken for longer than the server can hold. Pause, so that it can answer.",
  text_buffer_full: "That is more text than the server takes at once. Speak it in parts.",
};
const WORDS_BY_FIELD = {
  ref_audio: "the reference voice",
  video_frames: "the camera's feed",
  instructions: "the instructions",
};
const FIELD = /(?:\b[Tt]he )?(?:\b\w+\.)*\b(ref_audio|video_frames|instructions)\b(?:\[\d+\])?/g;

export const key = () => $("key").value.trim();

/** Fails in plain words, with the cause "key" if another key would mend it. */
export async function request(path, options) {
  // Browsers send a socket's key as a subprotocol, which allows only these characters.
  if (!/^[\w!#$%&'*+.^`|~-]*$/.test(key())) {
    const words = "A browser cannot send an API key that has spaces or marks such as = / : in it.";
    throw new Error(words, { cause: "key" });
  }
  const headers = key() ? { Authorization: `Bearer ${key()}` } : {};
  const reply = await fetch(path, { headers, ...options }).catch(({ name }) => {
    if (name === "TimeoutError") throw new Error(NOT_ANSWERING);
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (reply.status === 401) {
    const words = key()
      ? "The server did not accept that API key."
      : "This server needs an API key. Enter it under Settings.";
    throw new Error(words, { cause: "key" });
  }
  if (!reply.ok) {
    const body = await reply.json().catch(() => null);
    throw new Error(body?.error?.message ? explain(body.error) : `The server answered with status ${reply.status}.`);
  }
  return reply;
}

export async function getJson(path) {
  return (await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** An error of the API, in the words that the page uses. */
export function explain({ code, message, param }) {
  if (code === "resource_exhausted" && !message.includes("not taking work")) {
    return "The server is full: all of its sessions are in use. Try again in a moment.";
  }
  const rename = (text) => text.replace(FIELD, (_, field) => WORDS_BY_FIELD[field]);
  const named = param?.match(FIELD) && !message.match(FIELD) ? `${param}: ${message}` : message;
  const words = WORDS_BY_CODE[code] ?? rename(named);
  return words.charAt(0).toUpperCase() + words.slice(1);
}

export function toBase64(buffer) {
  return btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
}

export function fromBase64(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0)).buffer;
}

/** The chosen voice, as fields that a call and the speech stream both take. */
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
