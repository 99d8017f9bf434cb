{{- range $poolName, $pool := include "matchyard.pools" . | fromYaml }}
{{- if $pool.autoscaling.enabled }}
{{- $name := printf "%s-bots-%s" $.Release.Name $poolName }}
{{- $labels := include "matchyard.labels" (list $ (print "bots-" $poolName)) }}
{{- if not $.Values.tokens.identities.metrics }}
{{- fail "tokens.identities.metrics: KEDA needs this token" }}
{{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  secretTargetRef:
    - {parameter: token, name: {{ quote $.Values.tokens.secret }}, key: metrics}
    {{- with $.Values.tls.caKey }}
    - {parameter: ca, name: {{ quote $.Values.tls.secret }}, key: {{ quote . }}}
    {{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ int $pool.autoscaling.min }}
  maxReplicaCount: {{ int $pool.autoscaling.max }}
  pollingInterval: 10
  cooldownPeriod: {{ int $pool.autoscaling.idleSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Kubernetes allows an hour at most.
        scaleDown: {stabilizationWindowSeconds: {{ min $pool.autoscaling.idleSeconds 3600 }}}
  triggers:
    - type: metrics-api
      authenticationRef: {name: {{ $name }}}
      metadata:
        url: https://{{ include "matchyard.host" $ }}:8980/autoscaling/{{ $poolName }}
        valueLocation: wanted
        targetValue: "1"
        authMode: bearer
{{- end }}
{{- end }}
