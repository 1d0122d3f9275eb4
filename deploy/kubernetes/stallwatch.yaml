apiVersion: v1
kind: Namespace
metadata:
  name: stallwatch
  labels:
    # The baseline standard forbids hostPID, host paths and these capabilities.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: stallwatch
  namespace: stallwatch
data:
  config.toml: |
    # See docs/configuration.md.
    [store]
    max_mib = 1024.0
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: stallwatch
  namespace: stallwatch
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: stallwatch
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stallwatch
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9877"
    spec:
      # It never calls the API: pods are named from the kubelet's log folders.
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      # For the node's interfaces and its name.
      hostNetwork: true
      # NVIDIA's runtime mounts NVML. Remove this line where that runtime is the default one and has no such class.
      runtimeClassName: nvidia
      nodeSelector:
        kubernetes.io/os: linux
        # The GPU Operator changes this label to stop the pod, which holds the driver open, during a driver upgrade.
        # Before version 26.7 you have to set it up yourself: see docs/cluster.md.
        nvidia.com/gpu.deploy.client: "true"
      # Nodes that hand their GPUs to virtual machines have that label too, but no NVIDIA runtime.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: nvidia.com/gpu.workload.config, operator: NotIn, values: [vm-passthrough, vm-vgpu]}
      tolerations:
        - {operator: Exists}
      containers:
        - name: stallwatch
          # Build it with the Containerfile, and name your registry here.
          image: stallwatch:0.1.0
          args: [daemon, "--metrics=[$(NODE_IP)]:9877", --health-file=/run/stallwatch/health]
          env:
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
          ports:
            - {name: metrics, containerPort: 9877}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            initialDelaySeconds: 30
            periodSeconds: 30
            timeoutSeconds: 10
          # A CPU limit would throttle it on the very nodes that need it.
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 512Mi}
          securityContext:
            # Kubernetes gives no capabilities to any other user.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [BPF, PERFMON, SYSLOG, SYS_PTRACE, DAC_READ_SEARCH]
            # The runtime's filter admits bpf and perf_event_open with these capabilities.
            seccompProfile: {type: RuntimeDefault}
            # The runtime's profile hides the processes of the host and of privileged pods.
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: run, mountPath: /run/stallwatch}
            - {name: state, mountPath: /var/lib/stallwatch}
            - {name: config, mountPath: /etc/stallwatch, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            # Kubernetes masks /proc/interrupts and the CPUs' thermal_throttle folders in their usual places.
            - {name: interrupts, mountPath: /host/proc/interrupts, readOnly: true}
            - {name: cpus, mountPath: /host/sys/devices/system/cpu, readOnly: true}
      volumes:
        - name: run
          hostPath: {path: /run/stallwatch, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /var/lib/stallwatch, type: DirectoryOrCreate}
        - name: config
          configMap: {name: stallwatch}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: pod-logs
          hostPath: {path: /var/log/pods, type: Directory}
        - name: interrupts
          hostPath: {path: /proc/interrupts, type: File}
        - name: cpus
          hostPath: {path: /sys/devices/system/cpu, type: Directory}
