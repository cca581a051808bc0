{{- define "dragoman.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Truncated to leave 10 characters for the longest suffix, "-dashboard". */}}
{{- define "dragoman.fullname" -}}
{{- $name := include "dragoman.name" . }}
{{- $defaultName := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $defaultName | trunc 53 | trimSuffix "-" }}
{{- end }}

{{- define "dragoman.host" -}}
{{ include "dragoman.fullname" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "dragoman.releaseLabels" -}}
app.kubernetes.io/name: {{ include "dragoman.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dragoman.selectorLabels" -}}
{{ include "dragoman.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "dragoman.labels" -}}
{{ include "dragoman.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes a list: the root context, a name suffix, and additional labels. */}}
{{- define "dragoman.metadata" -}}
{{- $root := index . 0 -}}
name: {{ include "dragoman.fullname" $root }}{{ index . 1 }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "dragoman.labels" $root | fromYaml) (index . 2) | toYaml | nindent 2 }}
{{- end }}

{{- define "dragoman.image" -}}
{{- $image := .Values.image }}
{{- if $image.digest }}
{{- $image.repository }}@{{ $image.digest }}
{{- else }}
{{- $image.repository }}:{{ $image.tag | default (print .Chart.AppVersion (ternary "-gpu" "" .Values.gpu.enabled)) }}
{{- end }}
{{- end }}

{{- define "dragoman.serviceAccountName" -}}
{{- $account := .Values.serviceAccount }}
{{- $account.name | default (ternary (include "dragoman.fullname" .) "default" $account.create) }}
{{- end }}

{{/* The name of the Secret with the API keys. Empty if there is none. */}}
{{- define "dragoman.keysSecretName" -}}
{{- if .Values.auth.keys }}{{ include "dragoman.fullname" . }}-keys{{ else }}{{ .Values.auth.existingSecret }}{{ end }}
{{- end }}

{{/* The name of the Secret with the server's certificate. Empty if there is no TLS. */}}
{{- define "dragoman.tlsSecretName" -}}
{{- if .Values.tls.secretName }}
{{- .Values.tls.secretName }}
{{- else if and (include "dragoman.keysSecretName" .) (not .Values.auth.allowPlaintextKeys) }}
{{- include "dragoman.fullname" . }}-tls
{{- end }}
{{- end }}

{{/* The pod spec fields that the server and the `helm test` pod share. */}}
{{- define "dragoman.commonPodSpec" -}}
serviceAccountName: {{ include "dragoman.serviceAccountName" . }}
automountServiceAccountToken: false
# A Service called "dragoman" would otherwise set DRAGOMAN_PORT to a URL.
enableServiceLinks: false
securityContext: {{ toJson .Values.podSecurityContext }}
{{- range $field := list "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}
