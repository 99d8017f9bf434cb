{{- $server := .Values.server }}
{{- $name := printf "%s-server" .Release.Name }}
{{- $labels := include "matchyard.labels" (list . "server") }}
{{- $config := include "matchyard.serverConfig" . }}
{{- $shared := $server.postgres.secret }}
{{- if ne (empty $shared) (empty $server.s3.url) }}
{{- fail "server.postgres.secret and server.s3.url go together" }}
{{- end }}
{{- if and (gt (int $server.replicas) 1) (not $shared) }}
{{- fail "server.replicas: more than one needs server.postgres.secret and server.s3.url" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  server.toml: {{ toJson $config }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $server.service.annotations }}
spec:
  type: {{ $server.service.type }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: https, port: 8980, targetPort: https}
---
{{- if $shared }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
{{- else }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $server.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $server.volume.size }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int $server.replicas }}
  {{- if $shared }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  {{- else }}
  # Only one server can use the data folder.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "matchyard.pod" (list . $server) | nindent 6 }}
      {{- with $server.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      {{- if $shared }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $labels | nindent 14 }}
      {{- end }}
      containers:
        - name: server
          image: {{ required "image: name the image that you built from deploy/Containerfile" .Values.image | quote }}
          args:
            - server
            - --config=/etc/matchyard/config/server.toml
            - --data-dir=/var/lib/matchyard/server
            - --listen=0.0.0.0:50051
            - --http=0.0.0.0:8980
            - {{ print "--public-url=" ($server.publicUrl | default (printf "https://%s:8980" (include "matchyard.host" .))) | quote }}
            - {{ print "--max-storage=" $server.maxStorage | quote }}
            - --auth
            - --tls-cert=/etc/matchyard/tls/tls.crt
            - --tls-key=/etc/matchyard/tls/tls.key
            - --log-format=json
            {{- if $shared }}
            - {{ print "--blobs=" $server.s3.url | quote }}
            - --peer-listen=0.0.0.0:50052
            - --advertise=$(POD_IP)
            {{- end }}
            {{- range $server.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if $shared }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: MATCHYARD_STORE
              valueFrom: {secretKeyRef: {name: {{ quote $shared }}, key: url}}
          {{- with $server.s3.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          # The Service needs a moment to stop sending callers here.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8980}
            {{- if $shared }}
            - {name: peer, containerPort: 50052}
            {{- end }}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
          # /healthz also fails while the database is away, which a restart would not mend.
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /static/icon.svg}
            timeoutSeconds: 10
            failureThreshold: 6
          # A start may have to upgrade the stored format.
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /static/icon.svg}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          resources: {{ toJson $server.resources }}
          securityContext: {{- include "matchyard.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/matchyard/config, readOnly: true}
            - {name: tls, mountPath: /etc/matchyard/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/matchyard/tokens, readOnly: true}
            - {name: data, mountPath: /var/lib/matchyard}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: tls
          secret:
            secretName: {{ required "tls.secret: name a Secret with tls.crt and tls.key" .Values.tls.secret | quote }}
        - name: tokens
          secret:
            secretName: {{ required "tokens.secret: name a Secret with the tokens" .Values.tokens.secret | quote }}
        - name: data
          {{- if $shared }}
          emptyDir: {}
          {{- else }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- end }}
        - name: tmp
          emptyDir: {}
