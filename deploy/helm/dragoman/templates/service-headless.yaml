# This Service resolves to every ready pod, so that a gRPC client can load-balance each call.
apiVersion: v1
kind: Service
metadata:
  {{- include "dragoman.metadata" (list . "-headless" (dict "app.kubernetes.io/component" "discovery")) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "dragoman.selectorLabels" . | nindent 4 }}
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secretName }}tls{{ else }}grpc{{ end }}
