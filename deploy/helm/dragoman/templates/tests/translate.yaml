{{- $keys := include "dragoman.keysSecretName" . }}
{{- $tlsSecretName := include "dragoman.tlsSecretName" . }}
{{- $tls := .Values.tls -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "dragoman.metadata" (list . "-test" (dict "app.kubernetes.io/component" "test")) | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "dragoman.commonPodSpec" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: translate
      image: {{ include "dragoman.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - translate
        - A dog runs.
        - --server={{ include "dragoman.host" . }}:{{ .Values.service.grpcPort }}
        {{- if $keys }}
        - --api-key-file=/etc/dragoman/keys/monitoring
        {{- end }}
        {{- if $tlsSecretName }}
        - --tls-ca=/etc/dragoman/tls/ca.crt
        {{- end }}
        {{- if $tls.monitoringSecretName }}
        - --tls-client-cert=/etc/dragoman/client/tls.crt
        - --tls-client-key=/etc/dragoman/client/tls.key
        {{- end }}
      {{- if .Values.auth.allowPlaintextKeys }}
      env: [{name: DRAGOMAN_ALLOW_PLAINTEXT_KEYS, value: "true"}]
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {cpu: 1, memory: 512Mi}
      securityContext: {{ toJson .Values.securityContext }}
      volumeMounts:
        - {name: scratch, mountPath: /tmp}
        {{- if $keys }}
        - {name: keys, mountPath: /etc/dragoman/keys, readOnly: true}
        {{- end }}
        {{- if $tlsSecretName }}
        - {name: tls, mountPath: /etc/dragoman/tls, readOnly: true}
        {{- end }}
        {{- if $tls.monitoringSecretName }}
        - {name: client, mountPath: /etc/dragoman/client, readOnly: true}
        {{- end }}
  volumes:
    - name: scratch
      emptyDir: {}
    {{- with $keys }}
    - name: keys
      secret: {secretName: {{ quote . }}, items: [{key: monitoring, path: monitoring}]}
    {{- end }}
    {{- with $tlsSecretName }}
    - name: tls
      secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
    {{- end }}
    {{- with $tls.monitoringSecretName }}
    - name: client
      secret: {secretName: {{ quote . }}}
    {{- end }}
