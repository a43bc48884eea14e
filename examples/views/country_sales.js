// A nightly job, as it would be pasted into mongosh. The final $merge names the view.
const since = ISODate("2024-01-01");

db.orders.aggregate([
  { $match: { status: /^(paid|shipped)$/i, placed_at: { $gte: since } } },
  { $lookup: { from: "customers", localField: "customer", foreignField: "_id", as: "buyer" } },
  { $unwind: "$buyer" },
  { $group: { _id: "$buyer.country", total: { $sum: "$amount" }, orders: { $sum: 1 } } },
  { $merge: { into: "country_sales", whenMatched: "replace" } },
]);
