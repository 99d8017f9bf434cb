"""These are the names that Matchyard's server and bot agree on within the Bots API.

Each is optional: a bot that uses none of them gets one lease at a time, for SHA-256 actions.
"""

from ..common.needs.run_settings import wants_network as wants_network  # Programs may import it from here.

# A bot sends these in Worker.configs.
CAPACITY = "capacity"  # The number of leases that the bot runs at once.
# The bot repeats this for each function that it supports, as in "blake3". Each lease names its own function with it.
DIGEST_FUNCTION = "digest-function"
HOLD_WHILE_BUSY = "hold-while-busy"  # If "true", the server may hold an update open while the bot has leases.
# If "true", the bot's leases may hold `CarriedBlobs`. A server that agrees repeats it in each lease.
CARRY_BLOBS = "carry-blobs"
# If "true", the bot keeps a lease's outputs until a reply to its report lacks the lease. If that reply has the lease as
# ACTIVE, the bot uploads them and reports again.
KEEPS_RESULTS = "keeps-results"
VERSION = "version"  # This replaces `BotSession.version`, which BuildGrid reads as a number.
UPDATE_PERIOD = "update-period"  # The most seconds between a reply and the bot's next update.
WORK_LOCK = "work-lock"  # This names the bot's lock on its work folder, which no two running bots can share.
UNHEALTHY_REASON = "unhealthy-reason"  # This says why the bot's status is UNHEALTHY.
# A bot sends CURRENT_REVISION if it reads translated needs and gives stopped commands a grace period.
REVISION = "matchyard-revision"
CURRENT_REVISION = "2"
SANDBOX = "sandbox"  # An action that names no image runs in this: "none", "bwrap" or "rootfs".
SERVED_IMAGE = "served-image"  # One for each --image and --image-wrapper name, as spelled, whatever -w says.
PULLS_IMAGES = "pulls-images"  # One for each --pull-images value.
WARM = "warm"  # One for each thing that the bot keeps ready, as `common/needs/warm_keys.py` names it.
# With a device's handle after it, this names the device itself, whatever its handle and host. It is no property, so
# that devices of one kind stay alike.
HARDWARE_ID_OF = "hardware-id:"

# A bot sends these as properties of its devices.
OUT_OF_SERVICE = "out-of-service"  # This says why an attached device must not be leased.
NETWORK = "network"  # The host has NETWORK_FORBIDDEN here if actions may not use the network.
NETWORK_FORBIDDEN = "off"

# The server sends these in Lease.requirements.configs.
INSTANCE = "instance"
JOB_ID = "job-id"
ACTION_DIGEST = "action-digest"  # It is written HASH/SIZE.
SUBMITTED = "submitted"  # This is "true" for a job from SubmitJobs, which sees its job and bot ids.
# If "true", `Lease.requirements.properties` say how to run the command, in place of the action's platform.
NEEDS_RESOLVED = "needs-resolved"
STORE_BYTES = "store-bytes"  # The size of the whole store, for a bot that uploads to this server.
IMAGE_KEY = "image-key"  # The key under which this bot reported the image, if that was an alias.
# A job that has this may run in a persistent worker, but only in one that has served no other key. The key differs
# between instances and between users. A bot that keeps such a worker reports the key as WARM.
WORKER_KEY = "worker-key"
WORKER_PROTOCOL = "worker-protocol"  # The action's persistentWorkerProtocol, which may be empty.

# A bot sends these in the Lease.requirements.configs of a lease that has ended, however it did.
CPU_SECONDS = "cpu-seconds"
PEAK_MEMORY_BYTES = "peak-memory-bytes"
MEMORY_KILL = "memory-kill"  # This says who killed the command for its memory, as one of the next two.
KILLED_BY_BOT, KILLED_BY_KERNEL = "bot", "kernel"

# In the server's Lease.requirements.devices, `handle` is the job's label, and this property
# is the handle that the bot reported.
DEVICE_ID = "id"

# These are keys of gRPC metadata.
REQUEST_METADATA_HEADER = "build.bazel.remote.execution.v2.requestmetadata-bin"
USER_HEADER = "matchyard-user-bin"  # It is UTF-8, and the server believes it only while authentication is off.
REQUEST_ID_HEADER = "matchyard-request-id"  # An Execute that repeats this gets the operation of the first.
RESULT_HEADER = "matchyard-result-bin"  # A bot that uploads a result names its session and, after a space, its lease.
FIRST_TRY_HEADER = "matchyard-first-try"  # The request id has not been sent before, so it need not be looked up.
DETACHED_HEADER = "matchyard-detached"  # An Execute with this is not cancelled when nobody watches it.
