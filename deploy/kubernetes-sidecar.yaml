# `protoguard serve` beside a gRPC server, for Kubernetes 1.30 or later. Put in your two images, and first run:
#
#   kubectl create configmap shop-rules --from-file=rules.binpb
#   kubectl create secret generic shop-redis --from-literal=url=redis://redis:6379
#
# The proxy reads the rules as it starts, so restart the pods after you change them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
    spec:
      # The proxy's --stop-delay and --stop-timeout, and time to finish its writes.
      terminationGracePeriodSeconds: 45
      containers:
        - name: server
          image: shop
          # On loopback, so that no caller can go around the proxy.
          command: [node, server.js, "127.0.0.1:50051"]
          lifecycle:
            preStop:
              sleep: { seconds: 25 } # outlive the proxy's open calls
        - name: protoguard
          image: protoguard
          args:
            - serve
            - --image=/rules/rules.binpb
            - --namespace=shop
            - --listen=:8080
            - --upstream=127.0.0.1:50051
            - --identify=upstream
            - --metrics-listen=:9090
            - --stop-delay=5s
            - --stop-timeout=20s
          env:
            - name: PROTOGUARD_REDIS
              valueFrom:
                secretKeyRef: { name: shop-redis, key: url }
          ports:
            - { name: grpc, containerPort: 8080 }
            - { name: metrics, containerPort: 9090 }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: metrics }
          resources:
            requests: { cpu: 250m, memory: 128Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: rules, mountPath: /rules, readOnly: true }
      volumes:
        - name: rules
          configMap: { name: shop-rules }
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: { app: shop }
  ports:
    - { name: grpc, port: 8080, targetPort: grpc, appProtocol: kubernetes.io/h2c }
