// The browser's two storages. Either may be blocked or full, and then these calls report it instead of throwing.

function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

function guarded(storage) {
  function write(key, text) {
    storage().setItem(key, text);
    return true;
  }
  return {
    keys: () => attempt(() => Object.keys(storage()), []),
    /** Returns null if there is no such key. */
    get: (key) => attempt(() => storage().getItem(key), null),
    /** Returns whether it was written. */
    set: (key, text) => attempt(() => write(key, text), false),
    remove: (key) => attempt(() => storage().removeItem(key)),
  };
}

/** All tabs share this one, and it outlasts them. */
export const shared = guarded(() => localStorage);
/** Each tab has its own, which outlasts a reload. */
export const perTab = guarded(() => sessionStorage);

/** Returns null for anything that is not JSON. */
export const parseJson = (text) => attempt(() => JSON.parse(text), null);
