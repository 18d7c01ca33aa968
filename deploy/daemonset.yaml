# On each TPU node: the daemon, and the DRA driver that hands its chips to pods. Apply deploy/dra.yaml too.
# Set the three images to one built from deploy/Dockerfile.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tpud
  namespace: kube-system
  labels: {app.kubernetes.io/name: tpud}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tpud}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tpud}
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: cloud.google.com/gke-tpu-accelerator, operator: Exists}
      tolerations:
        - {key: google.com/tpu, operator: Exists}
      priorityClassName: system-node-critical
      serviceAccountName: tpud-dra
      # Only the driver gets the token, below.
      automountServiceAccountToken: false
      # To see who holds a chip, and when a job has exited.
      hostPID: true
      # libtpu talks to the node's own services, and a gang's hosts know each other by the node's address.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      initContainers:
        # A root pod may mount the socket, so nobody is an admin there. The driver has this credential, which never
        # leaves the pod.
        - name: credentials
          image: tpud:0.2.0
          args: [credentials, /credentials, "--user=tpud-dra:admin"]
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: credentials, mountPath: /credentials}
      containers:
        - name: tpud
          image: tpud:0.2.0
          # The kubelet's gRPC probes come to the pod's address without TLS, so they get a port that has only health.
          args:
            - serve
            - --sysroot=/host
            - --no-socket-admins
            - --credentials=/credentials
            - --health-listen=0.0.0.0:8462
            - --metrics-listen=0.0.0.0:8461
            - --log-format=json
          env:
            - {name: NODE_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - {name: VBAR_CONTROL_SERVICE_URL, value: "$(NODE_IP):8353"}
          ports:
            - {name: metrics, containerPort: 8461}
          startupProbe:
            grpc: {port: 8462}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            grpc: {port: 8462}
          livenessProbe:
            grpc: {port: 8462}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            # Asking for google.com/tpu would take the chips from the jobs, and there is no other way to open them.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: tpu-env, mountPath: /host/etc/tpu, readOnly: true}
            - {name: dev, mountPath: /host/dev}
            - {name: run, mountPath: /run/tpud}
            - {name: state, mountPath: /var/lib/tpud}
            - {name: tmp, mountPath: /tmp}
            - {name: credentials, mountPath: /credentials, readOnly: true}
        - name: dra
          image: tpud:0.2.0
          command: [tpud-dra]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: TPUD_IDENTITY, value: /identity}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext: *unprivileged
          volumeMounts:
            - {name: credentials, mountPath: /identity, subPath: users/tpud-dra, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            - {name: plugin, mountPath: /var/lib/kubelet/plugins/tpud.local}
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: cdi, mountPath: /var/run/cdi}
      volumes:
        - {name: credentials, emptyDir: {medium: Memory}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
        - {name: plugin, hostPath: {path: /var/lib/kubelet/plugins/tpud.local, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: tpu-env, hostPath: {path: /etc/tpu, type: DirectoryOrCreate}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: run, hostPath: {path: /run/tpud, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/tpud, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
