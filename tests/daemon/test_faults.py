from pymongo.errors import ConfigurationError

from materializer.faults import is_passing


def test_a_connection_to_a_starting_node_is_no_error_of_the_view():
    assert is_passing(ConfigurationError("Sessions are not supported by this MongoDB deployment"))
    assert not is_passing(ConfigurationError("Unknown option"))
