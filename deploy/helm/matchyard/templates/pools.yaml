{{- range $poolName, $pool := include "matchyard.pools" . | fromYaml }}
{{- $name := printf "%s-bots-%s" $.Release.Name $poolName }}
{{- $labels := include "matchyard.labels" (list $ (print "bots-" $poolName)) }}
{{- $config := include "matchyard.botConfig" (list $ $pool) }}
{{- $sandboxed := ne $pool.sandbox "none" }}
{{- if not $.Values.tokens.identities.bots }}
{{- fail "tokens.identities.bots: the pools need this token" }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  bot.toml: {{ toJson $config }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $pool.autoscaling.enabled }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  # A bot has no port to probe. It exits if its sandbox or its token does not work, which holds up a rollout.
  minReadySeconds: 15
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
    spec:
      {{- include "matchyard.pod" (list $ $pool) | nindent 6 }}
      # The last minute is for uploads.
      terminationGracePeriodSeconds: {{ add $pool.stopTimeoutSeconds $pool.graceSeconds 60 }}
      {{- if $sandboxed }}
      hostUsers: false
      {{- end }}
      containers:
        - name: bot
          image: {{ quote $pool.image }}
          args:
            - bot
            - --config=/etc/matchyard/config/bot.toml
            - --id=$(POD_NAME)
            - --work-dir=/var/lib/matchyard/bot
            - --log-format=json
            {{- range $pool.extraArgs }}
            - {{ quote . }}
            {{- end }}
            - --sandbox={{ $pool.sandbox }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources: {{ toJson $pool.resources }}
          securityContext:
            {{- include "matchyard.containerSecurity" $ | nindent 12 }}
            {{- if $sandboxed }}
            # bubblewrap has to make namespaces and mount /proc.
            procMount: Unmasked
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/matchyard/config, readOnly: true}
            - {name: token, mountPath: /etc/matchyard/token, readOnly: true}
            {{- if $.Values.tls.caKey }}
            - {name: tls, mountPath: /etc/matchyard/tls, readOnly: true}
            {{- end }}
            - {name: work, mountPath: /var/lib/matchyard}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        # A bot gets neither the other tokens nor the server's key.
        - name: token
          secret:
            secretName: {{ quote $.Values.tokens.secret }}
            items: [{key: bots, path: bots}]
        {{- with $.Values.tls.caKey }}
        - name: tls
          secret:
            secretName: {{ quote $.Values.tls.secret }}
            items: [{key: {{ quote . }}, path: ca.crt}]
        {{- end }}
        - name: work
          emptyDir: {}
        - name: tmp
          emptyDir: {}
{{- end }}
