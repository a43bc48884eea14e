"""`freeze`: a frozen row stays as it is, and no row is added under a frozen date."""

from dataclasses import dataclass

from materializer.targets.freezing import Horizon
from materializer.targets.pairs import Dated, Findings, Pair
from storage.values import raw
from storage.values.raw import Encoded


@dataclass(frozen=True)
class KeepFrozen:
    horizon: Horizon

    def __call__(self, pairs: list[Pair], findings: Findings) -> list[Pair]:
        frozen = [self._frozen_row(pair) for pair in pairs]
        frozen_keys = {pair.key: row for pair, row in zip(pairs, frozen, strict=True) if row}
        allowed = []
        for pair, frozen_row in zip(pairs, frozen, strict=True):
            if pair.row and (error := self.horizon.fault_in(pair.key, pair.row)):
                findings.refuse(pair.prefix, pair.key, error)
            holder = frozen_keys.get(pair.key)
            if holder and pair.row and not self.horizon.is_frozen(pair.row, pair.prefix):
                findings.in_the_way.add(self._dated(pair, holder))
            is_new = pair.row is not None and not pair.is_stored_row
            if frozen_row:
                allowed.append(self._kept(pair, frozen_row, findings))
            elif not (is_new and (pair.key in frozen_keys or self._is_too_late(pair, findings))):
                allowed.append(pair)
                date = self.horizon.date_in(pair.row) if pair.row else None
                if date is not None and date < self.horizon.expired:
                    findings.partial.add(date)
            elif pair.stored:
                allowed.append(pair._replace(row=None))
        return allowed

    def _frozen_row(self, pair: Pair) -> Encoded | None:
        row = pair.target.form.load_raw(pair.stored) if pair.stored and pair.is_stored_row else None
        return row if row and self.horizon.is_frozen(row, pair.prefix) else None

    def _kept(self, pair: Pair, frozen_row: Encoded, findings: Findings) -> Pair:
        """The pair that leaves the stored row as it is, though that may still need a new number."""
        assert pair.stored is not None
        if not self.horizon.is_settled(frozen_row, pair.prefix):
            findings.kept += [self._dated(pair, frozen_row)] if pair.row is None or pair.change() else []
        elif pair.target.plan.has_no_events and pair.row and pair.change():
            findings.outgrown.add(self._dated(pair, frozen_row))
        return pair._replace(row=frozen_row, stored_id=raw.wrap(raw.stored_id(pair.stored)))

    def _is_too_late(self, pair: Pair, findings: Findings) -> bool:
        """For a row that is not stored. One that has frozen during an outage is written, and reported."""
        assert pair.row is not None
        if self.horizon.of(pair.prefix).takes_old_rows or not self.horizon.is_frozen(pair.row, pair.prefix):
            return False
        if self.horizon.is_settled(pair.row, pair.prefix):
            findings.outgrown.update([self._dated(pair, pair.row)] * pair.target.plan.has_no_events)
            return True
        findings.kept.append(self._dated(pair, pair.row))
        # A row that only its content identifies may be the changed form of one that stays.
        return pair.target.plan.identity.kind == "content"

    def _dated(self, pair: Pair, frozen_row: Encoded) -> Dated:
        date = self.horizon.date_in(frozen_row)
        assert date is not None
        return Dated(pair.prefix, date)
