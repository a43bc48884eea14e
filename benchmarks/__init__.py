"""`make bench`: materializer beside what a user would do instead, in one run on one server."""
