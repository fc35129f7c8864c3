// Starts the page: the tabs, and the settings that depend on the model.

import { $, notify } from "./page.js";
import { getJson } from "./server.js";
import { setUpSpeak } from "./speak.js";
import { setUpTalk } from "./talk.js";

let capabilities = {};
let currentTab = "talk";

function showSettings() {
  for (const node of document.querySelectorAll("[data-tab], [data-needs]")) {
    const { tab = currentTab, needs } = node.dataset;
    node.hidden = tab !== currentTab || Boolean(needs && !capabilities[needs]);
  }
}

/** Also run before each socket opens, since a browser never tells why a socket was refused. */
async function loadModel() {
  try {
    const [models, { voices }] = await Promise.all([getJson("v1/models"), getJson("v1/audio/voices")]);
    const chosen = $("voice").value;
    $("voice").replaceChildren(...voices.map((name) => new Option(name, name, false, name === chosen)));
    $("model").textContent = models.data[0].id;
    capabilities = models.data[0].capabilities;
    showSettings();
    return capabilities;
  } catch (error) {
    $("model").textContent = "No model yet";
    throw error;
  }
}

const leave = { talk: setUpTalk(loadModel), speak: setUpSpeak(loadModel) };

function selectTab(name) {
  if (name === currentTab) return;
  leave[currentTab]();
  currentTab = name;
  for (const each of Object.keys(leave)) {
    $(each).hidden = each !== name;
    $(`${each}-tab`).setAttribute("aria-selected", each === name);
    $(`${each}-tab`).tabIndex = each === name ? 0 : -1;
  }
  $(`${name}-tab`).focus();
  showSettings();
}

for (const [name, other] of [["talk", "speak"], ["speak", "talk"]]) {
  $(`${name}-tab`).onclick = () => selectTab(name);
  $(`${name}-tab`).onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") selectTab(other);
  };
}

function refresh() {
  notify(null);
  loadModel().catch((error) => notify(error.message));
}

$("key").onchange = refresh;
$("dismiss").onclick = () => notify(null);
$("reference").onchange = () => ($("clear-reference").hidden = !$("reference").files.length);
$("clear-reference").onclick = () => {
  $("reference").value = "";
  $("reference").focus();
  $("clear-reference").hidden = true;
};
refresh();
