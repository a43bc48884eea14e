from tests.faults.conftest import proxy
from tests.support.patience import patient_waits

__all__ = ["patient_waits", "proxy"]
