{{/* Settings that are read only at startup. They are environment variables, so a change replaces the pods. */}}
{{- define "dragoman.startupSettings" -}}
{{- $name := include "dragoman.fullname" . }}
{{- $host := include "dragoman.host" . }}
{{- $hosts := list $name (print $name "." .Release.Namespace) $host (print $host ".cluster.local") -}}
config: /etc/dragoman/config/server.toml
host: 0.0.0.0
port: 50051
health_port: 50052
http_port: 9464
http_hosts: {{ concat $hosts .Values.httpHosts | join "," | quote }}
device: {{ ternary "cuda" "cpu" .Values.gpu.enabled }}
linger_seconds: {{ .Values.shutdown.lingerSeconds }}
shutdown_seconds: {{ .Values.shutdown.drainSeconds }}
{{- /* Half of the volume. The language identifier and temporary files use some of the rest. */}}
max_cache_mib: {{ div (mul (regexFind "[0-9]+" .Values.scratchSize | atoi) (contains "G" .Values.scratchSize | ternary 1000 1)) 2 }}
{{- if .Values.zoo.volume }}
zoo: /zoo
{{- end }}
{{- if .Values.auth.allowUnauthenticated }}
allow_unauthenticated: true
{{- end }}
{{- if .Values.auth.allowPlaintextKeys }}
allow_plaintext_keys: true
{{- end }}
{{- if include "dragoman.keysSecretName" . }}
api_keys_file: /etc/dragoman/keys/api-keys
{{- end }}
{{- if include "dragoman.tlsSecretName" . }}
tls_cert: /etc/dragoman/tls/tls.crt
tls_key: /etc/dragoman/tls/tls.key
{{- end }}
{{- if .Values.tls.clientCaSecretName }}
tls_client_ca: /etc/dragoman/client-ca/ca.crt
{{- end }}
{{- range $setting, $value := .Values.settings }}
{{- if not (kindIs "invalid" $value) }}
{{ $setting }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}
