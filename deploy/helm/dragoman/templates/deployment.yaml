{{- include "dragoman.validateValues" . }}
{{- $secrets := dict "keys" (include "dragoman.keysSecretName" .) "tls" (include "dragoman.tlsSecretName" .) "client-ca" .Values.tls.clientCaSecretName }}
{{- $resources := deepCopy .Values.resources }}
{{- if .Values.gpu.enabled }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource 1)) }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "dragoman.metadata" (list . "" dict) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  # Lets Services and clients discover a new pod before an old one is terminated.
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  selector:
    matchLabels:
      {{- include "dragoman.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "dragoman.selectorLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "dragoman.commonPodSpec" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.shutdown.lingerSeconds .Values.shutdown.drainSeconds 5 }}
      {{- if and .Values.gpu.enabled .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ .Values.gpu.runtimeClassName }}
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "dragoman.selectorLabels" . | nindent 14 }}
        {{- end }}
      containers:
        - name: dragoman
          image: {{ include "dragoman.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve]
          env:
            {{- range $setting, $value := include "dragoman.startupSettings" . | fromYaml }}
            - name: DRAGOMAN_{{ upper $setting }}
              {{- /* Without toJson, a large number would be rendered as 5e+07. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: health, containerPort: 50052}
            - {name: http, containerPort: 9464}
          # The kubelet's gRPC probes support neither TLS nor API keys, so they use a separate port.
          startupProbe:
            grpc: {port: 50052}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 }}
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50052, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          securityContext: {{ toJson .Values.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          # Whole directories are mounted, because the kubelet never updates a subPath mount.
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: config, mountPath: /etc/dragoman/config, readOnly: true}
            {{- range $volume, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $volume }}, mountPath: /etc/dragoman/{{ $volume }}, readOnly: true}
            {{- end }}
            {{- end }}
            {{- if .Values.zoo.volume }}
            - {name: zoo, mountPath: /zoo, readOnly: true}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: {{ .Values.scratchSize }}}
        - name: config
          configMap: {name: {{ include "dragoman.fullname" . }}}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $volume }}
          secret:
            secretName: {{ quote $secret }}
            {{- if eq $volume "client-ca" }}
            # Only ca.crt is mounted, because the Secret may also contain the CA's private key.
            items: [{key: ca.crt, path: ca.crt}]
            {{- end }}
        {{- end }}
        {{- end }}
        {{- with .Values.zoo.volume }}
        - name: zoo
          {{- toYaml . | nindent 10 }}
        {{- end }}
