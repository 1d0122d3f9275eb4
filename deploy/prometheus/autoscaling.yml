# An example to adapt: the demand on a vLLM service, for KEDA or the HPA, with a target of 10 requests a replica.
# A replica that its host stalls counts as no more than the target, so its queue asks for no more replicas.
# Both scrape jobs need a `node` label.
groups:
  - name: stallwatch-autoscaling
    rules:
      - record: replica:vllm_requests:sum
        expr: sum by (node, pod, model_name) (vllm:num_requests_running + vllm:num_requests_waiting)

      - record: model:vllm_demand:sum
        expr: |
          sum by (model_name) (
            clamp_max(replica:vllm_requests:sum, 10) and on (node) (stallwatch_server_host_stalled == 1)
            or replica:vllm_requests:sum
          )
