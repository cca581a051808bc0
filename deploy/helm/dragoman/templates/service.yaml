apiVersion: v1
kind: Service
metadata:
  {{- include "dragoman.metadata" (list . "" (dict "app.kubernetes.io/component" "server")) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "dragoman.selectorLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secretName }}tls{{ else }}grpc{{ end }}
    - name: http
      port: {{ .Values.service.httpPort }}
      targetPort: http
      appProtocol: {{ if .Values.tls.secretName }}https{{ else }}http{{ end }}
