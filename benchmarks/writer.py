"""One writer at full speed: single updates, each acknowledged by the primary alone, until it is ended."""

import random
import sys

from pymongo import MongoClient

if __name__ == "__main__":
    uri, database, size = sys.argv[1:]
    orders = MongoClient(uri, w=1)[database].orders
    while True:
        orders.update_one({"_id": random.randrange(int(size))}, {"$inc": {"amount": 1}})
