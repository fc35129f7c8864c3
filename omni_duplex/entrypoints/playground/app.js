// Starts the page: the tabs, and the settings that depend on the model.

import { $, isShown, notify, withdraw } from "./page.js";
import { getJson } from "./server.js";
import { setUpSpeak } from "./speak.js";
import { setUpTalk } from "./talk.js";

const RETRY_MS = 3000;
const TABS = {
  talk: { needs: "converses", otherwise: "Talk is off: this server has no model that holds a conversation." },
  speak: { needs: "speaks", otherwise: "Speak text is off: this server has no text-to-speech model." },
};

let capabilities = {};
let currentTab = "talk"; // null if the server can do neither
let retryTimer;

const works = (name) => capabilities[TABS[name].needs] !== false;

function render() {
  const names = Object.keys(TABS);
  for (const name of names) {
    $(name).hidden = name !== currentTab;
    $(`${name}-tab`).disabled = !works(name);
    $(`${name}-tab`).setAttribute("aria-selected", name === currentTab);
    $(`${name}-tab`).tabIndex = name === currentTab ? 0 : -1;
  }
  const reasons = names.filter((name) => !works(name)).map((name) => TABS[name].otherwise);
  $("unavailable").textContent = reasons.join(" ");
  $("unavailable").hidden = !reasons.length;
  document.querySelector("main").hidden = !currentTab;
  for (const node of document.querySelectorAll("[data-tab], [data-needs], [data-unless]")) {
    const { tab = currentTab, needs, unless } = node.dataset;
    const isOfNoUse = Boolean(needs && !capabilities[needs]) || Boolean(capabilities[unless]);
    node.hidden = tab !== currentTab || isOfNoUse;
  }
}

function selectTab(name) {
  if (name !== currentTab) {
    leave[currentTab]?.();
    withdraw("session");
    currentTab = name;
  }
  render();
}

function showModel(model, voices) {
  const shown = Array.from($("voice").options, ({ value }) => value);
  const chosen = $("voice").value;
  if (String(shown) !== String(voices)) {
    $("voice").replaceChildren(...voices.map((name) => new Option(name, name, false, name === chosen)));
  }
  $("model").textContent = model.id;
  capabilities = model.capabilities;
  selectTab([currentTab, ...Object.keys(TABS)].find((name) => name && works(name)) ?? null);
}

/**
 * Resolves to the model's capabilities, or says why not and resolves to null.
 * Also run before each socket opens, since a browser never tells why a socket was refused.
 */
async function loadModel({ isRetry = false } = {}) {
  const triedKey = $("key").value;
  try {
    const [model] = (await getJson("v1/models")).data;
    const hasVoices = model.capabilities.speaks !== false || model.capabilities.speaks_continuously;
    const { voices, languages = {} } = hasVoices ? await getJson("v1/audio/voices") : { voices: [] };
    clearTimeout(retryTimer);
    withdraw("server");
    // With several languages, "default" comes first: it leaves a call's voice to each reply's language.
    const codes = new Set(Object.values(languages).flatMap((tag) => tag?.split("-")[0] ?? []));
    showModel(model, codes.size > 1 ? [...new Set(["default", ...voices])] : voices);
    return capabilities;
  } catch (error) {
    if (triedKey !== $("key").value) return loadModel({ isRetry });
    $("model").textContent = "No model yet";
    if (!isRetry || isShown("server")) notify("server", error.message);
    clearTimeout(retryTimer);
    // So that the notice goes when the server is back. A refused key is not tried again.
    if (error.cause !== "key") retryTimer = setTimeout(() => loadModel({ isRetry: true }), RETRY_MS);
    return null;
  }
}

const leave = { talk: setUpTalk(loadModel), speak: setUpSpeak(loadModel) };
addEventListener("pagehide", () => leave[currentTab]?.());

for (const [name, other] of [["talk", "speak"], ["speak", "talk"]]) {
  $(`${name}-tab`).onclick = () => selectTab(name);
  $(`${name}-tab`).onkeydown = ({ key }) => {
    if ((key !== "ArrowLeft" && key !== "ArrowRight") || !works(other)) return;
    selectTab(other);
    $(`${other}-tab`).focus();
  };
}

$("key").onchange = () => loadModel();
$("dismiss").onclick = () => withdraw();
$("session-settings").addEventListener("change", () => withdraw("session"));
$("reference").onchange = () => ($("clear-reference").hidden = !$("reference").files.length);
$("clear-reference").onclick = () => {
  $("reference").value = "";
  $("reference").focus();
  $("reference").dispatchEvent(new Event("change", { bubbles: true }));
};
loadModel();
