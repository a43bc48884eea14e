"""A real MongoDB on loopback with no set-up, for the demo, `dev`, the tests and the benchmarks."""

from materializer.local.binaries import find_mongod
from materializer.local.node import Node
from materializer.local.replica_set import ReplicaSet
from materializer.local.sharded_cluster import ShardedCluster
from materializer.local.standalone import Standalone

__all__ = ["Node", "ReplicaSet", "ShardedCluster", "Standalone", "find_mongod"]
