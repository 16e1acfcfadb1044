# Stoker in place of TorchServe and its KServe wrapper, for the InferenceServices of one namespace.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  # Keep this name. It hides the cluster's runtime of the same name, and KServe sets the serviceEnvelope label only for it.
  name: kserve-torchserve
spec:
  annotations:
    prometheus.kserve.io/port: "8082"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: pytorch, version: "1", autoSelect: true, priority: 3}
  protocolVersions: [v1, v2, grpc-v2]
  containers:
    - name: kserve-container
      # Replace this with where you pushed the image. KServe adds -gpu to the tag for a predictor that asks for a GPU.
      image: example.invalid/stoker:0.2.0
      command: [stoker, serve]
      args:
        - --config=/mnt/models/config/config.properties
        - --set=model_store=/mnt/models/model-store
        # The wrapper's ports. The file's own addresses were only for the wrapper to reach TorchServe.
        - --set=inference_address=http://[::]:8080
        - "--set=grpc_inference_address=::"
        # KServe's v1 sample calls TorchServe's own gRPC port, 7070 unless the file says otherwise. v2 calls this one.
        - --set=grpc_second_inference_port=8081
        - --set=management_address=http://127.0.0.1:8085
        - --set=grpc_management_address=127.0.0.1
        - --set=metrics_address=http://[::]:8082
        - --set=ts_open_inference_protocol=true
        - --set=exit_on_failure=true
        - --set=termination_log=/dev/termination-log
      workingDir: /tmp
      env:
        # As in TorchServe, this counts only if the file has enable_envvars_config=true.
        - {name: TS_SERVICE_ENVELOPE, value: "{{.Labels.serviceEnvelope}}"}
        - {name: HOME, value: /tmp}
        - {name: STOKER_JOURNAL_DIR, value: /var/lib/stoker/journal}
      readinessProbe:
        httpGet: {path: /ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: stoker-scratch, mountPath: /tmp}
        - {name: stoker-journal, mountPath: /var/lib/stoker}
  volumes:
    - {name: stoker-scratch, emptyDir: {}}
    - {name: stoker-journal, emptyDir: {}}
