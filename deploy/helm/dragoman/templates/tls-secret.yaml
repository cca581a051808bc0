{{- $secretName := include "dragoman.tlsSecretName" . }}
{{- if and $secretName (not .Values.tls.secretName) }}
{{- /* An upgrade keeps the existing certificate, whose CA the clients trust. */}}
{{- $data := lookup "v1" "Secret" .Release.Namespace $secretName | dig "data" dict }}
{{- if not $data }}
{{- $hosts := concat (list "localhost") .Values.httpHosts }}
{{- range $suffix := list "" "-headless" }}
{{- $service := print (include "dragoman.fullname" $) $suffix }}
{{- $qualified := print $service "." $.Release.Namespace }}
{{- $hosts = concat $hosts (list $service $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local")) }}
{{- end }}
{{- $validDays := 3650 }}
{{- $authority := genCA (print (include "dragoman.fullname" .) " CA") $validDays }}
{{- $certificate := genSignedCert (include "dragoman.fullname" .) (list "127.0.0.1") $hosts $validDays $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end -}}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "dragoman.metadata" (list . "-tls" dict) | nindent 2 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
