{{/* Validates combinations of values, for which the schema cannot give clear messages. */}}
{{- define "dragoman.validateValues" -}}
{{- $auth := .Values.auth }}
{{- $tls := .Values.tls }}
{{- $autoscaling := .Values.autoscaling }}
{{- $policy := .Values.networkPolicy }}
{{- if not (or $auth.keys $auth.existingSecret $tls.clientCaSecretName $auth.allowUnauthenticated) }}
{{- fail "Set auth.keys, auth.existingSecret or tls.clientCaSecretName, or waive authentication with auth.allowUnauthenticated=true" }}
{{- end }}
{{- if and $auth.keys $auth.existingSecret }}
{{- fail "Set auth.keys or auth.existingSecret, not both" }}
{{- end }}
{{- if and $auth.keys (not $auth.keys.monitoring) }}
{{- fail "Add auth.keys.monitoring, the key that Prometheus and `helm test` send" }}
{{- end }}
{{- if and .Values.settings.rate_limit (not (or $auth.keys $auth.existingSecret)) }}
{{- fail "settings.rate_limit applies per API key, so it needs auth.keys or auth.existingSecret" }}
{{- end }}
{{- if and $tls.clientCaSecretName (not (and $tls.secretName $tls.monitoringSecretName)) }}
{{- fail "Mutual TLS also needs tls.secretName and tls.monitoringSecretName" }}
{{- end }}
{{- if and $autoscaling.enabled (not (or $autoscaling.cpuUtilization $autoscaling.queuedSeconds)) }}
{{- fail "Autoscaling needs autoscaling.cpuUtilization or autoscaling.queuedSeconds" }}
{{- end }}
{{- if and .Values.settings.otlp_endpoint $policy.enabled (not $policy.egress) }}
{{- fail "Traces cannot leave the pod: allow the collector in networkPolicy.egress" }}
{{- end }}
{{- end }}
