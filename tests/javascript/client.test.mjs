// What a real daemon cannot be made to do on demand: fall silent, split a message, or be replaced by a proxy's page.

import assert from "node:assert/strict";
import { on, once, EventEmitter } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { follow, parse } from "../../materializer/web/javascript/client.js";

const AS_OF = { $timestamp: { t: 1, i: 1 } };
const page = (version, rows, fields = {}) => {
  const changed = Object.entries(rows).map(([key, value]) => ({ key, value }));
  return JSON.stringify({ version, changed, deleted: [], state: "ok", has_more: false, as_of: AS_OF, ...fields });
};
const entry = (version, rows, fields) => page(version, rows, { view: "a/b?", partition: null, ...fields });
const message = (...entries) => `data: {"views":[${entries}]}\r\n\r\n`;
const event = (...parts) => message(entry(...parts));

async function following(t, options) {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const [requests, told] = [on(server, "request"), new EventEmitter()];
  const snapshots = on(told, "snapshot");
  const daemon = `http://127.0.0.1:${server.address().port}/behind/proxy`;
  const copy = follow(daemon, "a/b?", options);
  const unsubscribe = copy.subscribe((snapshot) => told.emit("snapshot", snapshot));
  t.after(() => (unsubscribe(), server.close().closeAllConnections()));
  const next = async () => (await snapshots.next()).value[0];
  assert.deepEqual(await next(), { rows: new Map(), list: [], live: false, state: null, error: null });
  async function request(status = 200, type = "text/event-stream") {
    const [{ url, headers }, response] = (await requests.next()).value;
    return { url, headers, response: response.writeHead(status, { "Content-Type": type }) };
  }
  return { daemon, copy, unsubscribe, next, request };
}

test("a silent connection is given up, and the next resumes after the last whole message", async (t) => {
  // The client's patience runs out only while the server means to be silent, however slow it is otherwise.
  const [patience, realTimeout] = [321, setTimeout];
  let isSilent = false;
  t.mock.method(globalThis, "setTimeout", (callback, ms, ...rest) => {
    if (ms !== patience) return realTimeout(callback, ms, ...rest);
    const timer = realTimeout(() => (isSilent ? callback() : timer.refresh()), ms);
    return timer;
  });
  const { next, request } = await following(t, { patience });
  const { url, response } = await request();
  assert.equal(url, "/behind/proxy/events?view=a%2Fb%3F");
  for (const byte of Buffer.from(`: ping\r\n\r\n${event("v1", { é: 1 })}data: {"vers`)) response.write(Buffer.of(byte));
  const first = await next();
  assert.deepEqual([first.rows, first.live], [new Map([["é", 1]]), true]);
  isSilent = true;
  const stale = await next();
  isSilent = false;
  assert.deepEqual([stale.rows === first.rows, stale.live], [true, false]);
  assert.match(stale.error.message, /silent/);

  (await request(502, "text/html")).response.end("<h1>Bad gateway</h1>");
  assert.equal((await next()).error.status, 502);
  assert.match((await request()).url, /since=v1$/);
});

test("old rows stay until a reset is whole, and a later subscriber resumes", async (t) => {
  const { copy, unsubscribe, next, request } = await following(t);
  const { response } = await request();
  response.write(event("v1", { a: 1, b: 2 }, { reset: true }));
  const { rows, list } = await next();
  // The daemon learns of the rebuild a moment after the reset.
  for (const [state, reset] of [["ok", true], ["building", false]]) {
    response.write(event("w1", { b: 3 }, { reset, state, as_of: null }));
    assert.deepEqual(await next(), { rows, list, live: false, state, error: null });
  }
  response.write(event("w3", { c: 4 }));
  assert.deepEqual(Object.fromEntries((await next()).rows), { b: 3, c: 4 });
  assert.deepEqual(Object.fromEntries(rows), { a: 1, b: 2 });
  assert.equal(copy.getSnapshot(), copy.getSnapshot());

  unsubscribe();
  await once(response, "close");
  assert.equal(copy.getSnapshot().live, false);
  const again = copy.subscribe(() => {});
  assert.match((await request()).url, /since=w3$/);
  again();
});

const jwt = (claims) => `e30.${Buffer.from(JSON.stringify(claims)).toString("base64url")}.c2ln`;
const [ACME, GLOBEX] = [jwt({ org: "acmé", exp: 1 }), jwt({ org: "globex", exp: 1 })];

/** A copy that is live with acme's row. `user.token` is what its token function gives, or throws. */
async function signedIn(t, isAsync, more = {}) {
  const user = { token: ACME };
  function token() {
    if (user.token instanceof Error) throw user.token;
    return user.token;
  }
  const parts = await following(t, { token: isAsync ? async () => token() : token, ...more });
  const { response } = await parts.request();
  response.write(event("acme1", { secret: 1 }, { reset: true }));
  assert.deepEqual([...(await parts.next()).rows.keys()], ["secret"]);
  return { ...parts, user, response };
}

/** Subscribes, and gives a function that lists the keys of all the rows that the subscriber has had. */
function keysSeen(t, copy) {
  const seen = new Set();
  t.after(copy.subscribe(({ rows }) => rows.forEach((_, key) => seen.add(key))));
  return () => [...seen];
}

async function signInAsGlobex({ copy, request }) {
  const { url, headers, response } = await request();
  assert.deepEqual([headers.authorization, url.includes("since")], [`Bearer ${GLOBEX}`, false]);
  response.write(event("globex1", { own: 1 }, { reset: true }));
  await new Promise((resolve) => {
    const unsubscribe = copy.subscribe(({ live }) => live && queueMicrotask(() => resolve(unsubscribe())));
  });
}

for (const isAsync of [false, true]) {
  const check = (name, body) =>
    test(`${name}, with ${isAsync ? "an async" : "a plain"} token function`, { timeout: 20_000 }, async (t) =>
      body(t, await signedIn(t, isAsync)),
    );

  check("the next user gets no row of the one who left", async (t, parts) => {
    parts.unsubscribe();
    parts.user.token = GLOBEX;
    assert.equal(parts.copy.getSnapshot().rows.size, 0);
    const seen = keysSeen(t, parts.copy);
    await signInAsGlobex(parts);
    assert.deepEqual(seen(), ["own"]);
  });

  check("a subscriber who joins under another token gets none", async (t, parts) => {
    parts.user.token = GLOBEX;
    if (!isAsync) assert.equal(parts.copy.getSnapshot().rows.size, 0);
    const seen = keysSeen(t, parts.copy);
    assert.deepEqual(seen(), []);
    await signInAsGlobex(parts);
    assert.deepEqual(seen(), ["own"]);
  });

  check("a look at the snapshot under another token drops the rows", async (t, parts) => {
    const realTimeout = setTimeout;
    t.mock.method(globalThis, "setTimeout", (callback, ms) => realTimeout(callback, ms === 5000 ? 60_000 : ms));
    parts.response.write(event("acme2", { secret: 2 }));
    await parts.next();
    parts.user.token = GLOBEX;
    parts.copy.getSnapshot();
    assert.deepEqual((await parts.next()).rows, new Map());
  });

  check("a page of the old stream is not given under another token", async (t, parts) => {
    parts.user.token = GLOBEX;
    parts.response.write(event("acme2", { secret: 2 }));
    assert.deepEqual((await parts.next()).rows, new Map());
    await signInAsGlobex(parts);
    assert.deepEqual([...(await parts.next()).rows.keys()], ["own"]);
  });

  check("the rows go when the stream ends after a sign-out", async (t, { user, response, next }) => {
    user.token = null;
    response.end();
    assert.deepEqual((await next()).rows, new Map());
  });

  check("no row is given while there is no token, and the same user resumes", async (t, parts) => {
    parts.user.token = new Error("Sign in first.");
    parts.response.end();
    const { rows, live, error } = await parts.next();
    assert.deepEqual([rows.size, live, error], [0, false, parts.user.token]);
    parts.user.token = jwt({ org: "acmé", exp: 2, iat: 1, jti: "renewed" });
    assert.match((await parts.request()).url, /since=acme1$/);
    assert.deepEqual([...parts.copy.getSnapshot().rows.keys()], ["secret"]);
  });

  check("a subscriber who joins as the same user gets the rows", async (t, { copy }) => {
    await new Promise((resolve) => t.after(copy.subscribe(({ rows }) => rows.has("secret") && resolve())));
  });
}

test("an idle copy notices another user, and a token function that hangs", { timeout: 20_000 }, async (t) => {
  const [realTimeout, hastened] = [setTimeout, new Set([5000])];
  t.mock.method(globalThis, "setTimeout", (callback, ms) => realTimeout(callback, hastened.has(ms) ? 1 : ms));
  const parts = await signedIn(t, true, { patience: 54_321 });
  parts.user.token = GLOBEX;
  assert.deepEqual((await parts.next()).rows, new Map());
  await signInAsGlobex(parts);
  await parts.next();
  hastened.add(54_321);
  parts.user.token = new Promise(() => {});
  const { rows, error } = await parts.next();
  assert.deepEqual([rows.size, /token function/.test(error.message)], [0, true]);
});

test("a token function that is another user at each call is told so", async (t) => {
  let calls = 0;
  const { next } = await following(t, { token: () => jwt({ call: calls++ }) });
  const { rows, error } = await next();
  assert.deepEqual([rows.size, /other claims at each call/.test(error.message)], [0, true]);
});

/** Makes the three seconds for which a copy stays live pass at once. */
function endGrace(t) {
  const [now, realTimeout] = [performance.now.bind(performance), setTimeout];
  let calls = 0;
  t.mock.method(performance, "now", () => now() + 3000 * calls++);
  t.mock.method(globalThis, "setTimeout", (callback, ms) => realTimeout(callback, ms === 3000 ? 1 : ms));
}

test("a renewal keeps a copy live, though the first new token is late", { timeout: 20_000 }, async (t) => {
  const { user, response, request, next } = await signedIn(t, true);
  response.end();
  (await request(401, "application/json")).response.end('{"error": "Expired.", "error_code": "unauthorized"}');
  user.token = jwt({ org: "acmé", exp: 2 });
  const renewed = await request();
  assert.equal(renewed.headers.authorization, `Bearer ${user.token}`);
  renewed.response.write(event("acme2", { secret: 2 }));
  const { list, live, error } = await next();
  assert.deepEqual([list, live, error], [[2], true, null]);
});

test("a copy is stale soon if no new connection answers", { timeout: 20_000 }, async (t) => {
  const { response, next } = await signedIn(t, false);
  endGrace(t);
  response.end();
  const { rows, live } = await next();
  assert.deepEqual([rows.size, live], [1, false]);
});

test("a copy is stale soon while its token function hangs", { timeout: 20_000 }, async (t) => {
  const { user, response, next } = await signedIn(t, true);
  endGrace(t);
  user.token = new Promise(() => {});
  response.write(event("acme2", { secret: 2 }));
  const { list, live } = await next();
  assert.deepEqual([list, live], [[1], false]);
});

test("views that are together wait for each other, and change in one tick", { timeout: 20_000 }, async (t) => {
  const { daemon, copy, response: first, request, next } = await signedIn(t, true);
  const other = follow(daemon, "other", { token: async () => ACME });
  const seen = [];
  const note = () => seen.push(`${copy.getSnapshot().list} ${other.getSnapshot().list}`);
  t.after(other.subscribe(note));
  const { url, response } = await request();
  assert.match(url, /view=a%2Fb%3F&view=other&since=acme1\.0$/);
  if (!first.closed) await once(first, "close");
  const member = (rows, fields) => entry("v", rows, { together: "g", ...fields });
  const both = (value, fields) => message(member({ secret: value }), member({ n: value }, { view: "other", ...fields }));
  response.write(both(2));
  assert.deepEqual((await next()).list, [2]);
  t.after(copy.subscribe(note));
  response.write(both(3, { has_more: true, as_of: null }) + both(4, { as_of: null }) + both(5));
  const { list, live } = await next();
  assert.deepEqual([list, live], [[5], true]);
  assert.deepEqual([...new Set(seen)], ["1 ", "2 2", "5 5"]);
});

test("a made-up token with a user's claims gets nothing of that user's connection", { timeout: 20_000 }, async (t) => {
  const { daemon, request } = await signedIn(t, false);
  const madeUp = `${ACME}x`;
  const seen = keysSeen(t, follow(daemon, "a/b?", { token: madeUp }));
  const { url, headers } = await request();
  assert.deepEqual([headers.authorization, url.includes("since"), seen()], [`Bearer ${madeUp}`, false, []]);
});

test("reached waits for the rows, through a daemon that fails", { timeout: 20_000 }, async (t) => {
  const { copy, response, request, next } = await signedIn(t, false);
  const reaching = copy.reached({ $timestamp: String((7n << 32n) + 3n) }).then(() => copy.getSnapshot().list);
  (await request(502, "text/html")).response.end();
  const wait = await request(200, "application/json");
  assert.match(wait.url, /proxy\/views\/-\/wait\?name=a%2Fb%3F&after=7\.3&timeout=\d+ms$/);
  wait.response.end('{"version": "1-ab-10-0"}');
  for (const position of [9, 10]) {
    response.write(event(`1-ab-${position}-0`, { secret: position }));
    await next();
  }
  assert.deepEqual(await reaching, [10]);
  await assert.rejects(copy.reached(1767225600), /operationTime/);
});

test("one changed row is compared with few others", async (t) => {
  const { next, request } = await following(t);
  const { response } = await request();
  const rows = Object.fromEntries(Array.from({ length: 4096 }, (_, n) => [n, { name: `n${(n * 7) % 4096}` }]));
  const order = { sort: [["name", 1]], collation: { locale: "en", numericOrdering: true } };
  const Collator = Intl.Collator;
  let comparisons = 0;
  t.mock.method(Intl, "Collator", function (...options) {
    const { compare } = new Collator(...options);
    return { compare: (a, b) => (comparisons++, compare(a, b)) };
  });
  response.write(event("v1", rows, { order }));
  await next();
  comparisons = 0;
  response.write(event("v2", { 0: { name: "n99.5" } }, { order }));
  assert.equal((await next()).list[99].name, "n99.5");
  assert.ok(comparisons > 0 && comparisons < 30, `${comparisons} comparisons`);
});

test("polling holds no connection", async (t) => {
  const { next, request } = await following(t, { poll: 1 });
  (await request(200, "application/json")).response.end(page("v1", { a: 1 }));
  assert.equal((await next()).live, true);
  assert.match((await request()).url, /changes\?name=.*since=v1$/);
});

test("a mistake is named, and a token is never quoted", async (t) => {
  assert.throws(() => follow("localhost:8080", "totals"), /URL of the daemon/);
  const { next } = await following(t, { token: "se\ncret" });
  assert.equal((await next()).error.message, "The token is not a text that a header can carry. Pass the token alone.");
});

test("field names that are numbers are parsed as they were sent", () => {
  const text = '{"b":{"7":1,"~7":2,"__proto__":3}, "2024" :["9",{"0":"x,\\"1\\":"}]}';
  assert.deepEqual(parse(text), JSON.parse(text));
});

test("only integers become bigints, and only dates become Dates", () => {
  const text = String.raw`["\"12345678901234567890\\", -9223372036854775808, 9007199254740991, 0.12345678901234568,
    9007199254740992.0, {"$date": "soon"}, {"$date": {"$numberLong": "9223372036854775807"}}]`;
  assert.deepEqual(parse(text), [
    '"12345678901234567890\\',
    -(2n ** 63n),
    2 ** 53 - 1,
    0.12345678901234568,
    2 ** 53,
    { $date: "soon" },
    { $date: 2n ** 63n - 1n },
  ]);
});
