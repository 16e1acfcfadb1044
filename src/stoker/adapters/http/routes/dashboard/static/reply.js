// A reply in the try box, shown while it arrives: as text, as a picture, or else as its first bytes.

import { byId, html, show } from "./dom.js";

const MOST_CHARACTERS = 250_000;
const MOST_BYTES_IN_HEX = 256;
const PAUSE_MS = 100; // between two additions to the text, as each makes the browser lay all of it out again

const [text, extras] = ["reply", "reply-extras"].map(byId);
const addresses = []; // of the last reply's blobs

export class Reply {
  size = 0;
  #pieces = [];
  #characters = 0;
  #unshown = "";
  #timer = null;
  #hasEnded = false;
  #decoder = new TextDecoder("utf-8", { fatal: true }); // null once the reply has proved not to be text

  constructor() {
    addresses.splice(0).forEach(URL.revokeObjectURL);
    show(text);
    show(extras);
  }

  begin(type) {
    const charset = type.match(/charset="?([\w-]+)/i)?.[1];
    try {
      if (charset) this.#decoder = new TextDecoder(charset, { fatal: true });
    } catch {
      this.#decoder = null;
    }
  }

  /** Each of `encoded` is a piece in Base64. */
  add(encoded) {
    const bytes = encoded.map((each) => atob(each)).join("");
    const piece = new Uint8Array(bytes.length).map((_, index) => bytes.charCodeAt(index));
    this.#pieces.push(piece);
    this.size += piece.length;
    this.#decode(piece, { stream: true });
    this.#timer ??= setTimeout(() => this.#showText(), PAUSE_MS);
  }

  /** Gives what there is to say about it. A reply that `isWhole` cannot end in the middle of a character. */
  async end(isWhole) {
    this.#hasEnded = true;
    if (isWhole) this.#decode(new Uint8Array(), {});
    this.#showText();
    const isLong = this.#characters > MOST_CHARACTERS;
    if (!this.size || (this.#decoder && !isLong)) return [];
    // The types are ours: with a handler's, a link could open its markup as a page of this origin.
    show(extras, html("a", { href: this.#address("application/octet-stream"), download: "reply" }, "Save the reply"));
    if (this.#decoder) return ["only the start is shown"];
    const picture = html("img", { src: this.#address("image/png"), alt: "The reply" }); // browsers go by a picture's bytes
    if (await picture.decode().then(() => true, () => false)) {
      extras.prepend(picture);
      return [`a picture of ${picture.naturalWidth} × ${picture.naturalHeight}`];
    }
    const start = new Uint8Array(await new Blob(this.#pieces).slice(0, MOST_BYTES_IN_HEX).arrayBuffer());
    show(text, [...start].map((byte) => byte.toString(16).padStart(2, "0")).join(" "));
    return this.size > start.length ? ["binary", "only the start is shown"] : ["binary"];
  }

  #decode(piece, options) {
    if (!this.#decoder) return;
    try {
      const more = this.#decoder.decode(piece, options);
      if (more.includes("\0")) throw new TypeError("Not text.");
      if (this.#characters < MOST_CHARACTERS) this.#unshown += more.slice(0, MOST_CHARACTERS - this.#characters);
      this.#characters += more.length;
    } catch {
      this.#decoder = null;
      show(text);
    }
  }

  #showText() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!(this.#decoder && this.#unshown)) return;
    const isFollowing = text.hasChildNodes() && text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
    const isStream = !text.hasChildNodes() && !this.#hasEnded;
    text.append(this.#unshown);
    text.normalize();
    this.#unshown = "";
    if (isFollowing || isStream) text.scrollTop = text.scrollHeight;
  }

  #address(type) {
    addresses.push(URL.createObjectURL(new Blob(this.#pieces, { type })));
    return addresses.at(-1);
  }
}
