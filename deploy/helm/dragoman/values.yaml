image:
  # No image is published: build deploy/Dockerfile and push it to your registry.
  repository: dragoman
  # Default: the chart's appVersion, with the suffix "-gpu" if gpu.enabled.
  tag: ""
  # An image digest (sha256:...), which overrides the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

nameOverride: ""
fullnameOverride: ""

# Ignored if autoscaling.enabled.
replicas: 2

# The chart installs only with API keys, with mutual TLS, or with allowUnauthenticated.
auth:
  # API keys by caller name, such as `shop: {key: 16-or-more-characters, requestsPerSecond: 50}`.
  # One must be named "monitoring". Prometheus and `helm test` use it.
  keys: {}
  # An alternative to `keys`: a Secret with the server's key file as `api-keys`, and one of
  # the keys in that file as `monitoring`.
  existingSecret: ""
  allowUnauthenticated: false
  # Accept API keys without TLS, for a cluster whose service mesh encrypts the traffic.
  allowPlaintextKeys: false

tls:
  # A Secret with tls.crt, tls.key and ca.crt. The certificate must name FULLNAME.NAMESPACE.svc,
  # and FULLNAME-headless.NAMESPACE.svc for client-side load balancing. If it is empty and there
  # are API keys, the chart generates a CA and a certificate, in the Secret FULLNAME-tls.
  secretName: ""
  # For mutual TLS: a Secret with the CA certificate of the clients as ca.crt.
  clientCaSecretName: ""
  # For mutual TLS: a Secret with the client tls.crt and tls.key of Prometheus and `helm test`.
  monitoringSecretName: ""

# Running pods reload defaultModel, routes and experiments without a restart.
defaultModel: transformer
# The default model per language pair or task, such as `{en-fr: t5-small, summarize: t5-small}`.
# If several models support one and it has no route, a new pod rejects requests without a model.
routes: {}
experiments: {}

zoo:
  # A volume with a directory per bundle, such as `persistentVolumeClaim: {claimName: models}`.
  volume: {}

# Other server settings, named as in docs/server.md. A change replaces the pods.
settings:
  # Keep this 2 GiB under the memory limit, and lower if you add models.
  max_state_mib: 1024

# Host names that the HTTP port accepts, in addition to the Service's names.
httpHosts: []

shutdown:
  # How long a pod keeps serving while unready, so that its Services can remove it.
  lingerSeconds: 5
  # How long it then waits for in-flight requests to finish.
  drainSeconds: 20

# The timeout for a pod to load and warm up its models.
startupSeconds: 300

# The server runs a worker for each core of its CPU limit. With no limit, set settings.workers.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 3Gi}

gpu:
  enabled: false
  resource: nvidia.com/gpu
  runtimeClassName: ""

# The size of /tmp, half of which caches the compiled kernels and a compiled copy of each model.
scratchSize: 2Gi

service:
  type: ClusterIP
  grpcPort: 50051
  httpPort: 9464
  annotations: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # Target CPU usage, as a percentage of the CPU request. 0 disables this target.
  cpuUtilization: 70
  # Target mean of dragoman_queued_seconds. 0 disables it. It needs a custom metrics adapter.
  queuedSeconds: 0
  behavior: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Peers that may connect to gRPC and HTTP. Default: the pods in this namespace.
  clients:
    - podSelector: {}
  # Additional peers that may connect to HTTP, for /metrics.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # The server connects only to a trace collector. Adding any rule also allows DNS.
  egress: []

# serviceMonitor and prometheusRule require the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
# The rules and the dashboard cover every release, so enable them in only one.
prometheusRule:
  enabled: false
  labels: {}
dashboard:
  enabled: false
  # The labels that Grafana's dashboard sidecar selects.
  labels: {grafana_dashboard: "1"}

serviceAccount:
  create: true
  name: ""
  annotations: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

extraEnv: []
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Default: spread across nodes where possible.
topologySpreadConstraints: []
