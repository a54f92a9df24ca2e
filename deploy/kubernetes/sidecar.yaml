# The relay as a native sidecar (Kubernetes 1.29 or later): it starts before the service and stops
# after it. It has no readiness or startup probe, so that it cannot keep the pod out of service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop, outbox-relay: shop }
    spec:
      # The service's own time to stop, and then the relay's 11 seconds.
      terminationGracePeriodSeconds: 45
      containers:
        - name: shop
          image: shop:1.0.0
      initContainers:
        - name: outbox-relay
          image: outbox-relay:0.1.0
          restartPolicy: Always
          args: [run, --wait-for-schema]
          envFrom:
            - secretRef: { name: outbox-relay } # DATABASE_URL and AMQP_URL
          ports:
            - { name: outbox-http, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: 9464 }
            timeoutSeconds: 3
          resources: # see docs/performance.md
            requests: { cpu: 20m, memory: 32Mi }
            limits: { memory: 384Mi }
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
