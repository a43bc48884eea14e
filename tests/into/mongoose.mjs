// An application on the models of the how-to. `materializer wait` runs between its steps.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import mongoose from "mongoose";
import { Post, mostDiscussed } from "./models.mjs";

const wait = () => execFileSync("materializer", ["wait", "post_counts", "author_names", "--timeout", "60"]);
const { db } = (await mongoose.connect(process.env.MATERIALIZER_URI)).connection;
await Post.init();

const { insertedId: author } = await db.collection("users").insertOne({ name: "Bo" });
const stale = await Post.create({ title: "New", author });
await db.collection("comments").insertMany([1, 2, 3].map(() => ({ post: stale._id })));
wait();
stale.set({ title: "Edited", commentCount: 99 });
assert.deepEqual(stale.getChanges(), { $set: { title: "Edited" } });
await stale.save();

const post = await Post.findById(stale._id);
assert.deepEqual([post.title, post.commentCount, post.authorName], ["Edited", 3, "Bo"]);
assert.deepEqual((await mostDiscussed())[0], { _id: post._id, commentCount: 3 });
await mongoose.disconnect();
