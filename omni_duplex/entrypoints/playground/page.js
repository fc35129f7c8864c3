// What both tabs do to the page. Text from the server or the user only ever becomes text nodes.

export const $ = (id) => document.getElementById(id);

/** Shows a notice until another replaces it, or its topic is withdrawn. */
export function notify(topic, message) {
  $("notice").dataset.topic = topic;
  $("notice").hidden = false;
  // Screen readers announce every write to an alert, changed or not.
  if ($("notice-text").textContent !== message) $("notice-text").textContent = message;
}

export const isShown = (topic) => !$("notice").hidden && $("notice").dataset.topic === topic;

export function withdraw(topic = $("notice").dataset.topic) {
  if (!isShown(topic)) return;
  $("notice").hidden = true;
  $("notice-text").textContent = "";
}

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

/** An entry of the transcript or of the list of units. */
export class Entry {
  #feed;
  #caption = element("div", "caption");
  #words = element("p", "words");

  constructor(feed, className, title) {
    this.#feed = feed;
    this.node = element("li", className);
    this.#words.dir = "auto";
    this.#caption.append(element("b", "", title));
    this.node.append(this.#caption, this.#words);
    this.#follow(() => feed.append(this.node));
    while (feed.childElementCount > 500) feed.firstElementChild.remove();
  }

  append(text) {
    this.#follow(() => this.#words.append(this.#words.textContent ? text : text.trimStart()));
  }

  /** Adds to the caption, and returns what it added. */
  note(text) {
    const note = element("span", "", text);
    this.#follow(() => this.#caption.append(note));
    return note;
  }

  /** Strikes out what was written but never played. */
  keepOnly(heard) {
    const kept = heard.trimStart();
    const rest = this.#words.textContent.slice(kept.length);
    this.#words.replaceChildren(kept, element("del", "", rest));
  }

  /** Keeps the newest entry in view, unless the reader has scrolled back. */
  #follow(change) {
    const feed = this.#feed;
    const atEnd = feed.scrollHeight - feed.scrollTop - feed.clientHeight < 40;
    change();
    if (atEnd) feed.scrollTop = feed.scrollHeight;
  }
}
