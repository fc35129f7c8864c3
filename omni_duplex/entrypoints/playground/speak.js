// The Speak text tab: its box and buttons. The speaker's text is `entered`, then the box's.

import { $, element, notify, withdraw } from "./page.js";
import { Speaker } from "./speaker.js";

// The server cuts only once it sees what follows a mark, so a pause in typing ends the text.
const PAUSE_AFTER_MARK_MS = 1500;
const PAUSE_MS = 8000;
const LAST_MARK = {
  sentence: /[\p{Sentence_Terminal}…][^\p{L}\p{N}\s]*$/u,
  clause: /[\p{Terminal_Punctuation}…][^\p{L}\p{N}\s]*$/u,
};
const EXAMPLE =
  "This text arrives a word at a time, as it would from a language model. " +
  "Dr. Lee paid $3.50 for tea, and neither full stop ends the sentence. " +
  "Did you notice that the voice began before the text had ended?";

/** `loadModel` resolves to null if the server or the key fails. Returns a function that stops the speech. */
export function setUpSpeak(loadModel) {
  const box = $("text");
  const speaker = new Speaker(loadModel, { onChange: showMarks, onHalt: giveBack });
  let entered = ""; // what Enter took out of the box
  let before = ""; // the box before this edit
  let replacedAt = Infinity; // the start of a selection that this edit replaces
  let pauseTimer, exampleTimer;

  function showMarks() {
    let at = 0;
    const marks = [...speaker.units, { end: speaker.sentLength, state: "sent" }].flatMap(({ end, state }) => {
      const text = box.value.slice(at, Math.max(at, end - entered.length));
      at += text.length;
      return text ? element("mark", state, text) : [];
    });
    $("marks").replaceChildren(...marks, `${box.value.slice(at)}\n`);
    $("marks").scrollTop = box.scrollTop;
  }

  /** Puts back in the box what Enter took and was not played. */
  function giveBack() {
    const unplayed = entered.slice(speaker.playedLength).trimStart();
    if (unplayed) {
      entered = entered.slice(0, -unplayed.length);
      box.value = before = box.value ? unplayed + box.value : unplayed.slice(0, -1);
    }
    showMarks();
  }

  function edited(event) {
    if (!before && speaker.resetIfIdle()) entered = "";
    const text = box.value;
    let at = 0;
    while (at < Math.min(before.length, replacedAt) && text[at] === before[at]) at++;
    if (at && /^\w\w/.test(text.slice(at - 1))) at--; // a word goes on that a pause may have ended
    before = text;
    replacedAt = Infinity;
    const lastMark = LAST_MARK[$("granularity").value];
    const goesOn = Boolean(lastMark) && box.selectionEnd === text.length && !event?.inputType?.startsWith("delete");
    const editedAt = entered.length + at;
    speaker.update(entered + text, { editedAt, completeLength: entered.length, sendsWords: goesOn });
    clearTimeout(pauseTimer);
    const pauseMs = goesOn && lastMark.test(text.slice(-16)) ? PAUSE_AFTER_MARK_MS : PAUSE_MS;
    if (lastMark) pauseTimer = setTimeout(complete, pauseMs);
  }

  function complete() {
    const text = entered + before;
    speaker.update(text, { completeLength: text.length });
  }

  function stopTimers() {
    clearTimeout(pauseTimer);
    clearInterval(exampleTimer);
  }

  function enter() {
    stopTimers();
    if (box.value !== before) edited();
    if (!box.value.trim()) return;
    if (!/[\p{L}\p{N}]/u.test(box.value)) return notify("session", "There are no words to speak in that text.");
    entered += `${box.value}\n`;
    box.value = before = "";
    complete();
  }

  function stop() {
    stopTimers();
    speaker.stop();
  }

  box.onbeforeinput = () => {
    stopTimers();
    if (box.selectionStart < box.selectionEnd) replacedAt = box.selectionStart;
  };
  box.oninput = (event) => (event.isComposing ? showMarks() : edited(event));
  box.addEventListener("compositionend", edited);
  box.onscroll = () => ($("marks").scrollTop = box.scrollTop);
  box.onkeydown = (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") stop();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    enter();
  };
  for (const id of ["granularity", "voice", "reference"]) {
    $(id).addEventListener("change", () => {
      if ($("speak").hidden) return;
      speaker.restart();
      if (id === "granularity") edited();
    });
  }
  $("finish").onclick = enter;
  $("stop").onclick = stop;
  $("example").onclick = () => {
    enter();
    withdraw("session");
    edited(); // during the click, so that the browser lets the page make sound
    const words = EXAMPLE.split(" ");
    exampleTimer = setInterval(() => {
      if (!words.length) return enter();
      box.value += `${words.shift()} `;
      edited();
    }, 180);
  };
  return stop;
}
