{{- if .Values.serviceMonitor.enabled }}
{{- $tlsSecretName := include "dragoman.tlsSecretName" . }}
{{- $tls := .Values.tls -}}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "dragoman.metadata" (list . "" .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "dragoman.selectorLabels" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: {{ if $tlsSecretName }}https{{ else }}http{{ end }}
      {{- with include "dragoman.keysSecretName" . }}
      authorization:
        type: Bearer
        credentials: {name: {{ quote . }}, key: monitoring}
      {{- end }}
      {{- if $tlsSecretName }}
      tlsConfig:
        # Pods are scraped by IP address, which is not in the certificate.
        serverName: {{ include "dragoman.host" . }}
        ca:
          secret: {name: {{ quote $tlsSecretName }}, key: ca.crt}
        {{- with $tls.monitoringSecretName }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
      {{- end }}
{{- end }}
