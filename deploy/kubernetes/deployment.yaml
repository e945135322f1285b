# Each pod runs one daemon with its own GPUs. Create the Secret gpuloom-keys first. See docs/cluster.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuloom
  labels:
    app.kubernetes.io/name: gpuloom
spec:
  # `replicas` is left out, because each apply would undo the autoscaler's choice.
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuloom
  strategy:
    type: RollingUpdate
    # An extra pod would wait forever in a cluster with no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 1800
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuloom
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/path: /metrics
        prometheus.io/port: "5000"
    spec:
      # This covers the preStop pause, limits.shutdown_timeout_s, and 20 s to stop the workers.
      terminationGracePeriodSeconds: 335
      # k3s gives a pod its GPUs only through this runtime class. GKE has none by that name.
      # runtimeClassName: nvidia
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true  # lets the pod's pause process reap orphans
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000  # the image's USER_ID
        runAsGroup: 1000
        fsGroup: 1000  # a Secret's files belong to root, so the keys are read through the group
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          # DoNotSchedule would count nodes without a GPU as empty, and so allow only one pod per GPU node.
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gpuloom
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: gpuloom
          # Built from the Dockerfile, whose own command serves /config/config.yml on port 5000.
          image: gpuloom:pypi
          ports:
            - {name: http, containerPort: 5000}
          env:
            - {name: GPULOOM_NETWORK_API_TOKENS_FILE, value: /keys/api_tokens.yml}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: gpuloom-hub, key: token, optional: true}
          resources:
            requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
            # No CPU limit: a throttled worker leaves its GPU idle.
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # /health is 200 as soon as the port is open, so no probe interrupts a long download or load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          # /ready is 200 once the start-up models are serving, and 503 while any model has failed.
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # /health is also 503 while the daemon restarts failed workers. This allows ten minutes for that.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            # SIGTERM closes the port, so delay it until no node routes new connections to this pod.
            preStop:
              exec: {command: [sleep, "15"]}
          # No subPath: the kubelet never updates a file that is mounted by itself.
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: state, mountPath: /var/lib/gpuloom}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: gpuloom-config}
        - name: keys
          secret: {secretName: gpuloom-keys, defaultMode: 0440}
        - name: models
          persistentVolumeClaim: {claimName: gpuloom-models, readOnly: true}
        # Compiled kernels and downloaded models. They survive a container restart, but not a new pod.
        - name: state
          emptyDir: {}
        # The default of 64 MB is too little for NCCL.
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: temporary
          emptyDir: {}
