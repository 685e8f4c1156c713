# This serves a small model on a CPU. docs/deployment.md says what to change for yours.
#
#   kubectl create secret generic intarsia --from-literal=api-key=YOUR_KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: intarsia-cache
spec:
  # It holds the compile cache and the downloaded weights. Pods on several nodes need ReadWriteMany.
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: intarsia
spec:
  replicas: 1
  # A new pod on another node could not mount the volume while the old one has it. With ReadWriteMany, remove this.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: intarsia
  template:
    metadata:
      labels:
        app: intarsia
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # This covers the wait before SIGTERM, and then --shutdown-timeout.
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: intarsia
          # Push the image of the Dockerfile to your registry, and name it here.
          image: intarsia:latest
          imagePullPolicy: IfNotPresent
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --kv-cache-memory-bytes=1Gi
            - --shutdown-timeout=120
            - --log-format=json
            - --public-metrics
            - --disable-access-log-for-endpoints=/health,/metrics
          env:
            - name: INTARSIA_API_KEY
              valueFrom:
                secretKeyRef:
                  name: intarsia
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            limits:
              cpu: "4"
              memory: 8Gi
          # The port opens once the model is downloaded and compiled. This allows 30 minutes for that.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # SIGTERM closes the port at once, so let the Service stop sending requests first.
            preStop:
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: cache
              mountPath: /cache
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: intarsia-cache
---
apiVersion: v1
kind: Service
metadata:
  name: intarsia
spec:
  selector:
    app: intarsia
  ports:
    - name: http
      port: 8000
      targetPort: http
