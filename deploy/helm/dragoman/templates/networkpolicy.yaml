{{- with .Values.networkPolicy }}
{{- if .enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "dragoman.metadata" (list $ "" dict) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "dragoman.selectorLabels" $ | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # Probes need no rule: a pod's own node can always reach it.
  ingress:
    - ports: [{port: grpc}, {port: http}]
      # This list is never empty, because an empty list allows all peers.
      from:
        - podSelector:
            matchLabels:
              {{- include "dragoman.releaseLabels" $ | nindent 14 }}
              app.kubernetes.io/component: test
        {{- with .clients }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with .monitoring }}
    - ports: [{port: http}]
      from: {{ toJson . }}
    {{- end }}
  {{- with .egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
