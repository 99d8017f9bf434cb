# docs/containers.md has a complete example.

# Required: the image that you built from deploy/Containerfile, with its tag.
image: ""
imagePullSecrets: []

tls:
  # Required: a Secret with tls.crt and tls.key. The certificate has to name RELEASE-server.NAMESPACE.svc.
  secret: ""
  # The key of that Secret with the authority that bots and KEDA trust. Leave it empty for a public authority.
  caKey: ca.crt

tokens:
  # Required: a Secret with a token under each name below.
  secret: ""
  # The pools use `bots`, and KEDA uses `metrics`. An identity may also have a list of `instances`.
  identities:
    bots: {role: bot}
    metrics: {role: viewer}
    admin: {role: operator}

server:
  # More than one needs `postgres` and `s3`.
  replicas: 1
  postgres:
    # A Secret whose key `url` holds postgresql://…
    secret: ""
  s3:
    # s3://BUCKET/PREFIX
    url: ""
    # A Secret of variables, such as AWS_ACCESS_KEY_ID. Leave it empty if the service account gives access.
    secret: ""
  # Without `postgres`, all data is on this volume. It is kept when the release is uninstalled.
  volume:
    size: 100Gi
    storageClass: ""
  # Leave room on the volume for the jobs, the action cache and the builds.
  maxStorage: 70GiB
  # The dashboard as users reach it. By default, this is the Service.
  publicUrl: ""
  # The text of the configuration file. The chart adds [tokens], and [on-demand] for each pool that scales.
  config: ""
  service:
    type: ClusterIP
    annotations: {}
  serviceAccountName: ""
  extraArgs: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# Each pool is a Deployment of bots with the property pool=NAME. It has to name its `sandbox`: bwrap, rootfs or none.
# It may also set `image`, and anything in `poolDefaults`.
pools: {}

poolDefaults:
  replicas: 1
  slots: 2
  # Each value is text, or a list of texts.
  properties:
    os: linux
  # The one instance to serve. By default, a pool serves all.
  instance: ""
  # The bot's cache, in an emptyDir.
  maxStorage: 20GiB
  # A pod that is told to stop lets its jobs run this long. Set it above your longest job.
  stopTimeoutSeconds: 3600
  # The time between SIGTERM and SIGKILL for a job that is then still running.
  graceSeconds: 10
  # This needs KEDA in the cluster, and takes the place of `replicas`.
  autoscaling:
    enabled: false
    min: 0
    max: 10
    idleSeconds: 300
  extraArgs: []
  resources:
    requests: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  tolerations: []
