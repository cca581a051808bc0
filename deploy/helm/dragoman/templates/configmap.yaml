apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "dragoman.metadata" (list . "" dict) | nindent 2 }}
data:
  # The server reloads all of these settings, so the pods need no checksum annotation.
  server.toml: |
    {{- dict "default_model" .Values.defaultModel "routes" .Values.routes "experiments" .Values.experiments | toToml | nindent 4 }}
