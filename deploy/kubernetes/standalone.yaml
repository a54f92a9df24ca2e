# Made from deploy/helm by scripts/manifests.
# The relay on its own. With one outbox, one replica publishes and the others stand by.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outbox-relay
spec:
  replicas: 2
  selector:
    matchLabels: { app: "outbox-relay" }
  template:
    metadata:
      labels: { app: "outbox-relay", outbox-relay: "shop" }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: outbox-relay
          args: [run, --wait-for-schema]
          envFrom:
            - secretRef: { name: "outbox-relay" } # DATABASE_URL and AMQP_URL
          ports:
            - { name: outbox-http, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: 9464 }
            timeoutSeconds: 3
          readinessProbe:
            httpGet: { path: /readyz, port: 9464 }
          resources: # see docs/performance.md
            limits:
              memory: 384Mi
            requests:
              cpu: 20m
              memory: 32Mi
          image: outbox-relay:0.1.0
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
