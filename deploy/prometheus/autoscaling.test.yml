# promtool test rules autoscaling.test.yml
rule_files: [autoscaling.yml]
tests:
  - name: a queue behind a stalled host asks for no more replicas; one from more load does, also beside a stalled host
    interval: 1m
    # Healthy until 4m. Node b is stalled from 5m, and from 10m the load rises too. Node c has no stallwatch.
    input_series:
      - {series: 'vllm:num_requests_running{node="a",pod="llm-a",model_name="llm"}', values: 8x14}
      - {series: 'vllm:num_requests_waiting{node="a",pod="llm-a",model_name="llm"}', values: 1x9 17x4}
      - {series: 'vllm:num_requests_running{node="b",pod="llm-b",model_name="llm"}', values: 8x14}
      - {series: 'vllm:num_requests_waiting{node="b",pod="llm-b",model_name="llm"}', values: 1x4 40x9}
      - {series: 'vllm:num_requests_running{node="c",pod="llm-c",model_name="llm"}', values: 8x14}
      - {series: 'vllm:num_requests_waiting{node="c",pod="llm-c",model_name="llm"}', values: 1x9 17x4}
      - {series: 'stallwatch_server_host_stalled{node="a",gpu="x",port="8000"}', values: 0x14}
      - {series: 'stallwatch_server_host_stalled{node="b",gpu="x",port="8000"}', values: 0x4 1x9}
      - {series: 'stallwatch_server_host_stalled{node="b",gpu="y",port="9000"}', values: 0x4 1x9}
    promql_expr_test:
      - expr: ceil(model:vllm_demand:sum / 10)
        eval_time: 3m
        exp_samples: [{labels: '{model_name="llm"}', value: 3}]
      - expr: ceil(model:vllm_demand:sum / 10)
        eval_time: 8m
        exp_samples: [{labels: '{model_name="llm"}', value: 3}]
      - expr: ceil(model:vllm_demand:sum / 10)
        eval_time: 13m
        exp_samples: [{labels: '{model_name="llm"}', value: 6}]
      # Without the metric, the stalled host alone would have added four replicas.
      - expr: ceil(sum(replica:vllm_requests:sum) / 10)
        eval_time: 8m
        exp_samples: [{labels: "{}", value: 7}]
      - expr: ceil(sum(replica:vllm_requests:sum) / 10)
        eval_time: 13m
        exp_samples: [{labels: "{}", value: 10}]
