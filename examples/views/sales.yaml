# Two views over `orders`. Declare them with: materializer apply examples/views/sales.yaml

_id: customer_totals
source: orders
pipeline:
  - $match: {status: paid}
  - $group:
      _id: $customer
      total: {$sum: $amount}
      orders: {$sum: 1}
indexes:
  - keys: {total: -1}
---
_id: daily_sales
source: orders
pipeline:
  - $match:
      status: paid
      placed_at: {$gte: 2024-01-01}
  - $group:
      _id: {$dateTrunc: {date: $placed_at, unit: day}}
      total: {$sum: $amount}
      largest: {$max: $amount}
