"""The names that our server and our bot agree on within the Bots API.

Each is optional: a bot that uses none of them gets one lease at a time, for SHA-256 actions.
"""

from ..common.needs.run_settings import wants_network as wants_network  # Released under this name.

# Worker.configs, from the bot.
CAPACITY = "capacity"  # How many leases it runs at once.
DIGEST_FUNCTION = "digest-function"  # Repeated; lower case, as in "blake3". Also in each lease.
HOLD_WHILE_BUSY = "hold-while-busy"  # "true": its updates may be held open while it has leases.
CARRY_BLOBS = "carry-blobs"  # "true": its leases may hold `CarriedBlobs`. Also in each lease, if the server agrees.
VERSION = "version"  # In place of `BotSession.version`, which BuildGrid reads as a number.
UPDATE_PERIOD = "update-period"  # The most seconds between a reply and its next update.
WORK_LOCK = "work-lock"  # Names its lock on its work folder, which no two running bots can share.
UNHEALTHY_REASON = "unhealthy-reason"  # Why its status is UNHEALTHY.
REVISION = "matchyard-revision"  # CURRENT_REVISION if it reads translated needs and stops commands with a grace.
CURRENT_REVISION = "2"
SANDBOX = "sandbox"  # What an action that names no image runs in: "none", "bwrap" or "rootfs".

# Device properties, from the bot.
OUT_OF_SERVICE = "out-of-service"  # On an attached device: why it must not be leased.
NETWORK = "network"  # On the host: NETWORK_FORBIDDEN if actions may not have the network.
NETWORK_FORBIDDEN = "off"

# Lease.requirements.configs, from the server.
INSTANCE = "instance"
JOB_ID = "job-id"
ACTION_DIGEST = "action-digest"  # HASH/SIZE
SUBMITTED = "submitted"  # "true" for a job from SubmitJobs, which sees its job and bot ids.
# "true": `Lease.requirements.properties` say how to run the command, in place of the action's platform.
NEEDS_RESOLVED = "needs-resolved"
IMAGE_KEY = "image-key"  # The key under which this bot reported the image, if that was an alias.

# Lease.requirements.devices, from the server: `handle` is the job's label, and this property
# is the handle that the bot reported.
DEVICE_ID = "id"

# gRPC metadata.
REQUEST_METADATA_HEADER = "build.bazel.remote.execution.v2.requestmetadata-bin"
USER_HEADER = "matchyard-user-bin"  # UTF-8. Believed only while authentication is off.
DETACHED_HEADER = "matchyard-detached"  # On Execute: do not cancel it for want of a watcher.
