{{- define "matchyard.host" -}}
{{ .Release.Name }}-server.{{ .Release.Namespace }}.svc
{{- end }}

{{/* It takes a list of the root context and the component's name. */}}
{{- define "matchyard.labels" -}}
app.kubernetes.io/name: matchyard
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{/* The pools with their defaults filled in, as YAML. */}}
{{- define "matchyard.pools" -}}
{{- $pools := dict }}
{{- range $name, $given := .Values.pools }}
{{- $pool := mergeOverwrite (dict "image" $.Values.image) (deepCopy $.Values.poolDefaults) (deepCopy $given) }}
{{- if not $pool.sandbox }}
{{- fail (printf "pools.%s.sandbox: choose bwrap, rootfs or none" $name) }}
{{- end }}
{{- if gt (int $pool.autoscaling.min) (int $pool.autoscaling.max) }}
{{- fail (printf "pools.%s.autoscaling: min is above max" $name) }}
{{- end }}
{{- $_ := set $pool "properties" (mergeOverwrite (dict "pool" $name) $pool.properties) }}
{{- $_ := set $pools $name $pool }}
{{- end }}
{{- toYaml $pools }}
{{- end }}

{{/* The lines of a TOML table. JSON's texts and lists are valid TOML. */}}
{{- define "matchyard.tomlPairs" -}}
{{- range $key, $value := . }}
{{ toJson $key }} = {{ toJson $value }}
{{- end }}
{{- end }}

{{- define "matchyard.serverConfig" -}}
{{ .Values.server.config }}
{{- range $name, $identity := .Values.tokens.identities }}

[tokens.{{ toJson $name }}]
file = "../tokens/{{ $name }}"
{{- include "matchyard.tomlPairs" $identity }}
{{- end }}
{{- range $name, $pool := include "matchyard.pools" . | fromYaml }}
{{- if $pool.autoscaling.enabled }}

[on-demand.{{ $name }}]
instance = {{ toJson $pool.instance }}
slots = {{ int $pool.slots }}
sandbox = {{ ne $pool.sandbox "none" }}
min = {{ int $pool.autoscaling.min }}
max = {{ int $pool.autoscaling.max }}

[on-demand.{{ $name }}.properties]
{{- include "matchyard.tomlPairs" $pool.properties }}
{{- end }}
{{- end }}
{{- end }}

{{/* It takes a list of the root context and the pool. */}}
{{- define "matchyard.botConfig" -}}
{{- $root := first . }}
{{- $pool := last . -}}
remote = "grpcs://{{ include "matchyard.host" $root }}:50051"
auth-token = "../token/bots"
{{- if $root.Values.tls.caKey }}
server-cert = "../tls/ca.crt"
{{- end }}
parent = {{ toJson $pool.instance }}
slots = {{ int $pool.slots }}
max-storage = {{ toJson $pool.maxStorage }}
stop-timeout = "{{ int $pool.stopTimeoutSeconds }}s"
grace = "{{ int $pool.graceSeconds }}s"

[worker-property]
{{- include "matchyard.tomlPairs" $pool.properties }}
{{- end }}

{{/* What all pods share. It takes a list of the root context, and the values of the server or a pool. */}}
{{- define "matchyard.pod" -}}
automountServiceAccountToken: false
# Otherwise the Services would set variables that start with MATCHYARD_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson (first .).Values.imagePullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{- define "matchyard.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
