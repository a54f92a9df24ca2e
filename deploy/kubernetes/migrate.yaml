# Made from deploy/helm by scripts/manifests.
# Run this with each new version, as a role that may create the schema.
apiVersion: batch/v1
kind: Job
metadata:
  name: outbox-migrate
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: migrate
          args: ["migrate"]
          envFrom:
            - secretRef: { name: "outbox-migrate" } # DATABASE_URL
          resources:
            requests: { cpu: 20m, memory: 16Mi }
            limits: { memory: 128Mi }
          image: outbox-relay:0.1.0
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
