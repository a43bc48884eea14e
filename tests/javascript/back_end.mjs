// Writes with MongoDB's driver, waits in each of the manual's ways, and prints the totals that it then reads.

import { MongoClient } from "mongodb";
import { waitFor } from "./wait.mjs";

const [uri, database, daemon, clientFile] = process.argv.slice(2);
const { follow } = await import(clientFile);
const client = new MongoClient(uri);
const [db, session] = [client.db(database), client.startSession()];
const seen = { queried: [], followed: [], stopped: [] };

async function order(amount, paid = true, org = "acme") {
  await db.collection("orders").insertOne({ org, amount, paid }, { session });
  return session.operationTime;
}

for (const [amount, paid] of [[1, true], [2, false], [3, true], [5, true]]) {
  await waitFor(db, "next", await order(amount, paid));
  seen.queried.push((await db.collection("next").findOne()).total);
}

const copy = follow(daemon, "next", { partition: "acme" });
for (const asSent of [(time) => time, (time) => JSON.parse(JSON.stringify(time))]) {
  await copy.reached(asSent(await order(10)));
  seen.followed.push(copy.getSnapshot().list[0].total);
}

const time = await order("no number", true, "globex");
for (const [partition, timeout] of [["acme", 30_000], ["globex", 300]]) {
  seen.stopped.push(await waitFor(db, "paid", time, { partition, timeout }).then(() => false, () => true));
}

console.log(JSON.stringify(seen));
await client.close();
