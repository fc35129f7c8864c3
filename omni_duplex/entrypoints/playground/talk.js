// The Talk tab's controls.

import { Call } from "./call.js";
import { updateCamera } from "./devices.js";
import { $, notify } from "./page.js";
import { Timeline } from "./timeline.js";

/** `loadModel` resolves to the model's capabilities. Returns a function that ends the call. */
export function setUpTalk(loadModel) {
  const timeline = new Timeline($("timeline"));
  let call = null;

  function state() {
    if (!call) return ["idle", "Not connected"];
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
    $("mute").disabled = !call?.hasMicrophone;
    $("mute").setAttribute("aria-pressed", Boolean(call?.muted));
    $("interrupt").disabled = !call?.isResponding;
    $("session-settings").disabled = Boolean(call);
  }

  async function start(withMicrophone) {
    notify(null);
    $("transcript").replaceChildren();
    const started = (call = new Call(timeline, render));
    render();
    try {
      await started.open(await loadModel(), withMicrophone);
    } catch (error) {
      started.end(error.message);
    }
  }

  $("call").onclick = () => (call ? call.end() : start(true));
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
  $("camera").onchange = () =>
    updateCamera().catch((error) => {
      $("camera").checked = false;
      notify(error.message);
    });

  return () => {
    call?.end();
    $("camera").checked = false;
    updateCamera();
  };
}
