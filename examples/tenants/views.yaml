# The views of one screen. They are `together`, so the total always equals the sum of its parts.

- _id: overall
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: All orders, orders: {$sum: 1}, total: {$sum: $amount}}

- _id: top_ten
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: $customer, orders: {$sum: 1}, total: {$sum: $amount}}
    - $sort: {total: -1, _id: 1}
    - $limit: 10

- _id: by_customer
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: $customer, orders: {$sum: 1}, total: {$sum: $amount}}
    - $sort: {_id: 1}

- _id: by_product
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: $product, orders: {$sum: 1}, total: {$sum: $amount}}
    - $sort: {total: -1, _id: 1}

- _id: by_seller
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: $seller, orders: {$sum: 1}, total: {$sum: $amount}}
    - $sort: {orders: -1, _id: 1}

- _id: by_size
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: {$cond: [{$lt: [$amount, 50]}, Under 50, 50 or more]}, orders: {$sum: 1}, total: {$sum: $amount}}
    - $sort: {_id: -1}

- _id: by_day
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $group: {_id: {$dateToString: {date: $at, format: "%Y-%m-%d"}}, orders: {$sum: 1}, total: {$sum: $amount}}
    - $sort: {_id: -1}

- _id: latest
  source: orders
  partition_by: org
  readers: {claim: org}
  together: screen
  pipeline:
    - $sort: {at: -1, _id: 1}
    - $limit: 5
    - $project: {at: 1, customer: 1, product: 1, amount: 1}
