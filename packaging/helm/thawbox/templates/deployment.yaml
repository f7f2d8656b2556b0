{{- $repository := required "set image.repository to where you have pushed thawbox's image" .Values.image.repository -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "thawbox.metadata" . | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .Values.replicas) }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .Values.rollingUpdate }}
  selector:
    matchLabels:
      {{- include "thawbox.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "thawbox.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ list .Values.config .Values.storage | toJson | sha256sum | quote }}
    spec:
      serviceAccountName: {{ quote .Release.Name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      imagePullSecrets:
        {{- range .Values.image.pullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/arch" "amd64") .Values.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          # The pods that an upgrade is about to end do not count.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "thawbox.selector" . | nindent 14 }}
      containers:
        - name: server
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=0.0.0.0:7070
            - --config=/etc/thawbox/config/config.json
            {{- if .Values.keys.tenantsSecret }}
            - --keys=/etc/thawbox/tenants/keys
            {{- end }}
            {{- with .Values.ingress.domain }}
            - {{ printf "--domain=%s" . | quote }}
            {{- end }}
          env:
            - name: THAWBOX_API_KEY
              valueFrom:
                secretKeyRef: { name: {{ include "thawbox.keySecret" . }}, key: api-key }
            - name: THAWBOX_CLUSTER_KEY
              valueFrom:
                secretKeyRef: { name: {{ include "thawbox.keySecret" . }}, key: cluster-key }
            - { name: THAWBOX_POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            - { name: THAWBOX_POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
            - { name: THAWBOX_NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - { name: http, containerPort: 7070 }
            - { name: peers, containerPort: 7071 }
          # A new pod gets the cluster's templates before it listens.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 900
          # S3 is down for all pods or for none, and clients must still reach their sandboxes then.
          readinessProbe:
            httpGet: { path: "/readyz?exclude=store", port: http }
            periodSeconds: 2
            timeoutSeconds: 5
          # A restart can cost running sandboxes their work, so it waits for two minutes of silence.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 10
            failureThreshold: 12
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ merge (dict "limits" (deepCopy .Values.devices)) .Values.resources | toJson }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.devices }}
            allowPrivilegeEscalation: false
            seccompProfile: {{ toJson .Values.seccompProfile }}
            {{- else }}
            privileged: true
            {{- end }}
          volumeMounts:
            - { name: home, mountPath: /var/lib/thawbox }
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: temporary, mountPath: /tmp }
            - { name: config, mountPath: /etc/thawbox/config }
            {{- if .Values.keys.tenantsSecret }}
            - { name: tenants, mountPath: /etc/thawbox/tenants }
            {{- end }}
      volumes:
        - {{ merge (dict "name" "home") (.Values.homeVolume | default (dict "emptyDir" dict)) | toJson }}
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: {{ quote .Values.sharedMemory }} }
        - name: temporary
          emptyDir: {}
        - name: config
          configMap: { name: {{ quote .Release.Name }} }
        {{- with .Values.keys.tenantsSecret }}
        - name: tenants
          secret: { secretName: {{ quote . }}, defaultMode: 0400 }
        {{- end }}
