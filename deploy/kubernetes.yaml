# kubectl create secret generic omni-duplex --from-literal=api-key=KEY
# kubectl apply -f deploy/kubernetes.yaml
# One pod to a card, without Ray. Not run on a cluster: see docs/scaling.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: omni-duplex
  annotations:
    omni-duplex/version: "1"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # needs no spare card
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: omni-duplex}
  template:
    metadata:
      labels: {app: omni-duplex}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 40 # the pause below, drain_timeout_s, and 10 s more
      containers:
        - name: server
          image: omni-duplex:cuda # docker/Dockerfile.cuda, pushed to your registry
          args: [--deploy-config, /etc/omni-duplex/cuda.yaml]
          env:
            - name: OMNI_DUPLEX_API_KEY
              valueFrom:
                secretKeyRef: {name: omni-duplex, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 4, memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /root/.cache}
          startupProbe: # half an hour to download, load and warm up
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # a dead engine answers 503
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # lets the Service stop sending before the server stops admitting
              exec: {command: [sleep, "5"]}
      volumes:
        - name: models
          emptyDir: {} # a shared volume saves each new pod the download
---
apiVersion: v1
kind: Service
metadata:
  name: omni-duplex
  annotations:
    omni-duplex/version: "1"
spec:
  selector: {app: omni-duplex}
  ports:
    - {name: http, port: 8000, targetPort: http}
