"""The 22 queries of TPC-H as pipelines, with the parameters that its specification gives for validation.

A column has its name without the table's prefix, and a key of one column is `_id`. Money is in cents, and
discounts and taxes are in per cent, so that every sum is exact.
"""

from datetime import datetime
from typing import Any

from storage.server.driver import Document

Stages = list[Document]


def _lookup(table: str, local: str, foreign: str, name: str, *stages: Document) -> Document:
    inner = {"pipeline": list(stages)} if stages else {}
    return {"$lookup": {"from": table, "localField": local, "foreignField": foreign, "as": name, **inner}}


def _join(table: str, local: str, name: str, foreign: str = "_id") -> Stages:
    return [_lookup(table, local, foreign, name), {"$unwind": f"${name}"}]


def _match(**conditions: Any) -> Document:
    """In a name, `__` stands for a dot."""
    return {"$match": {name.replace("__", "."): each for name, each in conditions.items()}}


def _where(operator: str, *sides: Any) -> Document:
    return {"$match": {"$expr": {operator: list(sides)}}}


def _group(key: Any, **accumulators: Document) -> Document:
    return {"$group": {"_id": key, **accumulators}}


def _sort(**order: int) -> Document:
    return {"$sort": {**order, "_id": 1}}


def _during(year: int, month: int = 1, months: int = 12) -> Document:
    years, last = divmod(month - 1 + months, 12)
    return {"$gte": datetime(year, month, 1), "$lt": datetime(year + years, last + 1, 1)}


def _price(line: str = "$") -> Document:
    return {"$multiply": [f"{line}extendedprice", {"$subtract": [100, f"{line}discount"]}]}


def _sum_if(condition: Any, value: Any) -> Document:
    return {"$sum": {"$cond": [condition, value, 0]}}


def _in_region(nation_key: str, region: str) -> Stages:
    return [
        *_join("nation", nation_key, "nation"),
        *_join("region", "nation.regionkey", "region"),
        _match(region__name=region),
    ]


def _in_nation(nation_key: str, nation: str) -> Stages:
    return [*_join("nation", nation_key, "nation"), _match(nation__name=nation)]


def _of_all(table: str, name: str, *stages: Document) -> Stages:
    return [{"$lookup": {"from": table, "pipeline": list(stages), "as": name}}, {"$unwind": f"${name}"}]


def _some_parts(brand: int, size: str, kinds: str, least: int, largest: int) -> Document:
    return {
        "part.brand": f"Brand#{brand}",
        "part.container": {"$in": [f"{size} {kind}" for kind in kinds.split()]},
        "quantity": {"$gte": least, "$lte": least + 10},
        "part.size": {"$gte": 1, "$lte": largest},
    }


_COUNT, _REVENUE = {"$sum": 1}, {"$sum": _price()}
_ORDER, _PART = _join("orders", "orderkey", "order"), _join("part", "partkey", "part")
_SUPPLIER, _LINES = _join("supplier", "suppkey", "supplier"), _join("lineitem", "_id", "line", "orderkey")
_CUSTOMER = _join("customer", "order.custkey", "customer")
_IS_LATE = _where("$lt", "$commitdate", "$receiptdate")
_TWO_YEARS = _during(1995, months=24)
_IN_EUROPE = [*_SUPPLIER, *_in_region("supplier.nationkey", "EUROPE")]
_GERMAN_STOCK = [*_SUPPLIER, *_in_nation("supplier.nationkey", "GERMANY")]
_STOCK_VALUE = {"$sum": {"$multiply": ["$supplycost", "$availqty"]}}
_BY_SUPPLIER = [_match(shipdate=_during(1996, months=3)), _group("$suppkey", revenue=_REVENUE)]
_IS_URGENT = {"$in": ["$order.orderpriority", ["1-URGENT", "2-HIGH"]]}
_IN_SEVEN_LANDS = _match(phone={"$regex": "^(13|31|23|29|30|18|17)"})
_IS_ORDINARY = _match(comment={"$not": {"$regex": "special.*requests"}})
_MEAN_BALANCE = [_match(acctbal={"$gt": 0}), _group(None, mean={"$avg": "$acctbal"})]
_OF_A_FIRM = ("acctbal", "name", "address", "phone", "comment")
_COST = {"$multiply": ["$offer.supplycost", "$quantity", 100]}

QUERIES: dict[int, tuple[str, Stages]] = {
    1: ("lineitem", [
        _match(shipdate={"$lte": datetime(1998, 9, 2)}),
        _group(
            {"flag": "$returnflag", "status": "$linestatus"},
            quantity={"$sum": "$quantity"}, base={"$sum": "$extendedprice"}, discounted=_REVENUE,
            charge={"$sum": {"$multiply": [_price(), {"$add": [100, "$tax"]}]}},
            mean_quantity={"$avg": "$quantity"}, mean_price={"$avg": "$extendedprice"},
            mean_discount={"$avg": "$discount"}, lines=_COUNT,
        ),
        _sort(),
    ]),
    2: ("part", [
        _match(size=15, type={"$regex": "BRASS$"}),
        _lookup("partsupp", "_id", "partkey", "offer", *_IN_EUROPE),
        {"$set": {"least": {"$min": "$offer.supplycost"}}},
        {"$unwind": "$offer"},
        _where("$eq", "$offer.supplycost", "$least"),
        {"$project": {
            "_id": {"part": "$_id", "supplier": "$offer.suppkey"}, "mfgr": 1, "nation": "$offer.nation.name",
            **{name: f"$offer.supplier.{name}" for name in _OF_A_FIRM},
        }},
        _sort(acctbal=-1, nation=1, name=1),
        {"$limit": 100},
    ]),
    3: ("orders", [
        _match(orderdate={"$lt": datetime(1995, 3, 15)}),
        *_join("customer", "custkey", "customer"), _match(customer__mktsegment="BUILDING"),
        *_LINES, _match(line__shipdate={"$gt": datetime(1995, 3, 15)}),
        _group(
            "$_id", revenue={"$sum": _price("$line.")}, orderdate={"$min": "$orderdate"},
            shippriority={"$min": "$shippriority"},
        ),
        _sort(revenue=-1, orderdate=1),
        {"$limit": 10},
    ]),
    4: ("orders", [
        _match(orderdate=_during(1993, 7, 3)),
        _lookup("lineitem", "_id", "orderkey", "late", _IS_LATE),
        _where("$gt", {"$size": "$late"}, 0),
        _group("$orderpriority", orders=_COUNT),
        _sort(),
    ]),
    5: ("orders", [
        _match(orderdate=_during(1994)),
        *_join("customer", "custkey", "customer"), *_in_region("customer.nationkey", "ASIA"),
        *_LINES, *_join("supplier", "line.suppkey", "supplier"),
        _where("$eq", "$customer.nationkey", "$supplier.nationkey"),
        _group("$nation.name", revenue={"$sum": _price("$line.")}),
        _sort(revenue=-1),
    ]),
    6: ("lineitem", [
        _match(shipdate=_during(1994), discount={"$gte": 5, "$lte": 7}, quantity={"$lt": 24}),
        _group(None, revenue={"$sum": {"$multiply": ["$extendedprice", "$discount"]}}),
    ]),
    7: ("lineitem", [
        _match(shipdate=_TWO_YEARS),
        *_SUPPLIER, *_join("nation", "supplier.nationkey", "seller"),
        _match(seller__name={"$in": ["FRANCE", "GERMANY"]}),
        *_ORDER, *_CUSTOMER, *_join("nation", "customer.nationkey", "buyer"),
        _match(buyer__name={"$in": ["FRANCE", "GERMANY"]}), _where("$ne", "$seller.name", "$buyer.name"),
        _group(
            {"from": "$seller.name", "to": "$buyer.name", "year": {"$year": "$shipdate"}}, revenue=_REVENUE
        ),
        _sort(),
    ]),
    8: ("part", [
        _match(type="ECONOMY ANODIZED STEEL"),
        *_join("lineitem", "_id", "line", "partkey"),
        *_join("orders", "line.orderkey", "order"), _match(order__orderdate=_TWO_YEARS),
        *_CUSTOMER, *_in_region("customer.nationkey", "AMERICA"),
        *_join("supplier", "line.suppkey", "supplier"), *_join("nation", "supplier.nationkey", "seller"),
        _group(
            {"$year": "$order.orderdate"}, all={"$sum": _price("$line.")},
            brazil=_sum_if({"$eq": ["$seller.name", "BRAZIL"]}, _price("$line.")),
        ),
        {"$project": {"share": {"$divide": ["$brazil", "$all"]}}},
        _sort(),
    ]),
    9: ("lineitem", [
        *_PART, _match(part__name={"$regex": "green"}),
        *_join("partsupp", "partkey", "offer", "partkey"), _where("$eq", "$offer.suppkey", "$suppkey"),
        *_ORDER, *_SUPPLIER, *_join("nation", "supplier.nationkey", "nation"),
        _group(
            {"nation": "$nation.name", "year": {"$year": "$order.orderdate"}},
            profit={"$sum": {"$subtract": [_price(), _COST]}},
        ),
        {"$sort": {"_id.nation": 1, "_id.year": -1}},
    ]),
    10: ("orders", [
        _match(orderdate=_during(1993, 10, 3)),
        *_LINES, _match(line__returnflag="R"),
        _group("$custkey", revenue={"$sum": _price("$line.")}),
        _sort(revenue=-1),
        {"$limit": 20},
        *_join("customer", "_id", "customer"), *_join("nation", "customer.nationkey", "nation"),
        {"$project": {
            "revenue": 1, "nation": "$nation.name",
            **{name: f"$customer.{name}" for name in _OF_A_FIRM},
        }},
    ]),
    11: ("partsupp", [
        *_GERMAN_STOCK,
        _group("$partkey", value=_STOCK_VALUE),
        *_of_all("partsupp", "all", *_GERMAN_STOCK, _group(None, value=_STOCK_VALUE)),
        _where("$gt", "$value", {"$multiply": ["$all.value", 0.0001]}),
        {"$unset": "all"},
        _sort(value=-1),
    ]),
    12: ("lineitem", [
        _match(shipmode={"$in": ["MAIL", "SHIP"]}, receiptdate=_during(1994)),
        _IS_LATE, _where("$lt", "$shipdate", "$commitdate"), *_ORDER,
        _group("$shipmode", high=_sum_if(_IS_URGENT, 1), low=_sum_if({"$not": [_IS_URGENT]}, 1)),
        _sort(),
    ]),
    13: ("customer", [
        _lookup("orders", "_id", "custkey", "orders", _IS_ORDINARY),
        _group({"$size": "$orders"}, customers=_COUNT),
        {"$sort": {"customers": -1, "_id": -1}},
    ]),
    14: ("lineitem", [
        _match(shipdate=_during(1995, 9, 1)), *_PART,
        _group(
            None, all=_REVENUE,
            promoted=_sum_if({"$regexMatch": {"input": "$part.type", "regex": "^PROMO"}}, _price()),
        ),
        {"$project": {"share": {"$multiply": [100, {"$divide": ["$promoted", "$all"]}]}}},
    ]),
    15: ("lineitem", [
        *_BY_SUPPLIER,
        *_of_all("lineitem", "best", *_BY_SUPPLIER, _group(None, revenue={"$max": "$revenue"})),
        _where("$eq", "$revenue", "$best.revenue"),
        *_join("supplier", "_id", "supplier"),
        {"$project": {"revenue": 1, **{name: f"$supplier.{name}" for name in ("name", "address", "phone")}}},
        _sort(),
    ]),
    16: ("part", [
        _match(
            brand={"$ne": "Brand#45"}, type={"$not": {"$regex": "^MEDIUM POLISHED"}},
            size={"$in": [49, 14, 23, 45, 19, 3, 36, 9]},
        ),
        *_join("partsupp", "_id", "offer", "partkey"), *_join("supplier", "offer.suppkey", "supplier"),
        _match(supplier__comment={"$not": {"$regex": "Customer.*Complaints"}}),
        _group(
            {"brand": "$brand", "type": "$type", "size": "$size"}, suppliers={"$addToSet": "$supplier._id"}
        ),
        {"$project": {"suppliers": {"$size": "$suppliers"}}},
        _sort(suppliers=-1),
    ]),
    17: ("part", [
        _match(brand="Brand#23", container="MED BOX"),
        _lookup("lineitem", "_id", "partkey", "all"),
        {"$project": {"usual": {"$avg": "$all.quantity"}}},
        *_join("lineitem", "_id", "line", "partkey"),
        _where("$lt", "$line.quantity", {"$multiply": [0.2, "$usual"]}),
        _group(None, lost={"$sum": "$line.extendedprice"}),
        {"$project": {"yearly": {"$divide": ["$lost", 7]}}},
    ]),
    18: ("lineitem", [
        _group("$orderkey", quantity={"$sum": "$quantity"}),
        _match(quantity={"$gt": 300}),
        *_join("orders", "_id", "order"), *_CUSTOMER,
        {"$project": {
            "quantity": 1, "customer": "$customer._id", "name": "$customer.name",
            "orderdate": "$order.orderdate", "totalprice": "$order.totalprice",
        }},
        _sort(totalprice=-1, orderdate=1),
        {"$limit": 100},
    ]),
    19: ("lineitem", [
        _match(shipmode={"$in": ["AIR", "AIR REG"]}, shipinstruct="DELIVER IN PERSON"), *_PART,
        {"$match": {"$or": [
            _some_parts(12, "SM", "CASE BOX PACK PKG", 1, 5),
            _some_parts(23, "MED", "BAG BOX PKG PACK", 10, 10),
            _some_parts(34, "LG", "CASE BOX PACK PKG", 20, 15),
        ]}},
        _group(None, revenue=_REVENUE),
    ]),
    20: ("lineitem", [
        _match(shipdate=_during(1994)),
        _group({"part": "$partkey", "supplier": "$suppkey"}, shipped={"$sum": "$quantity"}),
        *_join("part", "_id.part", "part"), _match(part__name={"$regex": "^forest"}),
        *_join("partsupp", "_id.part", "offer", "partkey"), _where("$eq", "$offer.suppkey", "$_id.supplier"),
        _where("$gt", "$offer.availqty", {"$multiply": [0.5, "$shipped"]}),
        _group("$_id.supplier"),
        *_join("supplier", "_id", "supplier"), *_in_nation("supplier.nationkey", "CANADA"),
        {"$project": {"name": "$supplier.name", "address": "$supplier.address"}},
        _sort(name=1),
    ]),
    21: ("lineitem", [
        _IS_LATE, *_SUPPLIER, *_in_nation("supplier.nationkey", "SAUDI ARABIA"),
        *_ORDER, _match(order__orderstatus="F"),
        _lookup("lineitem", "orderkey", "orderkey", "all"),
        _lookup("lineitem", "orderkey", "orderkey", "late", _IS_LATE),
        _where("$ne", {"$min": "$all.suppkey"}, {"$max": "$all.suppkey"}),
        _where("$eq", {"$min": "$late.suppkey"}, {"$max": "$late.suppkey"}),
        _group("$supplier.name", waiting=_COUNT),
        _sort(waiting=-1),
        {"$limit": 100},
    ]),
    22: ("customer", [
        _IN_SEVEN_LANDS,
        *_of_all("customer", "all", _IN_SEVEN_LANDS, *_MEAN_BALANCE),
        _where("$gt", "$acctbal", "$all.mean"),
        _lookup("orders", "_id", "custkey", "orders"),
        _where("$eq", {"$size": "$orders"}, 0),
        _group({"$substrCP": ["$phone", 0, 2]}, customers=_COUNT, balance={"$sum": "$acctbal"}),
        _sort(),
    ]),
}  # fmt: skip
