"""Totals by customer in Pathway. It runs in an environment of its own, and so imports nothing of ours."""

import sys
from typing import Any

import bson
import pathway as pw
from pymongo import MongoClient

_FIELDS = ("_id", "customer", "amount")


class Order(pw.Schema):
    order: int = pw.column_definition(primary_key=True)
    customer: int
    amount: int


class Orders(pw.io.python.ConnectorSubject):
    """All orders, and then their changes. A row is taken out by its old values, so those need pre-images."""

    def __init__(self, uri: str, database: str) -> None:
        super().__init__()
        self.orders = MongoClient[Any](uri)[database].orders

    def run(self) -> None:
        images = {"fullDocument": "whenAvailable", "fullDocumentBeforeChange": "whenAvailable"}
        wanted = {f"{image}.{field}": 1 for image in images for field in _FIELDS}
        stream = self.orders.aggregate_raw_batches(
            [{"$changeStream": images}, {"$project": wanted}], batchSize=5000
        )
        for order in self.orders.find({}, _FIELDS):
            self.next(**_row(order))
        self.commit()
        for reply in stream:
            for change in bson.decode_all(reply):
                if old := change.get("fullDocumentBeforeChange"):
                    self.delete(**_row(old))
                if new := change.get("fullDocument"):
                    self.next(**_row(new))
            self.commit()


def _row(order: dict[str, Any]) -> dict[str, int]:
    return {"order": order["_id"], "customer": order["customer"], "amount": order["amount"]}


if __name__ == "__main__":
    uri, database, target, milliseconds = sys.argv[1:]
    orders = pw.io.python.read(Orders(uri, database), schema=Order, autocommit_duration_ms=int(milliseconds))
    totals = orders.groupby(pw.this.customer).reduce(
        pw.this.customer, total=pw.reducers.sum(pw.this.amount), orders=pw.reducers.count()
    )
    pw.io.mongodb.write(
        totals, connection_string=uri, database=database, collection=target, output_table_type="snapshot"
    )
    pw.run(monitoring_level=pw.MonitoringLevel.NONE, default_logging=False)
