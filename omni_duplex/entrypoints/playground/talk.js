// The Talk tab's controls.

import { Call } from "./call.js";
import { updateCamera } from "./devices.js";
import { $, notify, withdraw } from "./page.js";
import { Timeline } from "./timeline.js";

/** `loadModel` resolves to the model's capabilities, or null. Returns a function that ends the call. */
export function setUpTalk(loadModel) {
  const timeline = new Timeline($("timeline"));
  const opening = $("opening").textContent;
  let call = null;

  function state() {
    if (!call) return ["idle", "Not connected"];
    if (call.isStalled) return ["stalled", "The server is not answering"];
    if (call.phase === "connecting") return ["connecting", "Connecting…"];
    if (call.isSpeaking) return ["speaking", "Speaking"];
    if (call.isResponding) return ["thinking", "Thinking…"];
    if (!call.hasMicrophone) return ["ready", "Connected, microphone off"];
    return call.muted ? ["ready", "Muted"] : ["listening", "Listening"];
  }

  function render() {
    if (call?.phase === "ended") call = null;
    const [name, words] = state();
    $("state").dataset.state = name;
    // Screen readers announce every write to a status, changed or not.
    if ($("state").textContent !== words) $("state").textContent = words;
    $("call").textContent = call ? "Hang up" : "Start talking";
    $("call").classList.toggle("live", Boolean(call));
    $("opening").textContent = call ? (name === "listening" ? "Say something." : "") : opening;
    $("join").hidden = call?.phase !== "open" || call.hasMicrophone;
    $("mute").hidden = !$("join").hidden;
    $("mute").disabled = !call?.hasMicrophone;
    $("mute").setAttribute("aria-pressed", Boolean(call?.muted));
    $("interrupt").disabled = !call?.isResponding;
    $("session-settings").disabled = Boolean(call);
  }

  function giveBack(text) {
    $("message").value = `${text} ${$("message").value}`.trim();
  }

  async function start(withMicrophone) {
    withdraw("session");
    const started = (call = new Call(timeline, render, giveBack));
    render();
    const capabilities = await loadModel();
    if (!capabilities) return started.end();
    await started.open(capabilities, withMicrophone).catch((error) => started.end(error.message));
  }

  $("call").onclick = ({ detail: clickCount }) => {
    if (clickCount > 1) return; // the rest of a double click would undo its first half
    if (call) call.end();
    else start(true);
  };
  $("join").onclick = () => {
    withdraw("session");
    call.addMicrophone().catch((error) => notify("session", error.message));
  };
  $("interrupt").onclick = () => call.interrupt();
  addEventListener("keydown", ({ key }) => key === "Escape" && call?.interrupt());
  $("mute").onclick = () => {
    call.muted = !call.muted;
    render();
  };
  $("message-form").onsubmit = (event) => {
    event.preventDefault();
    const text = $("message").value.trim();
    if (!text) return;
    if (!call) start(false);
    call.say(text);
    $("message").value = "";
  };
  $("camera").onchange = () => {
    withdraw("camera");
    updateCamera().catch((error) => {
      $("camera").checked = false;
      notify("camera", error.message);
    });
  };

  return () => {
    call?.end();
    withdraw("camera");
    $("camera").checked = false;
    updateCamera();
  };
}
