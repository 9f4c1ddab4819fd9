// Plays tabs that use the page's real store at once, on a model of Chromium's localStorage.
//
// Each tab has a copy of the storage. Its writes reach the browser later, and the other tabs later still. A tab's copy
// ignores a change to a key while a write of its own to that key is under way, but the tab gets the event all the same.

const PREFIX = "outcrop.chat.";
const TAB_COUNT = 3;
const MAX_SETTLING_ROUNDS = 10_000;

let current = null; // This is the tab whose code is running.
let tabsMade = 0;

Object.defineProperty(window, "localStorage", { get: () => current });
window.setTimeout = (action) => current.timers.push(action);
window.addEventListener = (type, listener) => {
  if (type === "storage") current.onStorage = listener;
};

function apply(entries, { key, newValue }) {
  if (newValue === null) entries.delete(key);
  else entries.set(key, newValue);
}

class Tab {
  entries = new Map();
  outbox = [];
  inbox = [];
  unconfirmed = [];
  timers = [];
  answer = null;

  async open() {
    this.store = await import(`${location.origin}/web/store.js?tab=${tabsMade++}`);
    current = this;
    this.store.watch(() => {});
    return this;
  }

  getItem(key) {
    return this.entries.get(key) ?? null;
  }

  setItem(key, newValue) {
    if (this.getItem(key) === newValue) return;
    const change = { key, newValue, source: this };
    apply(this.entries, change);
    this.outbox.push(change);
    this.unconfirmed.push(change);
  }

  removeItem(key) {
    this.setItem(key, null);
  }

  receive() {
    const change = this.inbox.shift();
    if (!change) return;
    if (change.source === this) {
      this.unconfirmed.shift();
      return;
    }
    if (!this.unconfirmed.some(({ key }) => key === change.key)) apply(this.entries, change);
    this.onStorage(change);
  }
}

/** Each pair of `choices`, from 0 to 1, picks a tab and what it does. Returns what was `written`, and what is `stored`. */
async function play(choices) {
  const tabs = [];
  while (tabs.length < TAB_COUNT) tabs.push(await new Tab().open());
  const browser = new Map();
  const written = {}; // For each conversation that was not deleted, this has its messages.
  let serial = 0;

  const latestSeen = () => Object.keys(written).findLast((id) => current.store.read(id).messages.length);

  function ask(chatId = `chat${serial++}`) {
    const question = { id: `${serial++}`, role: "user", content: "?" };
    const message = { id: `${serial++}`, questionId: question.id, role: "assistant", content: "" };
    written[chatId] = [...(written[chatId] ?? []), question, message];
    current.store.save(chatId, question);
    current.store.save(chatId, message);
    current.answer = { chatId, message };
  }

  function writeOn() {
    if (!current.answer) return;
    current.answer.message.content += "x";
    current.store.save(current.answer.chatId, current.answer.message);
  }

  function discard() {
    const id = latestSeen();
    if (!id || Object.keys(written).length < 2) return;
    current.store.remove(id);
    delete written[id];
  }

  /** Edits or deletes a message, whichever tab made it. */
  function change(edits) {
    const id = latestSeen();
    if (!id) return;
    const before = current.store.read(id).messages;
    const message = before.at(-1);
    if (edits) current.store.edit(id, message, `edit ${serial++}`);
    else current.store.removeMessages(id, [message]);
    const added = current.store.read(id).messages.filter((each) => !before.some((old) => old.id === each.id));
    written[id] = [...written[id].filter((each) => each.id !== message.id), ...JSON.parse(JSON.stringify(added))];
  }

  function send() {
    const change = current.outbox.shift();
    if (!change) return;
    apply(browser, change);
    for (const tab of tabs) tab.inbox.push(change);
  }

  const receive = () => current.receive();
  const runTimer = () => current.timers.shift()?.();
  const deliveries = [send, receive, receive, receive, runTimer];
  const actions = [() => ask(), () => ask(latestSeen()), () => ask(latestSeen()), writeOn, writeOn, discard];
  actions.push(
    () => change(true),
    () => change(false),
  );
  for (let copy = 0; copy < 6; copy++) actions.push(...deliveries);
  const pick = (items, choice) => items[Math.floor(choice * items.length)];

  for (const [tabChoice, actionChoice] of choices) {
    current = pick(tabs, tabChoice);
    pick(actions, actionChoice)();
  }
  for (let round = 0; tabs.some((tab) => tab.outbox.length + tab.inbox.length + tab.timers.length); round++) {
    if (round === MAX_SETTLING_ROUNDS) throw new Error("The tabs never stop answering each other's writes.");
    current = tabs[round % TAB_COUNT];
    for (const deliver of deliveries) deliver();
  }
  const stored = [...browser].map(([key, text]) => [key.slice(PREFIX.length), JSON.parse(text).messages]);
  return { written, stored: Object.fromEntries(stored) };
}

window.play = play;
