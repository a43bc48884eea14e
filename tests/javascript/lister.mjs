// Follows views. For each operation time that it reads, it prints the `_id`s in each view's list by then.

import { createInterface } from "node:readline";
import { follow } from "../../materializer/web/javascript/client.js";

const [daemon, ...views] = process.argv.slice(2);
const copies = views.map((view) => follow(daemon, view));
for (const copy of copies) copy.subscribe(() => {});

for await (const time of createInterface({ input: process.stdin })) {
  await Promise.all(copies.map((copy) => copy.reached(time)));
  console.log(JSON.stringify(copies.map((copy) => copy.getSnapshot().list.map(({ _id }) => _id))));
}
