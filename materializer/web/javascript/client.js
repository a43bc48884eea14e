// Keeps copies of materializer views current. types.d.ts describes what it exports.
//
// `follow` makes a Follower, which has the subscribers and a Replica of the rows. Followers with the same daemon
// and token are on one Screen, which has their connection and gives them new snapshots in one tick.
// It is one file, so that a page can import it from the daemon.

/** @import * as Types from "./types.js" */
/** @typedef {string | null | undefined} Token */
/** @typedef {{token: Token, error?: undefined} | {token?: undefined, error: Error}} Answer Of a token function. */
/** @typedef {{view: string, partition: string | null}} Subject */
/** @typedef {Types.Page<any> & Subject & {together: string | null, error?: undefined}} PageEntry */
/** @typedef {Subject & {error: string, error_code: string, status: number, ended: boolean}} ErrorEntry */
/** @typedef {{version: string, as_of: Types.Page<any>["as_of"]}} Place How far in its view a snapshot is. */

/** The daemon sends a keep-alive every 15 seconds. */
const PATIENCE_MS = 40_000;
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 15_000;
/** How often a token function is asked who the user is while nothing else happens. */
const RECHECK_MS = 5000;
const LONGEST_REST_MS = 1000;
/** For so long a copy stays live while it connects anew, or while a change is still arriving. */
const GRACE_MS = 3000;
const WAIT_MS = 30_000;
const LONGEST_WAIT_MS = 300_000;
const MOST_VIEWS_IN_A_STREAM = 100;
const MOST_CHANGES_IN_A_ROW = 4;
/** The claims in which two tokens of one user differ: those of RFC 7519, OpenID Connect and Microsoft Entra. */
const RENEWED_CLAIMS = ["exp", "iat", "nbf", "jti", "auth_time", "nonce", "at_hash", "c_hash", "uti", "aio", "rh"];

/** @type {Types.Snapshot<any>} */
const BLANK = { rows: new Map(), list: [], live: false, state: null, error: null };

/** @implements {Types.Refusal} */
export class Refusal extends Error {
  name = "Refusal";

  /** @param {string} message @param {number} status @param {string | null} code @param {number} retryAfter */
  constructor(message, status, code, retryAfter) {
    super(message);
    this.status = status;
    this.code = code;
    this.retryAfter = retryAfter;
  }
}

/** @type {typeof Types.follow} */
export function follow(daemon, view, options = {}) {
  const follower = new Follower(daemon, view, options);
  return {
    getSnapshot: () => follower.getSnapshot(),
    subscribe: (listener) => follower.subscribe(listener),
    reached: (operationTime, { timeout = WAIT_MS } = {}) => follower.reached(operationTime, timeout),
  };
}

/** The rows that the daemon has sent to one identity, and the version from which they go on. */
class Replica {
  snapshot = BLANK;
  /** @type {Place | null} */
  place = null;
  /** @type {string | undefined} */
  since;
  /** @type {number | null} From when on it may have lacked news, unless it is known to have all. */
  unsureSince = null;
  /** @type {Map<string, any>} What pages have changed since the last snapshot. A deleted row is undefined. */
  #changes = new Map();
  #isReplacing = false;
  #sorted = new SortedRows(null);

  /** @param {string | null} identity */
  constructor(identity) {
    this.identity = identity;
  }

  clone() {
    const twin = Object.assign(new Replica(this.identity), this);
    [twin.#changes, twin.#isReplacing, twin.#sorted] = [new Map(this.#changes), this.#isReplacing, this.#sorted];
    return twin;
  }

  /** @param {Partial<Types.Snapshot<any>>} changes */
  update(changes) {
    const fields = /** @type {(keyof Types.Snapshot<any>)[]} */ (Object.keys(changes));
    if (fields.some((field) => changes[field] !== this.snapshot[field])) {
      this.snapshot = { ...this.snapshot, ...changes };
    }
  }

  /** Takes a page in, and tells whether the rows could now be shown. @param {Types.Page<any>} page */
  take({ reset, changed, deleted, version, has_more, state, as_of }) {
    if (reset) [this.#changes, this.#isReplacing] = [new Map(), true];
    for (const key of deleted) this.#changes.set(key, undefined);
    for (const { key, value } of changed) this.#changes.set(key, value);
    this.since = version;
    // A view that has stopped halfway may never be whole. Its rows are still better than none.
    return !has_more && Boolean(as_of || (!["ok", "building"].includes(state) && !this.snapshot.rows.size));
  }

  /** Keeps the old rows, so that a list does not shrink and regrow. @param {Types.Page<any>} page */
  hold({ state }) {
    this.unsureSince ??= performance.now();
    this.update({ live: this.snapshot.live && state === "ok" && !this.#isReplacing, state, error: null });
  }

  /** Makes a snapshot of all that it has taken in. @param {Types.Page<any>} page The last one. */
  publish({ version, state, as_of, order }) {
    const old = this.snapshot.rows;
    let rows = old;
    if (this.#changes.size || (this.#isReplacing && old.size)) {
      const draft = new Map(this.#isReplacing ? [] : old);
      for (const [key, row] of this.#changes) row === undefined ? draft.delete(key) : draft.set(key, row);
      rows = draft;
    }
    const startsOver = this.#isReplacing || !this.#sorted.isBy(order);
    this.#sorted = startsOver ? new SortedRows(order).with(BLANK.rows, rows) : this.#sorted.with(old, this.#changes);
    const list = rows.size || old.size ? this.#sorted.list : this.snapshot.list;
    this.update({ rows, list, live: state === "ok" && Boolean(as_of), state, error: null });
    [this.#changes, this.#isReplacing, this.unsureSince, this.place] = [new Map(), false, null, { version, as_of }];
  }
}

/**
 * A token function can give another user's token at any time, and nothing announces that. So a snapshot
 * reaches a listener only once a later call of the function has given the identity that its rows were sent to.
 */
class Follower {
  /** @type {Set<{listener: (snapshot: Types.Snapshot<any>) => void, last: Types.Snapshot<any>}>} */
  subscribers = new Set();
  replica = new Replica(null);
  /** @type {Screen | null} It has none while it has no subscriber or no token. */
  screen = null;
  answersAtOnce = false;
  #shown = BLANK;
  /** @type {Place | null} */
  #place = null;
  /** @type {Set<() => void>} Calls of `reached`, which look at each new place. */
  #waiting = new Set();
  #seeking = new AbortController();
  #failures = 0;
  #changesInARow = 0;

  /** @param {string | URL} daemon @param {string} view @param {Types.Options} options */
  constructor(daemon, view, options) {
    addressOf(daemon, view, options); // a wrong argument throws now, rather than fail every connection
    this.daemon = new URL(daemon, globalThis.location?.href).href.replace(/\/$/, "");
    this.view = view;
    this.options = options;
    this.partition = String(options.partition ?? "") || null;
    this.subject = subjectOf(this);
  }

  get canChangeUser() {
    return typeof this.options.token === "function";
  }

  getSnapshot() {
    const { token: source } = this.options;
    if (typeof source !== "function" || !this.#shown.rows.size) return this.#shown;
    if (!this.answersAtOnce) {
      if (!this.screen?.isAsking) this.screen?.wake(); // it takes the rows back if the user has changed
      return this.#shown;
    }
    try {
      const token = source();
      if (isPromise(token)) token.then(() => {}, () => {}); // the screen asks again, and reports
      else if (identityOf(token) === this.replica.identity) return this.#shown;
    } catch {
      // The screen asks again, and reports the error.
    }
    this.screen?.wake();
    this.show(BLANK);
    return BLANK;
  }

  /** @param {(snapshot: Types.Snapshot<any>) => void} listener */
  subscribe(listener) {
    const mustWait = this.canChangeUser && !this.answersAtOnce && this.#shown.rows.size > 0;
    const subscriber = { listener, last: mustWait ? BLANK : this.getSnapshot() };
    listener(subscriber.last);
    if (this.subscribers.add(subscriber).size === 1) this.#seek(0);
    else this.screen?.wake();
    return () => {
      if (!this.subscribers.delete(subscriber) || this.subscribers.size) return;
      this.#leave();
      this.show(this.canChangeUser ? BLANK : this.replica.snapshot);
    };
  }

  /** @param {Types.OperationTime} operationTime @param {number} timeout */
  async reached(operationTime, timeout) {
    const after = timeOf(operationTime);
    if (!(timeout >= 0 && timeout <= LONGEST_WAIT_MS)) throw new RangeError("`timeout` is from 0 to 300,000 ms.");
    const [ending, deadline] = [new AbortController(), performance.now() + timeout];
    const message = `The copy of ${this.view} has not reached the write in ${timeout} ms.`;
    const late = () => ending.abort(new Error(message, { cause: this.#shown.error }));
    // The daemon's own answer says more, so it gets a moment to arrive.
    const [timer, unsubscribe] = [setTimeout(late, timeout + GRACE_MS), this.subscribe(() => {})];
    let look = () => {};
    try {
      const version = await this.#versionAfter(after, deadline, ending.signal);
      await new Promise((resolve, reject) => {
        look = () => this.#place && isPast(this.#place, version, after) && resolve(null);
        ending.signal.addEventListener("abort", () => reject(ending.signal.reason));
        ending.signal.throwIfAborted();
        this.#waiting.add(look);
        look();
      });
    } finally {
      this.#waiting.delete(look);
      clearTimeout(timer);
      unsubscribe();
    }
  }

  /** Asks until a daemon answers. @param {Types.Time} after @param {number} deadline @param {AbortSignal} signal */
  async #versionAfter(after, deadline, signal) {
    for (let failures = 0; ; failures++) {
      const { token, error } = await ask(this.options, signal);
      signal.throwIfAborted();
      if (error) throw error;
      const timeout = `${Math.ceil(Math.max(0, deadline - performance.now()))}ms`;
      const query = { name: this.view, partition: this.partition, after: `${after.t}.${after.i}`, timeout };
      const headers = headersWith(token);
      try {
        const response = await fetch(urlOf(this.daemon, "views/-/wait", Object.entries(query)), { headers, signal });
        const text = await response.text();
        if (response.ok && isJson(response)) return /** @type {string} */ (JSON.parse(text).version);
        throw refusalOf(response, text);
      } catch (thrown) {
        signal.throwIfAborted();
        const isFinal = thrown instanceof Refusal && thrown.status < 500 && thrown.status !== 429;
        if (isFinal || performance.now() >= deadline) throw thrown;
      }
      await sleep(Math.min(backoff(failures), deadline - performance.now()), signal);
    }
  }

  /** Acts on what its token function gave, and tells whether that was the replica's user. @param {Answer} answer */
  settle({ token, error }) {
    if (error) return this.#fail(error, backoff(this.#failures++));
    this.#failures = 0;
    const identity = identityOf(token);
    const isSameUser = identity === this.replica.identity;
    if (!isSameUser) {
      this.#leave();
      this.replica = new Replica(identity);
      this.show(BLANK);
    }
    this.#changesInARow = isSameUser ? 0 : this.#changesInARow + 1;
    if (this.#changesInARow > MOST_CHANGES_IN_A_ROW) {
      const advice = "Let it keep each token until that is about to expire.";
      return this.#fail(new Error(`The token function gives other claims at each call. ${advice}`), LONGEST_PAUSE_MS);
    }
    const screen = Screen.for(this, token);
    if (screen !== this.screen) {
      this.screen?.remove(this);
      (this.screen = screen).add(this);
    }
    return isSameUser;
  }

  /** @param {Types.Snapshot<any>} snapshot @param {Place | null} place */
  show(snapshot, place = null) {
    [this.#shown, this.#place] = [snapshot, place];
  }

  /** While the token function keeps it waiting, it cannot give what has arrived. */
  showAsStale() {
    if (this.#shown.live) this.show({ ...this.#shown, live: false }, this.#place);
    this.notify([...this.subscribers].filter(({ last }) => last.live));
  }

  notify(audience = [...this.subscribers]) {
    for (const subscriber of audience) {
      try {
        const isNew = this.subscribers.has(subscriber) && subscriber.last !== this.#shown;
        if (isNew) subscriber.listener((subscriber.last = this.#shown));
      } catch (error) {
        // It is reported as uncaught, and neither the copy nor the other listeners suffer from it.
        queueMicrotask(() => {
          throw error;
        });
      }
    }
    for (const look of this.#waiting) look();
  }

  /** @param {Error} error @param {number} pause */
  #fail(error, pause) {
    this.#leave();
    this.show({ ...BLANK, error });
    this.#seek(pause);
    return false;
  }

  /** Gets a token, by which it finds its screen. @param {number} pause */
  async #seek(pause) {
    const { signal } = (this.#seeking = new AbortController());
    if (pause) await sleep(pause, signal);
    if (signal.aborted) return;
    const answer = await ask(this.options, signal, askedInThisTick);
    if (signal.aborted) return;
    this.settle(answer);
    this.notify();
  }

  #leave() {
    this.#seeking.abort();
    this.screen?.remove(this);
    this.screen = null;
    this.replica.update({ live: false });
  }
}

/** The followers that share a connection. */
class Screen {
  /** @type {Map<string, Set<Screen>>} By all that they must have in common but the very token. */
  static #all = new Map();

  /** @type {Set<Follower>} */
  followers = new Set();
  isAsking = false;
  #key;
  #token;
  #stopping = new AbortController();
  /** Aborting it starts the next round of `#run`. */
  #alarm = new AbortController();
  /** @type {AbortController | null} It also covers the pause after a connection has ended. */
  #connection = null;
  #failures = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #regrouping;

  /**
   * Anyone can make up a token with another's claims. So only the same text or function joins a screen.
   *
   * @param {Follower} follower @param {Token} token
   */
  static for(follower, token) {
    const { poll, limit, patience, token: source } = follower.options;
    const polled = poll && [poll, follower.subject];
    const key = JSON.stringify([follower.daemon, follower.replica.identity, limit, patience, polled]);
    const screens = Screen.#all.get(key) ?? new Set();
    for (const screen of screens) {
      const others = [...screen.followers].filter((other) => other !== follower);
      const hasToken = screen.#token === token || others.some(({ options }) => options.token === source);
      if (hasToken && others.length < MOST_VIEWS_IN_A_STREAM) return screen;
    }
    const screen = new Screen(key, token);
    Screen.#all.set(key, screens.add(screen));
    return screen;
  }

  /** @param {string} key @param {Token} token */
  constructor(key, token) {
    this.#key = key;
    this.#token = token;
    queueMicrotask(() => this.#run());
  }

  wake() {
    this.#alarm.abort();
  }

  /** @param {Follower} follower */
  add(follower) {
    const twin = [...this.followers].find(({ subject }) => subject === follower.subject);
    if (twin) follower.replica = twin.replica.clone();
    else this.#regroup();
    this.followers.add(follower);
    this.wake();
  }

  /** @param {Follower} follower */
  remove(follower) {
    this.followers.delete(follower);
    if (this.followers.size) {
      if (![...this.followers].some(({ subject }) => subject === follower.subject)) this.#regroup();
      return;
    }
    const screens = Screen.#all.get(this.#key);
    screens?.delete(this);
    if (!screens?.size) Screen.#all.delete(this.#key);
    clearTimeout(this.#regrouping);
    for (const controller of [this.#connection, this.#stopping, this.#alarm]) controller?.abort();
  }

  /** Connects anew with the present views, once those that come and go in one task have done so. */
  #regroup() {
    this.#connection?.abort();
    this.#connection = null;
    clearTimeout(this.#regrouping);
    this.#regrouping = setTimeout(() => {
      this.#regrouping = undefined;
      this.wake();
    });
  }

  /** Each round asks for the token, shows what has arrived, and connects if need be. */
  async #run() {
    const stop = this.#stopping.signal;
    while (!stop.aborted) {
      const { signal: woken } = (this.#alarm = new AbortController());
      const [began, nextDoubt] = [performance.now(), this.#doubt()];
      const round = [...this.followers].map((follower) => {
        const { replica } = follower;
        return { follower, replica, ...replica, audience: [...follower.subscribers] };
      });
      const answers = await this.#askAll();
      const staying = round.filter((each) => each.follower.screen === this && each.follower.replica === each.replica);
      const lead = staying.find(({ follower, identity }) => {
        const answer = answers.get(follower);
        return answer && !answer.error && identityOf(answer.token) === identity;
      });
      if (lead) this.#token = answers.get(lead.follower)?.token;
      for (const { follower, snapshot, place } of staying) {
        if (follower.settle(/** @type {Answer} */ (answers.get(follower)))) follower.show(snapshot, place);
      }
      for (const { follower, audience } of staying) follower.notify(audience);
      if (stop.aborted) return;
      const wasConnected = this.#connection !== null;
      if (!wasConnected && this.#regrouping === undefined) this.#connect();
      const followers = [...this.followers];
      // A function that has to ask a server gets a rest, so that a busy view cannot keep that server busy.
      const isSlow = wasConnected && followers.some(({ answersAtOnce }) => !answersAtOnce);
      const rest = isSlow ? Math.min(10 * (performance.now() - began), LONGEST_REST_MS) : 0;
      if (rest >= 1) await sleep(rest, stop);
      const recheck = followers.some(({ canChangeUser }) => canChangeUser) ? RECHECK_MS : Infinity;
      const pause = Math.min(recheck, nextDoubt - performance.now());
      await sleep(pause === Infinity ? null : pause, woken);
    }
  }

  /** Calls each token function once. */
  async #askAll() {
    /** @type {Map<unknown, Token | Promise<Token>>} */
    const calls = new Map();
    const followers = [...this.followers];
    const asking = followers.map((follower) => ask(follower.options, this.#stopping.signal, calls));
    for (const follower of followers) follower.answersAtOnce = !isPromise(calls.get(follower.options.token));
    const overdue = setTimeout(() => followers.forEach((follower) => follower.showAsStale()), GRACE_MS);
    this.isAsking = true;
    const answers = await Promise.all(asking);
    this.isAsking = false;
    clearTimeout(overdue);
    return new Map(followers.map((follower, index) => [follower, answers[index]]));
  }

  /** Makes those copies stale that have been unsure for too long, and tells when the next will have been. */
  #doubt() {
    let next = Infinity;
    for (const { replica } of this.followers) {
      if (!this.#connection) replica.unsureSince ??= performance.now();
      if (!replica.snapshot.live || replica.unsureSince === null) continue;
      const due = replica.unsureSince + GRACE_MS;
      if (due <= performance.now()) replica.update({ live: false });
      else next = Math.min(next, due);
    }
    return next;
  }

  /** One connection, and the pause after it. */
  async #connect() {
    const [{ signal }, began] = [(this.#connection = new AbortController()), performance.now()];
    const reconnect = () => {
      if (signal.aborted) return;
      this.#connection?.abort();
      this.#connection = null;
      this.wake();
    };
    /** @type {Error | null} */
    let error = null;
    let [hasAnswered, hasLostAView] = [false, false];
    try {
      for await (const entries of this.#messages(signal)) {
        if (signal.aborted) return;
        this.#apply(entries);
        hasAnswered = true;
        if (!hasLostAView && entries.some((entry) => entry.error !== undefined && entry.ended)) {
          // The others stay live while it asks for that view again.
          hasLostAView = true;
          sleep(backoff(this.#failures++), signal).then(reconnect);
        } else if ([...this.followers].every(({ replica }) => !replica.snapshot.error)) {
          this.#failures = 0;
        }
      }
    } catch (thrown) {
      error = asError(thrown);
    }
    if (signal.aborted) return;
    // The daemon ends a stream when its token expires, and the next token may take a moment.
    const isRenewing = error ? error instanceof Refusal && error.status === 401 : hasAnswered;
    for (const { replica } of this.followers) {
      replica.unsureSince = Math.min(replica.unsureSince ?? Infinity, performance.now());
      if (!(isRenewing && replica.snapshot.live)) replica.update({ live: false, ...(error && { error }) });
    }
    this.wake();
    const staysLive = [...this.followers].some(({ replica }) => replica.snapshot.live);
    if (hasLostAView && !staysLive) return;
    const pause = staysLive ? began + FIRST_PAUSE_MS - performance.now() : backoff(this.#failures++);
    await sleep(pause + (error instanceof Refusal ? error.retryAfter * 1000 : 0), signal);
    reconnect();
  }

  /** @param {AbortSignal} signal @returns {AsyncGenerator<(PageEntry | ErrorEntry)[]>} */
  async *#messages(signal) {
    const followers = [...new Map([...this.followers].map((follower) => [follower.subject, follower])).values()];
    const [{ daemon, view, partition, options, replica }] = followers;
    const request = { ...options, token: this.#token, signal };
    if (options.poll) {
      for await (const page of pages(daemon, view, { ...request, since: replica.since })) {
        yield [{ ...page, view, partition, together: null }];
        for (const each of this.followers) each.replica.unsureSince ??= performance.now() + options.poll;
        this.wake();
      }
      return;
    }
    const partitions = followers.some((each) => each.partition) ? followers.map((each) => each.partition ?? "") : [];
    const versions = followers.map((follower) => follower.replica.since);
    const url = urlOf(daemon, "events", [
      ...followers.map((follower) => ["view", follower.view]),
      ...partitions.map((each) => ["partition", each]),
      ["limit", options.limit],
      ["since", versions.some(Boolean) ? versions.map((version) => version ?? "0").join(".") : null],
    ]);
    for await (const text of answersAt(url, request)) yield parse(text).views;
  }

  /**
   * Views that are together come in one message, and none is shown until all are whole.
   *
   * @param {(PageEntry | ErrorEntry)[]} entries
   */
  #apply(entries) {
    const bySubject = new Map(entries.map((entry) => [subjectOf(entry), entry]));
    const taken = [];
    for (const { subject, replica } of this.followers) {
      const entry = bySubject.get(subject);
      if (entry?.error !== undefined) {
        replica.update({ live: false, error: new Refusal(entry.error, entry.status, entry.error_code, 0) });
      } else if (entry) {
        taken.push({ replica, entry, isWhole: replica.take(entry) });
      }
    }
    const unfinished = new Set(taken.filter(({ isWhole }) => !isWhole).map(({ entry }) => entry.together ?? entry));
    for (const { replica, entry } of taken) {
      if (unfinished.has(entry.together ?? entry)) replica.hold(entry);
      else replica.publish(entry);
    }
    this.wake();
  }
}

/** @param {Subject} subject */
function subjectOf({ view, partition }) {
  return JSON.stringify([view, partition]);
}

/** @param {number} failures */
function backoff(failures) {
  return Math.min(FIRST_PAUSE_MS * 2 ** failures, LONGEST_PAUSE_MS) * (0.5 + Math.random() / 2);
}

/** @param {Types.OperationTime} given @returns {Types.Time} */
function timeOf(given) {
  /** @type {any} */
  const time = /** @type {any} */ (given)?.$timestamp ?? given;
  const [, seconds, increment] = /^(\d+)\.(\d+)$/.exec(typeof time === "string" ? time : `${time?.t}.${time?.i}`) ?? [];
  if (seconds) return { t: Number(seconds), i: Number(increment) };
  // `JSON.stringify` spells the Timestamp of MongoDB's driver as one number of 64 bits.
  if (time !== given && /^\d+$/.test(time)) return timeOf(`${BigInt(time) >> 32n}.${BigInt(time) % 2n ** 32n}`);
  throw new TypeError('Pass the `operationTime` of the write, as a Timestamp or as a text such as "1767225600.3".');
}

/**
 * Whether a snapshot has all that `version` has. Versions can be compared only within an epoch.
 *
 * @param {Place} place @param {string} version @param {Types.Time} after
 */
function isPast(place, version, after) {
  const [[, epoch, position], [, wantedEpoch, wanted]] = [place.version.split("-"), version.split("-")];
  if (!place.as_of) return false;
  const { t, i } = place.as_of.$timestamp;
  return (epoch === wantedEpoch && Number(position) >= Number(wanted)) || (t - after.t || i - after.i) >= 0;
}

/** @type {Map<unknown, Token | Promise<Token>>} So that a page of many views asks for its first token once. */
const askedInThisTick = new Map();

/**
 * Calls the token function, unless `calls` has what it gave, and waits for it no longer than `patience`.
 *
 * @param {Types.Options} options @param {AbortSignal} stop @param {Map<unknown, Token | Promise<Token>>} calls
 * @returns {Promise<Answer>}
 */
async function ask({ token: source, patience = PATIENCE_MS }, stop, calls = new Map()) {
  try {
    if (typeof source !== "function") return { token: source };
    if (!calls.size) queueMicrotask(() => calls.clear());
    if (!calls.has(source)) calls.set(source, source());
    return { token: await tokenInTime(calls.get(source), patience, stop) };
  } catch (thrown) {
    return { error: asError(thrown) };
  }
}

/** @param {unknown} token @returns {token is Promise<Token>} */
function isPromise(token) {
  return typeof token === "object" && token !== null;
}

/**
 * Gives a text that is the same for two tokens only if they open the same rows. A JSON Web Token counts by its
 * claims, so that a renewed one goes on where the last has ended.
 *
 * @param {Token} token
 */
function identityOf(token) {
  let who = token || null;
  try {
    const [, payload] = String(token).trim().split(".");
    // Numbers stay digits, because two tenants' ids beyond 2^53 could round to one number.
    const claims = JSON.parse(withLongsWrapped(atob(payload.replaceAll("-", "+").replaceAll("_", "/"))));
    for (const name of RENEWED_CLAIMS) delete claims[name];
    who = claims;
  } catch {
    // It is no JSON Web Token, so only the same text is the same identity.
  }
  return JSON.stringify(who);
}

/** @param {Token | Promise<Token>} token @param {number} patience @param {AbortSignal} stop */
async function tokenInTime(token, patience, stop) {
  if (!isPromise(token)) return token;
  const answered = new AbortController();
  const end = () => answered.abort();
  stop.addEventListener("abort", end);
  const silence = sleep(patience, answered.signal).then(() => {
    throw new Error(`The token function has not answered for ${patience} ms.`);
  });
  try {
    return await Promise.race([token, silence]);
  } finally {
    stop.removeEventListener("abort", end);
    end();
  }
}

/** @param {unknown} thrown */
function asError(thrown) {
  return thrown instanceof Error ? thrown : new Error(String(thrown));
}

/** @type {typeof Types.pages} */
export async function* pages(daemon, view, options = {}) {
  const { token: source, poll, signal = new AbortController().signal } = options;
  const url = addressOf(daemon, view, options);
  const token = typeof source === "function" ? await source() : source;
  do {
    let hasMore = false;
    for await (const text of answersAt(url, { ...options, token })) {
      const page = parse(text);
      url.searchParams.set("since", page.version);
      hasMore = page.has_more;
      yield page;
    }
    if (poll && !hasMore) await sleep(poll, signal);
  } while (poll);
}

/**
 * The data of each message of an event stream, or with `poll` the one body.
 *
 * @param {URL} url @param {Omit<Types.PageOptions, "token"> & {token: Token}} options
 */
async function* answersAt(url, { token, poll, signal, patience = PATIENCE_MS }) {
  const headers = headersWith(token);
  const connection = new AbortController();
  const abort = () => connection.abort(signal?.reason);

  /** @template T @param {Promise<T>} answer */
  async function inTime(answer) {
    const giveUp = () => connection.abort(new Error(`The daemon has been silent for ${patience} ms.`));
    const timer = setTimeout(giveUp, patience);
    try {
      return await answer;
    } finally {
      clearTimeout(timer);
    }
  }

  signal?.throwIfAborted();
  signal?.addEventListener("abort", abort);
  try {
    const response = await inTime(fetch(url, { headers, signal: connection.signal }));
    const kind = poll ? "application/json" : "text/event-stream";
    if (!response.ok || !response.body || !response.headers.get("content-type")?.startsWith(kind)) {
      throw refusalOf(response, await inTime(response.text()));
    }
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let chunk; !(chunk = await inTime(reader.read())).done; ) {
      const finished = chunk.value.split("\n");
      finished[0] = unfinished + finished[0];
      unfinished = finished.pop() ?? "";
      for (const line of finished) if (line.startsWith("data:")) yield line.slice("data:".length);
    }
    if (poll) yield unfinished;
  } finally {
    signal?.removeEventListener("abort", abort);
    connection.abort();
  }
}

/** @type {WeakMap<object, string[]>} The true order of fields, where JavaScript puts a name such as "2024" first. */
const fieldOrders = new WeakMap();

/** @type {typeof Types.parse} */
export function parse(text) {
  // With a "~" before it, a name of digits keeps its place until the object is whole.
  const marked = text.replace(/([{,]\s*")(~*\d+"\s*:)/g, "$1~$2");
  return JSON.parse(/\d{16}/.test(marked) ? withLongsWrapped(marked) : marked, (_, value) => {
    if (value === null || typeof value !== "object") return value;
    if (marked.length > text.length && Object.keys(value).some(isMarked)) return unmarked(value);
    const { $numberLong: long, $numberDouble: double, $date: date } = value;
    if ((long ?? double ?? date) === undefined || Object.keys(value).length > 1) return value;
    if (typeof long === "string" && /^-?\d+$/.test(long)) {
      return Number.isSafeInteger(Number(long)) ? Number(long) : BigInt(long);
    }
    if (["NaN", "Infinity", "-Infinity"].includes(double)) return Number(double);
    // MongoDB has dates that a Date cannot hold. They stay as {$date: milliseconds}.
    const moment = ["string", "number"].includes(typeof date) ? new Date(date) : null;
    return moment && !Number.isNaN(moment.getTime()) ? moment : value;
  });
}

/** @param {string} name */
function isMarked(name) {
  return /^~+\d+$/.test(name);
}

/** @param {object} marked */
function unmarked(marked) {
  const names = Object.keys(marked).map((name) => (isMarked(name) ? name.slice(1) : name));
  const object = Object.fromEntries(Object.values(marked).map((value, at) => [names[at], value]));
  fieldOrders.set(object, names);
  return object;
}

/** `JSON.parse` would round them, and only recent engines show a reviver the digits. @param {string} text */
function withLongsWrapped(text) {
  let isInString = false;
  return text.replace(/\\.|"|-?\d[\d.eE+-]*/g, (token) => {
    if (token === '"') isInString = !isInString;
    return !isInString && /^-?\d{16,}$/.test(token) ? `{"$numberLong":"${token}"}` : token;
  });
}

/** @param {string | URL} daemon @param {string} view @param {Types.PageOptions} options */
function addressOf(daemon, view, { since, limit, partition, poll }) {
  // The name is in the query because a path cannot hold every name.
  const query = Object.entries({ name: view, since, limit, partition });
  const url = urlOf(daemon, `views/-/${poll ? "changes" : "events"}`, query);
  if (!/^https?:$/.test(url.protocol) || typeof view !== "string" || !view) {
    throw new TypeError('Pass the URL of the daemon and the name of a view: ("http://localhost:8080", "totals").');
  }
  return url;
}

/** @param {string | URL} daemon @param {string} path @param {unknown[][]} query */
function urlOf(daemon, path, query) {
  const url = new URL(daemon, globalThis.location?.href);
  url.pathname = `${url.pathname.replace(/\/$/, "")}/${path}`;
  for (const [name, value] of query) {
    if (value !== undefined && value !== null) url.searchParams.append(String(name), String(value));
  }
  return url;
}

/** @param {Token} token @returns {Record<string, string>} */
function headersWith(token) {
  if (!token) return {};
  // The error of `fetch` would quote the token.
  if (typeof token !== "string" || !/^[!-~]+$/.test(token.trim())) {
    throw new TypeError("The token is not a text that a header can carry. Pass the token alone.");
  }
  return { Authorization: `Bearer ${token.trim()}` };
}

/** @param {Response} response */
function isJson({ headers }) {
  return headers.get("content-type") === "application/json";
}

/** @param {Response} response @param {string} text */
function refusalOf(response, text) {
  const { status, headers } = response;
  const body = isJson(response) && text ? JSON.parse(text) : null;
  const message = body?.error ?? `The answer, with the status ${status}, is not the daemon's. Check the URL and any proxy.`;
  return new Refusal(message, status, body?.error_code ?? null, Number(headers.get("retry-after")) || 0);
}

/**
 * Ends early when `signal` aborts, and only then if `ms` is null.
 *
 * @param {number | null} ms @param {AbortSignal} signal @returns {Promise<void>}
 */
function sleep(ms, signal) {
  return new Promise((resolve) => {
    if (signal.aborted) return resolve();
    const timer = ms === null ? undefined : setTimeout(end, Math.max(0, ms));
    signal.addEventListener("abort", end);
    function end() {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      resolve();
    }
  });
}

// The rest of this file orders rows as MongoDB's `$sort` does.

/** @typedef {{key: string, row: any, by: any[]}} Ranked A row with the values that it is sorted by. */
/** @typedef {(a: string, b: string) => number} TextOrder */

/** Rows in a view's order, and then by `_id` and key. It never changes. */
class SortedRows {
  /** @type {readonly any[]} */
  list = BLANK.list;
  /** @type {Ranked[]} */
  #ranked = [];
  #order;
  #paths;
  #texts;

  /** @param {Types.Order | null | undefined} order @param {TextOrder} texts */
  constructor(order, texts = textOrderOf(order?.collation)) {
    this.#order = order ?? null;
    this.#paths = (order?.sort ?? []).map(([path], at) => ({ at, path: path.split(".") }));
    this.#texts = texts;
  }

  /** @param {Types.Order | null | undefined} order */
  isBy(order) {
    return JSON.stringify(order ?? null) === JSON.stringify(this.#order);
  }

  /**
   * Only the changed rows are compared, each with a few others. Those between them are copied as they are.
   *
   * @param {ReadonlyMap<string, any>} old The rows that it has. @param {ReadonlyMap<string, any>} changes
   */
  with(old, changes) {
    if (!changes.size) return this;
    const [leaving, coming] = [new Set(), /** @type {Ranked[]} */ ([])];
    for (const [key, row] of changes) {
      if (old.has(key)) leaving.add(this.#placeOf(this.#rank(key, old.get(key))));
      if (row !== undefined) coming.push(this.#rank(key, row));
    }
    const next = new SortedRows(this.#order, this.#texts);
    let place = 0;
    const copyUpTo = (/** @type {number} */ end) => {
      for (; place < end; place++) if (!leaving.has(place)) next.#ranked.push(this.#ranked[place]);
    };
    for (const ranked of coming.sort((a, b) => this.#compare(a, b))) {
      copyUpTo(this.#placeOf(ranked));
      next.#ranked.push(ranked);
    }
    copyUpTo(this.#ranked.length);
    next.list = next.#ranked.map(({ row }) => row);
    return next;
  }

  /** The first place whose row does not come before this one. @param {Ranked} ranked */
  #placeOf(ranked) {
    let [low, high] = [0, this.#ranked.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#compare(this.#ranked[middle], ranked) < 0) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  /** A row with arrays is sorted by those elements that put it first. @param {string} key @param {any} row */
  #rank(key, row) {
    const by = sortKeysIn(row, this.#paths).reduce((a, b) => (this.#compareKeys(a, b) <= 0 ? a : b));
    return { key, row, by };
  }

  /** @param {any[]} a @param {any[]} b */
  #compareKeys(a, b) {
    return firstDifference(this.#order?.sort ?? [], ([, way], at) => way * compareValues(a[at], b[at], this.#texts));
  }

  /** @param {Ranked} a @param {Ranked} b */
  #compare(a, b) {
    const bySort = this.#compareKeys(a.by, b.by);
    return bySort || compareValues(a.row._id, b.row._id, this.#texts) || compareTexts(a.key, b.key);
  }
}

/**
 * The entries that an index on these paths would have for a value: one for each element of an array on the way.
 * A missing field counts as null, and an empty array as undefined.
 *
 * @param {any} value @param {{at: number, path: string[]}[]} paths @returns {any[][]}
 */
function sortKeysIn(value, paths, isElement = false) {
  const isIndexed = Array.isArray(value) && paths.every(({ path }) => /^\d+$/.test(path[0]) && path[0] in value);
  if (Array.isArray(value) && value.length && !isElement && !isIndexed) {
    return value.flatMap((element) => sortKeysIn(element, paths, true));
  }
  /** @type {any[][]} */
  let keys = [[]];
  for (const { at, path } of paths) {
    if (!path.length) keys[0][at] = Array.isArray(value) && !isElement ? undefined : value;
  }
  const hasFields = isIndexed || kindOf(value) === "object";
  for (const name of new Set(paths.flatMap(({ path }) => path.slice(0, 1)))) {
    const inner = paths.filter(({ path }) => path[0] === name).map(({ at, path }) => ({ at, path: path.slice(1) }));
    const field = hasFields && Object.hasOwn(value, name) ? value[name] : null;
    // An array that the path picks by its place counts as a whole.
    const found = sortKeysIn(field, inner, isIndexed && field?.length > 0 && inner.every(({ path }) => !path.length));
    keys = keys.flatMap((key) => found.map((more) => Object.assign([], key, more)));
  }
  return keys;
}

/** The kinds of values as `parse` gives them, in MongoDB's order. */
const KINDS = [
  ...["$minKey", "undefined", "null", "number", "string", "object", "array", "$binary", "$oid", "boolean", "$date"],
  ...["$timestamp", "$regularExpression", "$code", "$maxKey"],
];

/** @param {any} value */
function kindOf(value) {
  if (value === null) return "null";
  if (typeof value !== "object") return typeof value === "bigint" ? "number" : typeof value;
  if (Array.isArray(value)) return "array";
  if (value instanceof Date) return "$date";
  const [first = ""] = Object.keys(value);
  return first === "$numberDecimal" ? "number" : first[0] === "$" && KINDS.includes(first) ? first : "object";
}

/** @param {any} a @param {any} b */
function compareKinds(a, b) {
  return KINDS.indexOf(kindOf(a)) - KINDS.indexOf(kindOf(b));
}

/** @param {any} a @param {any} b @param {TextOrder} texts @returns {number} */
function compareValues(a, b, texts) {
  const kind = kindOf(a);
  if (kind !== kindOf(b)) return compareKinds(a, b);
  if (kind === "number") return compareNumbers(a, b);
  if (kind === "string") return texts(a, b);
  if (kind === "object" || kind === "array") {
    const [ours, theirs] = [fieldsOf(a), fieldsOf(b)];
    const difference = firstDifference(ours.slice(0, theirs.length), ([name, value], at) => {
      const [otherName, other] = theirs[at];
      return compareKinds(value, other) || compareTexts(name, otherName) || compareValues(value, other, texts);
    });
    return difference || ours.length - theirs.length;
  }
  const theirs = partsOf(b, kind);
  return firstDifference(partsOf(a, kind), (part, at) => compareValues(part, theirs[at], compareTexts));
}

/** In the order in which they were sent. @param {any} value @returns {[string, any][]} */
function fieldsOf(value) {
  return fieldOrders.get(value)?.map((name) => [name, value[name]]) ?? Object.entries(value);
}

/** What values of one of the other kinds are ordered by. @param {any} value @param {string} kind */
function partsOf(value, kind) {
  if (kind === "boolean" || value instanceof Date) return [Number(value)];
  const inner = value?.[kind];
  if (kind === "$binary") return [atob(inner.base64).length, inner.subType, atob(inner.base64)];
  if (kind === "$timestamp") return [inner.t, inner.i];
  return kind === "$regularExpression" ? [inner.pattern, inner.options] : inner === undefined ? [] : [inner];
}

/** NaN comes before all other numbers. @param {any} a @param {any} b */
function compareNumbers(a, b) {
  const [x, y] = [Number(a.$numberDecimal ?? a), Number(b.$numberDecimal ?? b)];
  if (Number.isNaN(x) || Number.isNaN(y)) return Number(Number.isNaN(y)) - Number(Number.isNaN(x));
  if (x !== y) return x < y ? -1 : 1;
  if (typeof a === "number" && typeof b === "number") return 0;
  const [[ours, ourUnit], [theirs, theirUnit]] = [fractionOf(a), fractionOf(b)];
  return Math.sign(Number(ours * theirUnit - theirs * ourUnit));
}

/** A number's exact value as a numerator and a denominator. An infinity has the denominator 0. @param {any} number */
function fractionOf(number) {
  const decimal = /^(-?\d+)\.?(\d*)(?:E([-+]?\d+))?$/.exec(number.$numberDecimal ?? "");
  if (decimal) {
    const [digits, power] = [BigInt(decimal[1] + decimal[2]), Number(decimal[3] ?? 0) - decimal[2].length];
    return power < 0 ? [digits, 10n ** BigInt(-power)] : [digits * 10n ** BigInt(power), 1n];
  }
  if (typeof number === "bigint") return [number, 1n];
  let [value, unit] = [Number(number.$numberDecimal ?? number), 1n];
  if (!Number.isFinite(value)) return [BigInt(Math.sign(value)), 0n];
  for (; !Number.isInteger(value); unit *= 2n) value *= 2;
  return [BigInt(value), unit];
}

/** By code point, as UTF-8 sorts. `<` would put an emoji before U+E000. @type {TextOrder} */
function compareTexts(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return (a.codePointAt(at) ?? -1) - (b.codePointAt(at) ?? -1);
}

/**
 * MongoDB and `Intl` both follow the Unicode collation algorithm. The daemon sends no options that `Intl` lacks.
 *
 * @param {Types.Order["collation"] | undefined} collation @returns {TextOrder}
 */
function textOrderOf(collation) {
  if (!collation || collation.locale === "simple") return compareTexts;
  const { locale, strength = 3, caseLevel, caseFirst, numericOrdering, alternate } = collation;
  const [language, variant] = locale.replace("_POSIX", "_u_va_posix").replaceAll("_", "-").split("@collation=");
  /** @type {Record<string, any>} */
  const renamed = { phonebook: "phonebk", traditional: "trad", dictionary: "dict", gb2312han: "gb2312" };
  const options = {
    collation: renamed[variant] ?? variant,
    numeric: numericOrdering,
    caseFirst: caseFirst === "off" ? /** @type {const} */ ("false") : caseFirst,
    ignorePunctuation: alternate === undefined ? undefined : alternate === "shifted",
  };
  /** @param {Intl.CollatorOptions["sensitivity"]} sensitivity @returns {TextOrder} */
  const by = (sensitivity) => new Intl.Collator(language, { ...options, sensitivity }).compare;
  // The level of case comes after that of accents, and before other variants such as width.
  const levels = caseLevel ? [by(strength === 1 ? "base" : "accent"), by("case")] : [];
  if (strength >= 3) levels.push(by("variant"));
  else if (!caseLevel) levels.push(by(strength === 1 ? "base" : "accent"));
  if (strength === 5) levels.push((a, b) => compareTexts(a.normalize("NFD"), b.normalize("NFD")));
  return (a, b) => firstDifference(levels, (compare) => compare(a, b));
}

/** @template T @param {readonly T[]} items @param {(item: T, at: number) => number} compare */
function firstDifference(items, compare) {
  let difference = 0;
  for (let at = 0; at < items.length && !difference; at++) difference = compare(items[at], at);
  return difference;
}
