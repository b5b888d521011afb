# Push the image to your registry and set `image` below. Then run:
#   kubectl create secret generic trunkline --from-literal=TRUNKLINE_API_KEY=... --from-literal=TRUNKLINE_ADMIN_KEY=...
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: trunkline
spec:
  serviceName: trunkline
  # Stored responses and quotas are local to the pod. For more GPUs, raise TRUNKLINE_TENSOR_PARALLEL_SIZE, or set
  # TRUNKLINE_REPLICAS in an image built with EXTRAS=replicas. The GPU limit must be the product of the two.
  replicas: 1
  selector:
    matchLabels: {app: trunkline}
  template:
    metadata:
      labels: {app: trunkline}
    spec:
      # Otherwise the Service below would set TRUNKLINE_PORT to its own address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 50
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trunkline
          image: registry.example.com/trunkline:0.1.0
          envFrom:
            - secretRef: {name: trunkline}
          env:
            - {name: TRUNKLINE_MODEL, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: TRUNKLINE_TENSOR_PARALLEL_SIZE, value: "1"}
            - {name: TRUNKLINE_CACHE_DIR, value: /home/trunkline/.cache/kv}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          # The server restarts its own engine, so this probe allows five minutes for a restart.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            failureThreshold: 20
          volumeMounts:
            - {name: cache, mountPath: /home/trunkline/.cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # NCCL uses /dev/shm, for which the default of 64 MiB is too small.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: trunkline
spec:
  selector: {app: trunkline}
  ports:
    - {name: http, port: 8000, targetPort: http}
