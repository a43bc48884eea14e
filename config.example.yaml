# Every setting, with its default. Use it with: materializer run --config FILE
# Each can also be set in the environment as MATERIALIZER_<NAME>, which wins over this file.
# A duration is seconds as a number, or text such as 250ms, 5s, 10m. null leaves a setting unset.

# --- Connection

# A replica set or sharded cluster, MongoDB 7.0 or later. Percent-encode : / ? # @ % in a password.
uri: mongodb://localhost:27017
# The database with the views, their rows and all state. Unset: the one in the URI.
database: null
# How long the daemon waits for a server at its start before it gives up. Other commands wait 5s at most.
connect_timeout: 30s

# --- Sharing and scheduling

# The daemon takes only the views of these queues. Empty: only those of default_queue.
queues: []
# The queue of a view that names none. Give every daemon of a database the same.
default_queue: default
# How long after its last heartbeat a daemon counts as dead, so that others take its views.
lease: 10s
# How many rounds and slow steps can be at work at once, up to 1000. Slow ones get at most three quarters.
concurrency: 8
# Under steady writes, the share of the time in which rounds may be at work. With 1 the daemon never pauses.
max_load: 0.4
# How long a view pauses after three write conflicts in a row.
rewatch: 1s
# How long a clean stop may take. Steps that have not committed by then are left to the next daemon.
close_timeout: 5s

# --- Defaults for views, which a view's field of the same name overrides

# The field that holds a document's partition.
partition_field: _part
# A view stops if one step takes longer to compute. Unset: no limit.
timeout: null
# A view stops if its result has more rows. Unset: no limit.
max_rows: null
# How many deletions each partition keeps for readers. A reader that is further behind starts over.
max_tombstones: 100000
# How long a view's deletions are kept for readers.
tombstone_ttl: 30d

# --- Targets

# How long a stalled writer can hold up the readers of a change log.
write_lease: 60s
# How long a replaced generation stays readable.
generation_grace: 60s

# --- Sizes

# A change of more rows than this (up to 100000) is written in several transactions.
max_transaction_rows: 10000
# The same in bytes (up to 16000000).
max_transaction_bytes: 4000000
# How many ids of changed documents one view holds in memory. Further ones wait on disk.
max_pending_ids: 100000
# The most source documents in one step of a build. Fewer are taken if it would outlast snapshots.
build_range: 2000000
# Where builds and reruns read, such as secondary&readPreferenceTags=nodeType:ANALYTICS. Unset: the primary.
build_read_preference: null

# --- HTTP, off unless an address is set

# HOST:PORT for the API, the dashboard, /healthz and /metrics, such as 127.0.0.1:8080.
http: null
# HOST:PORT for /healthz and /metrics alone.
metrics: null
# The bearer token for `http`, required off loopback unless JWTs are set up. Prefer MATERIALIZER_HTTP_TOKEN.
http_token: null
# Origins whose pages may read the API, such as [https://app.example.com].
allowed_origins: []
# The secret that your application signs its users' tokens with. Prefer MATERIALIZER_JWT_SECRET.
jwt_secret: null
# Or the URL of the public keys that check them. It needs `jwt_issuer`.
jwt_jwks_url: null
# The `aud` that a user's token must have, or a list of which it must have one.
jwt_audience: null
# The `iss` that a user's token must have.
jwt_issuer: null
# The most event streams and long polls that are open at a time.
max_streams: 10000
# The most of them for one user, who is known by the token's `sub`.
max_streams_per_subject: 20

# --- materializer push

# The secret that signs its requests: whsec_ and base64. Prefer MATERIALIZER_PUSH_SECRET.
push_secret: null

# --- Log, on stderr

# debug, info, warning or error.
log_level: info
# text, json, or auto: text on a terminal and JSON lines elsewhere.
log_format: auto
