"""Controlling views from any process. Everything goes through the database; no daemon is contacted."""

from materializer.client.erasing import Erasure
from materializer.client.explain import Explanation
from materializer.client.thawing import ThawPreview
from materializer.client.verify import Verification
from materializer.client.view_storage import ViewStorage
from materializer.client.views import Views
from materializer.client.waiting import Outcome

__all__ = ["Erasure", "Explanation", "Outcome", "ThawPreview", "Verification", "ViewStorage", "Views"]
