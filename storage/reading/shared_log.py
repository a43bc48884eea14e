"""What the log that all partitions share says about the time of one partition's rows.

A view with `partition_by` has such a log. See `storage/writing/partition_logs.py`.
"""

from functools import lru_cache, partial

from bson import Timestamp

from storage.log import Log, LogState, log_id

_id_of_all = lru_cache(maxsize=1024)(partial(log_id, partition=None))


def shared_id(log: Log) -> str | None:
    """The id of the log that this one would share with the other partitions, or None if it is of none."""
    return None if log.form.partition is None else _id_of_all(log.collection)


def time_of_rows(own: LogState, shared: LogState) -> Timestamp | None:
    """The `as_of` of all rows of a log that is finished. Both states are of one snapshot."""
    assert own.head is not None and own.mark is not None
    is_shared = _is_together(shared) and shared.mark and shared.mark["owner"] == own.head["owner"]
    return _time_if_finished(shared if is_shared else own)


def time_of_no_rows(shared: LogState) -> Timestamp | None:
    """The `as_of` of a partition with no log, which has had no rows since the build."""
    if _is_together(shared):
        return _time_if_finished(shared)
    head, mark = shared.head, shared.mark
    return mark.get("built") if head and mark and head["derived"] and head["epoch"] == mark["epoch"] else None


def _is_together(shared: LogState) -> bool:
    """Whether all partitions have the shared time. A removed view's mark may be older than their rows."""
    return bool(shared.mark and shared.mark.get("together") and shared.mark["owner"] is not None)


def _time_if_finished(state: LogState) -> Timestamp | None:
    return state.mark["as_of"] if state.mark and state.finished else None
