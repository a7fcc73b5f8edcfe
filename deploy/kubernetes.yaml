# One broker with a volume of its own. Push the image that deploy/Dockerfile makes, name it below, and:
#   kubectl create secret generic keepwhile --from-literal=password=...
#   kubectl apply --filename deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: keepwhile
spec:
  selector:
    app.kubernetes.io/name: keepwhile
  ports:
    - {name: amqp, port: 5672}
    - {name: mqtt, port: 1883}
    - {name: stomp, port: 61613}
    - {name: http, port: 15672}
    - {name: zmq, port: 5570}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: keepwhile
spec:
  serviceName: keepwhile
  # Each further replica would be a separate broker. A cluster needs PostgreSQL: see docs/cluster.md.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: keepwhile
  template:
    metadata:
      labels:
        app.kubernetes.io/name: keepwhile
    spec:
      # The variables that describe the service would look like settings of the broker.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 100
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: broker
          image: keepwhile
          imagePullPolicy: IfNotPresent
          env:
            - {name: KEEPWHILE_DEFAULT_USER, value: admin}
            - name: KEEPWHILE_DEFAULT_PASSWORD
              valueFrom:
                secretKeyRef: {name: keepwhile, key: password}
            - {name: KEEPWHILE_MEMORY_ALARM_BYTES, value: 700MiB}
            - {name: KEEPWHILE_LOG_FORMAT, value: json}
          ports:
            - {name: amqp, containerPort: 5672}
            - {name: mqtt, containerPort: 1883}
            - {name: stomp, containerPort: 61613}
            - {name: http, containerPort: 15672}
            - {name: zmq, containerPort: 5570}
          # The first start after an upgrade may migrate the data.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/keepwhile}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
